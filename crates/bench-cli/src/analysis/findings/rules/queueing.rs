//! `queueing`: the server runs only so many requests at once, whatever their length, and the rest wait.

use super::{kv_pressure, other_traffic};
use crate::analysis::findings::prelude::*;
use crate::analysis::findings::remedy::{Remedy, flags, raised};
use crate::analysis::findings::signals::occupancy::{FULL_GAUGE, Occupancy, hides_its_tokens};
use crate::analysis::findings::signals::{backlog::Backlog, batch::Batch, speed::IdleSpeed};
use crate::data::what_if::Change;

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_load("queueing", judge).tested_by(&[Ladder, TokenLadder]).harms(&[Waits]);

/// Servers come with limits from here up. Such a one must lie well before the knee to be worth a warning.
const USUAL_DEFAULT: u64 = 128;
/// Others can hold the same number of so few slots in two steps by chance.
const FEW_SLOTS: u64 = 8;

fn judge(scope: &Scope) -> Outcome {
    let all = Occupancy::all(&scope.of(&[Ladder, GivenLoad]));
    // Requests of many lengths end so often that none waits long for a place, but the model still sees the limit.
    let fitted = scope.model().and_then(|model| model.figures.max_running).and_then(|most| {
        let remedy = Remedy::for_users_load(scope, &limits_above(most.into()))
            .filter(|remedy| remedy.gain() >= SLIGHT)?;
        Some((all.iter().find(|one| std::ptr::eq(one.step, remedy.step))?, u64::from(most), remedy))
    });
    if let Some((one, admitted, remedy)) = fitted {
        scope.rule_out(&[&other_traffic::RULE])?;
        return found(scope, one, admitted, Some(remedy), true, &[one.step]);
    }
    // At a rate that the server cannot sustain, the queue is only a symptom.
    let queued = all.iter().filter(|one| one.has_queue && Backlog::of(one.step).is_none()).collect_vec();
    let at_once = all.iter().map(|one| one.streams).max().unwrap_or(0);
    let length = |one: &Occupancy| one.step.summary.mean_lengths.output.unwrap_or(0.0).max(1.0);
    // Short of compute, a server holds more streams when they are longer.
    let holds_when_longer = |one: &Occupancy| {
        queued.iter().any(|other| other.streams == one.streams && length(other) > CLEAR * length(one))
    };
    let confirmed = queued.iter().filter(|one| {
        at_once as f64 <= SLIGHT * one.streams as f64 && (one.is_capped || holds_when_longer(one))
    });
    let Some(admitted) = confirmed.map(|one| one.streams).max() else {
        return by_metrics(scope).map_or_else(|| without_cap(scope, &all, at_once), Ok);
    };
    let showing = queued.iter().copied().filter(|one| one.streams == admitted).collect_vec();
    let fullest = showing
        .iter()
        .max_by_key(|one| (is_users_load(one.step), one.step.summary.peak_in_flight))
        .unwrap_or(&showing[0]);
    let is_in_requests = is_in_requests(scope, &showing)
        .ok_or(format!("{at_once} streams ran at once, and then the KV cache was full"))?;
    // With others' requests in some slots, ours fill only the rest.
    let running = most(showing.iter().filter_map(|one| Some(one.step.summary.server?.running?.max)));
    if !running.is_some_and(|running| running <= SLIGHT * admitted as f64) {
        if let Some(finding) = by_metrics(scope) {
            return Ok(finding);
        }
        scope.rule_out_if(
            running.is_some() || showing.len() < 2 || admitted < FEW_SLOTS,
            &other_traffic::RULE,
        )?;
    }
    let workers = scope.model().map_or(1, |model| model.figures.replicas.max(1)) as u64;
    let remedy = Remedy::of(scope, fullest.step, limits_above(admitted.div_ceil(workers)));
    found(
        scope,
        fullest,
        admitted.div_ceil(workers),
        remedy,
        is_in_requests,
        &showing.iter().map(|one| one.step).collect_vec(),
    )
}

fn limits_above(admitted: u64) -> Vec<Change> {
    raised(admitted).dedup().map(|most| Change::MaxRunning(most as u32)).collect()
}

