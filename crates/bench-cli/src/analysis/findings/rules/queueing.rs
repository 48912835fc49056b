//! `queueing`: the server runs only so many requests at once, whatever their length, and the rest wait.

use crate::analysis::findings::prelude::*;

rule!("queueing", EachLoad(judge), experiments: &[Ladder, TokenLadder], harms: &[Waits]);

/// Servers come with limits from here up. Such a one must lie well before the knee to be worth a warning.
const USUAL_DEFAULT: u64 = 128;
/// A smaller limit, and such a one, lie past the knee where doubling them would raise throughput by less than this.
const LEAST_GAINS: (f64, f64) = (1.15, 1.4);
/// So few slots prove little. Others can hold the same number in two steps by chance, and so small a batch has
/// kernels of its own, which hide the knee: llama.cpp seemed past it at 3 streams, and gained 60% at 8.
const FEW_SLOTS: u64 = 8;

fn judge(scope: &Scope) -> Outcome {
    let larger = |admitted| raised(admitted, |most| Change::MaxRunning(most as u32));
    // Requests of many lengths end so often that none waits long for a place, but the model still sees the limit.
    if let Some(most) = scope.model().and_then(|model| model.figures.max_running).map(u64::from)
        && let Some(remedy) = Remedy::for_users_load(scope, &larger(most)).filter(Remedy::helps)
    {
        scope.rule_out(&[&other_traffic::RULE])?;
        return found(scope, &[&Occupancy::of(remedy.step)], most, Some(remedy), true);
    }
    let all = Occupancy::all(&scope.of(&[Ladder, GivenLoad]));
    // At a rate that the server cannot sustain, the queue is only a symptom.
    let queued = all.iter().filter(|one| one.has_queue && backlog(one.step).is_none()).collect_vec();
    let at_once = all.iter().map(|one| one.streams).max().unwrap_or(0);
    let length = |one: &Occupancy| one.step.mean_lengths.output.unwrap_or(0.0).max(1.0);
    let confirmed = queued.those(|one| {
        // Short of compute, a server holds more streams when they are longer.
        let longer = queued.those(|own| own.streams == one.streams && length(own) > CLEAR * length(one));
        at_once as f64 <= SLIGHT * one.streams as f64 && (one.is_capped || !longer.is_empty())
    });
    let Some(admitted) = confirmed.iter().map(|one| one.streams).max() else {
        return by_metrics(scope).map_or_else(|| without_cap(scope, &all, at_once), Ok);
    };
    let mut showing = queued.those(|one| one.streams == admitted);
    let full = format!("{at_once} streams ran at once, and then the KV cache was full");
    let is_sure = is_in_requests(scope, &showing).ok_or(full)?;
    // With others' requests in some slots, ours fill only the rest.
    let running = most(showing.each(|one| Some(one.step.server?.running?.max)));
    if running.is_none_or(|running| running > SLIGHT * admitted as f64) {
        if let Some(finding) = by_metrics(scope) {
            return Ok(finding);
        }
        let may_be_chance = running.is_some() || showing.len() < 2 || admitted < FEW_SLOTS;
        scope.rule_out_if(may_be_chance, &other_traffic::RULE)?;
    }
    showing.sort_by_key(|one| (is_users_load(one.step), one.step.peak_in_flight));
    showing.reverse();
    let each = admitted.div_ceil(scope.model().map_or(1, |model| model.figures.replicas.max(1)) as u64);
    found(scope, &showing, each, Remedy::of(scope, showing[0].step, &larger(each)), is_sure)
}

/// Whether a limit in tokens is ruled out; absent if that is what it is.
fn is_in_requests(scope: &Scope, showing: &[&Occupancy]) -> Option<bool> {
    let one = showing.iter().min_by_key(|one| one.tokens as u64)?;
    let all = Occupancy::all(&scope.of(&[Ladder, TokenLadder, GivenLoad]));
    let (gauge, fewer) = (one.cache_was_full(), all.iter().any(|own| kv_pressure::admits_fewer(own, &all)));
    let has_room = gauge == Some(false) || all.iter().any(|own| own.tokens >= CLEAR * one.tokens);
    (has_room || !(one.was_preempted() || gauge == Some(true) || fewer)).then_some(has_room)
}

/// Where others supply the load, the server's gauges show a queue whenever the same number is running.
fn by_metrics(scope: &Scope) -> Option<Finding> {
    const FEWEST_READINGS: usize = 8;
    let all = scope.steps.iter().flat_map(|step| step.server_samples.iter()).collect_vec();
    let running = most(all.each(|one| one.running)).filter(|most| scope.is_diagnosis() && *most >= 1.0)?;
    let queues = all.those(|one| one.queued >= Some(1.0));
    let full = queues.those(|one| one.running == Some(running) && one.kv_use < Some(FULL_GAUGE));
    (full.len() >= FEWEST_READINGS && CLEAR * full.len() as f64 >= queues.len() as f64).then_some(())?;
    let (admitted, queued) = (running as u64, most(full.each(|one| one.queued))?);
    let message = format!(
        "By the server's own metrics, up to {queued:.0} requests waited while {admitted} were running, and never more \
         ran. The server admits {admitted} at a time, of all its clients together."
    );
    let evidence = json!({"admitted": admitted, "seen_in": "metrics", "queued": queued});
    let steps = scope.steps.those(|step| step.server_samples.iter().any(|one| one.queued >= Some(1.0)));
    let advice = raise(scope, admitted, Change::MaxRunning((2.0 * running) as u32));
    Some(Finding::new(message, advice, evidence, &steps).only_a_note_if(admitted >= USUAL_DEFAULT))
}

fn without_cap(scope: &Scope, all: &[Occupancy], at_once: u64) -> Outcome {
    let last = all.iter().max_by_key(|one| one.step.peak_in_flight).ok_or("no load was measured")?;
    let (users, answered) = (last.step.peak_in_flight, last.step.requests.ok);
    let refused = all.iter().flat_map(|one| &one.step.sample).filter(|record| record.is_refused()).count();
    require!(refused == 0, "the server refused {refused} requests, and queued none");
    // A limit beyond the usual ones, the user's load or the knee would hold nobody back.
    let is_ample = users > 2 * USUAL_DEFAULT || all.iter().any(|one| is_users_load(one.step));
    let is_past_the_knee = gain(scope, last).is_some_and(|gain| gain < SLIGHT);
    require!(is_ample || is_past_the_knee, "there was time for only {users} requests at once");
    match hides_its_tokens(last.step) {
        true if answered == users && !last.has_queue => pass!("{users} answers did not come in waves"),
        false if at_once >= users.min(answered) => pass!("{at_once} streams ran at once"),
        _ => unknown!("{at_once} of {users} streams ran at once, and compute may explain that"),
    }
}

/// By what factor twice the streams would raise throughput; absent where no step had one user.
fn gain(scope: &Scope, &Occupancy { step, streams, .. }: &Occupancy) -> Option<f64> {
    let speed = IdleSpeed::alone(scope).filter(|_| !hides_its_tokens(step))?;
    // A ladder's tiny prompts would flatter a batch. The default workload has two for each token of output.
    let prompts_ms = streams as f64 * 2.0 * speed.prefill_ms_per_token.unwrap_or(0.0);
    let batch = || Some(Batch::of(step)?.tpot_ms + prompts_ms);
    Some(speed.gain_from_doubling(if is_users_load(step) { step.latencies.tpot_ms?.p50 } else { batch()? }))
}

fn raise(scope: &Scope, admitted: u64, change: Change) -> String {
    let flags = flags(scope, change, &[(Ollama, "OLLAMA_NUM_PARALLEL"), (TensorrtLlm, "max_batch_size")]);
    format!("Raise the limit on running requests from {admitted} to {change}{flags}, if memory allows.")
}