/// Whether a limit in tokens is ruled out; absent if that is what it is.
fn is_in_requests(scope: &Scope, showing: &[&Occupancy]) -> Option<bool> {
    let (one, all) = (
        showing.iter().min_by_key(|one| one.tokens as u64)?,
        Occupancy::all(&scope.of(&[Ladder, TokenLadder, GivenLoad])),
    );
    if one.cache_was_full() == Some(false) || all.iter().any(|other| other.tokens >= CLEAR * one.tokens) {
        return Some(true);
    }
    let is_full = one.was_preempted() || one.cache_was_full() == Some(true);
    (!is_full && !all.iter().any(|other| kv_pressure::admits_fewer(other, &all))).then_some(false)
}

/// Where others supply the load, the server's gauges show a queue whenever the same number is running.
fn by_metrics(scope: &Scope) -> Option<Finding> {
    const FEWEST_READINGS: usize = 8;
    let samples = || scope.steps.iter().flat_map(|step| step.server_samples.iter());
    let running = most(samples().filter_map(|sample| sample.running))
        .filter(|most| scope.is_diagnosis() && *most >= 1.0)?;
    let queues = || samples().filter(|sample| sample.queued >= Some(1.0));
    let full =
        queues().filter(|one| one.running == Some(running) && one.kv_use < Some(FULL_GAUGE)).collect_vec();
    (full.len() >= FEWEST_READINGS && CLEAR * full.len() as f64 >= queues().count() as f64).then_some(())?;
    let (admitted, queued) = (running as u64, most(full.iter().filter_map(|one| one.queued))?);
    let message = format!(
        "By the server's own metrics, up to {queued:.0} requests waited while {admitted} were running, and never more \
         ran. The server admits {admitted} at a time, of all its clients together."
    );
    let evidence = json!({"admitted": admitted, "seen_in": "metrics", "queued": queued});
    let mut steps = scope.steps.clone();
    steps.retain(|step| step.server_samples.iter().any(|one| one.queued >= Some(1.0)));
    Some(
        Finding::new(message, raise(scope, admitted, None), evidence, &steps)
            .only_a_note_if(admitted >= USUAL_DEFAULT),
    )
}

fn without_cap(scope: &Scope, all: &[Occupancy], at_once: u64) -> Outcome {
    let last = all.iter().max_by_key(|one| one.step.summary.peak_in_flight).ok_or("no load was measured")?;
    let (users, answered) = (last.step.summary.peak_in_flight, last.step.summary.requests.ok);
    let refused = all.iter().flat_map(|one| &one.step.sample).filter(|record| record.is_refused()).count();
    // A limit beyond the usual ones, the user's load or the knee would hold nobody back.
    let is_far_enough = users > 2 * USUAL_DEFAULT
        || all.iter().any(|one| is_users_load(one.step))
        || gain(scope, last).is_some_and(|gain| gain < SLIGHT);
    match hides_its_tokens(last.step) {
        _ if refused > 0 => Err(format!("the server refused {refused} requests, and queued none").into()),
        _ if !is_far_enough => Err(format!("there was time for only {users} requests at once").into()),
        true if answered == users && !last.has_queue => {
            passed(format!("{users} answers did not come in waves"))
        }
        false if at_once >= users.min(answered) => passed(format!("{at_once} streams ran at once")),
        _ => Err(format!("{at_once} of {users} streams ran at once, and compute may explain that").into()),
    }
}

/// By what factor twice the streams would raise throughput; absent where no step had one user.
fn gain(scope: &Scope, one: &Occupancy) -> Option<f64> {
    let speed = IdleSpeed::alone(scope).filter(|_| !hides_its_tokens(one.step))?;
    // A ladder's tiny prompts would flatter a batch. The default workload has two for each token of output.
    let usual_ms = || {
        Some(
            Batch::of(one.step)?.tpot_ms
                + one.streams as f64 * 2.0 * speed.prefill_ms_per_token.unwrap_or(0.0),
        )
    };
    Some(speed.gain_from_doubling(if is_users_load(one.step) {
        one.step.summary.latencies.tpot_ms?.p50
    } else {
        usual_ms()?
    }))
}

/// A limit lies past the knee where doubling it would raise throughput by less than this factor.
fn least_gain(admitted: u64) -> f64 {
    if admitted >= USUAL_DEFAULT { 1.4 } else { 1.15 }
}

fn raise(scope: &Scope, admitted: u64, remedy: Option<Remedy>) -> String {
    let change = remedy.map_or(Change::MaxRunning(2 * admitted as u32), |remedy| remedy.change);
    let flags = flags(scope, change, &[(Ollama, "OLLAMA_NUM_PARALLEL"), (TensorrtLlm, "max_batch_size")]);
    format!("Raise the limit on running requests from {admitted} to {change}{flags}, if memory allows.")
}