/// In the words of the first of `all`.
fn found(scope: &Scope, all: &[&Occupancy], admitted: u64, remedy: Option<Remedy>, is_sure: bool) -> Outcome {
    let (&Occupancy { step, streams, .. }, steps) = (all[0], all.each(|one| Some(one.step)));
    let waits = step.sample.iter().filter_map(first_output_ms).sorted_by(f64::total_cmp).collect_vec();
    let ends_ms = [least(&waits), most(&waits)].map(Option::unwrap_or_default);
    rule_out_lag(&steps, |step| was_late(step, ends_ms[1] - ends_ms[0]))?;
    let (title, in_flight, [first, last]) = (title(step), step.peak_in_flight, ends_ms.map(milliseconds));
    let (seen_in, seen) = match hides_its_tokens(step) {
        true => ("waves", format!("answers came in waves of {streams}")),
        false => ("streams", format!("at most {streams} generated at once")),
    };
    let server = if streams as f64 > CLEAR * admitted as f64 { "Each worker" } else { "The server" };
    let mut message = format!(
        "At {title}, {in_flight} requests were in flight and {seen}. {server} admits {admitted} at a time and the rest \
         wait their turn, so the first output took from {first} to {last}."
    );
    let queued_ms = step.queued_ms.filter(|queued| queued.max > 0.0).map(|queued| queued.p50);
    let behind = queued_ms.map(|ms| format!("{} in llmbench, behind --max-concurrency", milliseconds(ms)));
    message.extend(behind.map(|behind| format!(" Apart from that, the median request waited {behind}.")));
    let (gain, is_usual, are_few) = (gain(scope, all[0]), admitted >= USUAL_DEFAULT, admitted < FEW_SLOTS);
    let is_past_the_knee = match (remedy, gain) {
        _ if are_few => false,
        (Some(remedy), _) if is_users_load(step) => !remedy.helps(),
        (_, Some(gain)) => gain < if is_usual { LEAST_GAINS.1 } else { LEAST_GAINS.0 },
        _ => is_usual && !is_users_load(step),
    };
    let remedy = remedy.filter(|_| !are_few && !is_past_the_knee);
    let demand = (in_flight * admitted).checked_div(streams).filter(|_| is_users_load(step));
    let enough = Change::MaxRunning(demand.unwrap_or(0).min(USUAL_DEFAULT).max(2 * admitted) as u32);
    let doubt = " A full KV cache looks alike; `llmbench diagnose --only queueing,kv-pressure` tells which.";
    let advice = if is_past_the_knee {
        format!("The limit lies near the knee or past it. For more than {streams} in flight, add a replica.")
    } else {
        raise(scope, admitted, remedy.map_or(enough, |own| own.change)) + if is_sure { "" } else { doubt }
    };
    let evidence = json!({"admitted": admitted, "in_flight": in_flight, "seen_in": seen_in,
                          "first_output_ms": ends_ms, "client_queued_ms": queued_ms, "gain_from_doubling": gain});
    let finding = Finding::new(message, advice, evidence, &steps).only_a_note_if(is_past_the_knee);
    // Those of the first wave waited for no slot.
    let lost = mean(waits.iter().take(streams as usize)).zip(mean(&waits)).map(|(own, all)| 1.0 - own / all);
    let Some(remedy) = remedy else { return Ok(finding.costing(lost.unwrap_or(0.0), "TTFT at that load")) };
    Ok(remedy.cures(finding))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    #[test]
    fn a_cap_is_counted_in_streams() {
        let twelve_users = |at_ms: fn(u64, u64) -> u64| run_of([burst(12, 64, 32, at_ms)]);
        let run = twelve_users(|user, token| user / 4 * 360 + 50 + 10 * token);
        assert_eq!(run.findings()[0].evidence["admitted"], 4);
        assert_snapshot!(wording(&run));
        // One prefill after another is no cap.
        assert_eq!(codes(&twelve_users(|user, token| 100 + 100 * user + 10 * token)), NOTHING);
        assert_eq!(codes(&twelve_users(|user, token| 50 + 10 * user + 10 * token)), NOTHING);
        // Behind a buffer it is counted in waves.
        let run = twelve_users(|user, _| user / 4 * 360 + 360 + user % 4);
        assert_eq!(codes(&run), ["buffered-stream", "queueing"]);
        assert_eq!(run.findings()[1].evidence["admitted"], 4);
    }
}