fn found(
    scope: &Scope,
    one: &Occupancy,
    admitted: u64,
    remedy: Option<Remedy>,
    is_sure: bool,
    steps: &[&Step],
) -> Outcome {
    let (step, by_waves, in_flight) = (one.step, hides_its_tokens(one.step), one.step.summary.peak_in_flight);
    let waits = step.sample.iter().filter_map(first_output_ms).sorted_by(f64::total_cmp).collect_vec();
    let ends_ms = [waits.first(), waits.last()].map(|ms| ms.copied().unwrap_or(0.0));
    rule_out_lag(steps, |step| was_late(step, ends_ms[1] - ends_ms[0]))?;
    let (at_once, [quickest, slowest]) = (one.streams, ends_ms.map(milliseconds));
    let seen = if by_waves {
        format!("answers came in waves of {at_once}")
    } else {
        format!("at most {at_once} generated at once")
    };
    let server = if at_once as f64 > CLEAR * admitted as f64 { "Each worker" } else { "The server" };
    let mut message = format!(
        "At {}, {in_flight} requests were in flight and {seen}. {server} admits {admitted} at a time and the rest wait \
         their turn, so the first output took from {quickest} to {slowest}.",
        title(step)
    );
    let queued_ms = step.summary.queued_ms.filter(|queued| queued.max > 0.0).map(|queued| queued.p50);
    let behind = |ms| {
        format!(" Apart from that, the median request waited {ms} in llmbench, behind --max-concurrency.")
    };
    message.extend(queued_ms.map(milliseconds).map(behind));
    let gain = gain(scope, one);
    let is_past_the_knee = match remedy.filter(|_| is_users_load(step)) {
        Some(remedy) => remedy.gain() < SLIGHT,
        None => {
            gain.map_or(admitted >= USUAL_DEFAULT && !is_users_load(step), |gain| gain < least_gain(admitted))
        }
    };
    let doubt =
        " It may be the KV cache that is full; `llmbench diagnose --only queueing,kv-pressure` tells which.";
    let advice = match is_past_the_knee {
        true => format!(
            "The limit lies near the knee or past it. For more than {at_once} in flight, add a replica."
        ),
        false => raise(scope, admitted, remedy) + if is_sure { "" } else { doubt },
    };
    let evidence = json!({"admitted": admitted, "in_flight": in_flight, "seen_in": if by_waves { "waves" } else { "streams" },
                          "first_output_ms": ends_ms, "client_queued_ms": queued_ms, "gain_from_doubling": gain});
    let finding = Finding::new(message, advice, evidence, steps).only_a_note_if(is_past_the_knee);
    // Those of the first wave waited for no slot.
    let means = mean(waits.iter().copied().take(at_once as usize)).zip(mean(waits.iter().copied()));
    Ok(match remedy.filter(|_| !is_past_the_knee) {
        Some(remedy) => remedy.cures(finding),
        None => {
            finding.costing(means.map_or(0.0, |(unqueued, all)| 1.0 - unqueued / all), "TTFT at that load")
        }
    })
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    fn burst(chunk_ms: impl Fn(u64, u64) -> u64) -> Run {
        let records = (0..12).map(|user| request(0, 64, (0..32).map(|token| chunk_ms(user, token))));
        Run::of(vec![(closed(12, 64, 32), records.collect())])
    }

    #[test]
    fn a_cap_is_counted_in_streams() {
        let run = burst(|user, token| user / 4 * 360 + 50 + 10 * token);
        assert_eq!(run.findings()[0].evidence["admitted"], 4);
        insta::assert_snapshot!(wording(&run));
    }

    #[test]
    fn behind_a_buffer_it_is_counted_in_waves() {
        let run = burst(|user, _| user / 4 * 360 + 360 + user % 4);
        assert_eq!(codes(&run), ["buffered-stream", "queueing"]);
        assert_eq!(run.findings()[1].evidence["admitted"], 4);
    }

    #[test]
    fn one_prefill_after_another_is_no_cap() {
        assert_eq!(codes(&burst(|user, token| 100 + 100 * user + 10 * token)), [""; 0]);
        assert_eq!(codes(&burst(|user, token| 50 + 10 * user + 10 * token)), [""; 0]);
    }
}
