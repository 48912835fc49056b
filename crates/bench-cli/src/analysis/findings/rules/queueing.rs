//! `queueing`: the server runs only so many requests at once, whatever their length, and the rest wait.

use itertools::Itertools;
use serde_json::json;

use crate::analysis::findings::advice::settings;
use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{
    Scope, first_output_ms, is_users_load, lateness_explains, least, most, numbers, title,
};
use crate::analysis::findings::signals::admission::{
    Limit, hides_its_tokens, limit, most_streams, most_tokens, request_tokens,
};
use crate::analysis::findings::signals::backlog::Backlog;
use crate::analysis::findings::signals::batch::Batch;
use crate::analysis::findings::signals::freezes::{cache_was_full, freezes, preemptions};
use crate::analysis::findings::signals::speed::Speed;
use crate::analysis::stats::{Step, mean};
use crate::data::experiment::Experiment;
use crate::data::server_notes::Software::*;
use crate::data::text::milliseconds;

/// Blocks round a short request up, so a limit in tokens can seem to move by nearly this factor.
const SAME_TOKENS: f64 = 1.8;
/// A limit lies past the knee where doubling it would raise throughput by less than this factor.
const LEAST_GAIN: f64 = 1.15;
/// Servers come with limits from here up. Such a one must lie well before the knee to be worth a warning.
const USUAL_DEFAULT: u64 = 128;
const LEAST_GAIN_OVER_A_DEFAULT: f64 = 1.4;
/// Prompt tokens for each token of output, in the default workload. A ladder's tiny prompts would flatter a batch.
const USUAL_INPUT_PER_OUTPUT: f64 = 2.0;

pub fn judge(scope: &Scope) -> Outcome {
    let steps = scope.of_any(&[Experiment::Ladder, Experiment::GivenLoad]);
    // At a rate that the server cannot sustain, the queue is only a symptom.
    let limits: Vec<Limit> =
        steps.iter().filter(|step| Backlog::of(step).is_none()).filter_map(|step| limit(step)).collect();
    let at_once = steps.iter().map(|step| most_streams(step)).max().unwrap_or(0);
    let length = |limit: &Limit| limit.step.summary.mean_lengths.output.unwrap_or(0.0);
    // Short of compute, a server holds more streams when they are longer.
    let holds_when_longer = |limit: &Limit| {
        limits
            .iter()
            .any(|other| other.admitted == limit.admitted && length(other) >= 1.8 * length(limit).max(1.0))
    };
    let is_confirmed = |limit: &&Limit| {
        at_once <= limit.admitted + limit.admitted / 8
            && (limit.is_cap || holds_when_longer(limit) || is_fitted(scope, limit))
    };
    let Some(confirmed) = limits.iter().filter(is_confirmed).max_by_key(|limit| limit.admitted) else {
        return by_metrics(scope).map_or_else(|| without_cap(&steps, at_once), Outcome::Found);
    };
    let showing: Vec<&Limit> = limits.iter().filter(|limit| limit.admitted == confirmed.admitted).collect();
    let fullest =
        showing.iter().max_by_key(|limit| (is_users_load(limit.step), limit.step.summary.peak_in_flight));
    let (fullest, steps) =
        (fullest.unwrap_or(&confirmed), showing.iter().map(|limit| limit.step).collect::<Vec<_>>());
    let Some(is_in_requests) = is_in_requests(scope, &showing) else {
        return Outcome::Unknown(format!("{at_once} streams ran at once, and then the KV cache was full"));
    };
    // With others' requests in some slots, ours fill only the rest.
    let running = most(steps.iter().filter_map(|step| Some(step.summary.server?.running?.max)));
    let is_exact = match running {
        Some(running) => running <= 1.1 * confirmed.admitted as f64,
        None => showing.len() >= 2 && confirmed.admitted >= 8,
    };
    match by_metrics(scope).filter(|_| !is_exact) {
        Some(finding) => Outcome::Found(finding),
        None => outcome(scope, fullest, &steps, is_in_requests).only_likely_if(!is_exact),
    }
}

/// Requests of many lengths end so often that none waits long for a place. The model still sees steps that had room
/// for a prompt and took none. Equal requests are left out, since a token budget keeps their number constant too.
fn is_fitted(scope: &Scope, limit: &Limit) -> bool {
    let mut lengths =
        limit.step.sample.iter().map(|record| (record.asked_input_tokens, record.asked_output_tokens));
    !scope.is_diagnosis()
        && !lengths.all_equal()
        && scope.model().map(|model| &model.figures).is_some_and(|figures| {
            figures.fit.explains_run && figures.max_running.map(u64::from) == Some(limit.admitted)
        })
}

/// Whether a limit in tokens is ruled out; absent if that is what it is.
fn is_in_requests(scope: &Scope, showing: &[&Limit]) -> Option<bool> {
    let limit = showing.iter().min_by(|a, b| a.tokens().total_cmp(&b.tokens()))?;
    let (tokens, was_full) = (limit.tokens(), cache_was_full(limit.step));
    let held_more = showing.iter().any(|other| other.tokens() >= SAME_TOKENS * tokens)
        || scope.steps.iter().any(|step| most_tokens(step) >= SAME_TOKENS * tokens);
    if held_more || was_full == Some(false) {
        return Some(true);
    }
    let is_lower_when_longer = |step: &&Step| {
        request_tokens(step) >= SAME_TOKENS * request_tokens(limit.step)
            && self::limit(step).is_some_and(|other| other.is_cap && 3 * other.admitted <= 2 * limit.admitted)
    };
    let was_preempted =
        preemptions(limit.step).map_or_else(|| freezes(limit.step).len() >= 2, |count| count > 0.0);
    (!(was_preempted || was_full == Some(true) || scope.steps.iter().any(is_lower_when_longer)))
        .then_some(false)
}

/// Where others supply the load, the server's gauges show a queue whenever the same number is running.
fn by_metrics(scope: &Scope) -> Option<Details> {
    const FEWEST_READINGS: usize = 8;
    let samples = || scope.steps.iter().flat_map(|step| step.server_samples.iter());
    let admitted = most(samples().filter_map(|sample| sample.running)).filter(|_| scope.is_diagnosis())?;
    let queues: Vec<_> = samples().filter(|sample| sample.queued >= Some(1.0)).collect();
    let is_full = |running: Option<f64>, kv_use: Option<f64>| running == Some(admitted) && kv_use < Some(0.8);
    let full: Vec<f64> =
        queues.iter().filter(|one| is_full(one.running, one.kv_use)).filter_map(|one| one.queued).collect();
    let queued = most(full.iter().copied())?;
    (full.len() >= FEWEST_READINGS && 3 * full.len() >= 2 * queues.len() && admitted >= 1.0).then(|| Details {
        severity: if (admitted as u64) < USUAL_DEFAULT { Severity::Warning } else { Severity::Info },
        message: format!(
            "By the server's own metrics, up to {queued:.0} requests waited while {admitted:.0} were running, and \
             never more ran. The server admits {admitted:.0} at a time, of all its clients together."
        ),
        evidence: json!({"admitted": admitted as u64, "seen_in": "metrics", "queued": queued}),
        advice: format!("Raise the limit if memory allows{}, or add a replica.", limit_settings(scope)),
        steps: numbers(scope.steps.iter().filter(|step| step.server_samples.iter().any(|one| one.queued >= Some(1.0)))),
    })
}

fn without_cap(steps: &[&Step], at_once: u64) -> Outcome {
    /// Fewer would not even exceed the four slots that llama.cpp has by default.
    const FEWEST_TELLING_USERS: u64 = 5;
    let refused = steps.iter().flat_map(|step| &step.sample).filter(|record| record.is_refused()).count();
    let users = steps.iter().map(|step| step.summary.peak_in_flight).max().unwrap_or(0);
    let answered = |step: &&Step| step.summary.peak_in_flight.min(step.summary.requests.ok);
    match steps.last() {
        _ if refused > 0 => {
            Outcome::Unknown(format!("the server refused {refused} requests, and queued none"))
        }
        Some(_) if users < FEWEST_TELLING_USERS && !steps.iter().any(|step| is_users_load(step)) => {
            Outcome::Unknown(format!("there was time for only {users} requests at once"))
        }
        Some(_) if Some(at_once) >= steps.iter().map(answered).max() && at_once > 1 => {
            Outcome::Passed(format!("{at_once} streams ran at once"))
        }
        Some(last)
            if hides_its_tokens(last) && last.summary.requests.ok == users && limit(last).is_none() =>
        {
            Outcome::Passed(format!("{users} answers did not come in waves"))
        }
        Some(_) => Outcome::Unknown(format!(
            "{at_once} of {users} streams ran at once, and compute may explain that"
        )),
        None => Outcome::unknown("no load was measured"),
    }
}

/// By what factor twice the limit would raise throughput; absent where no step had one user.
fn gain(scope: &Scope, limit: &Limit) -> Option<f64> {
    let speed = Speed::alone(scope)?;
    let tpot_ms = if is_users_load(limit.step) {
        limit.step.summary.latencies.tpot_ms?.p50
    } else {
        let prefill_ms = speed.prefill_ms_per_token.unwrap_or(0.0) * USUAL_INPUT_PER_OUTPUT;
        Batch::of(limit.step)?.tpot_ms + limit.admitted as f64 * prefill_ms
    };
    Some(speed.gain_from_doubling(tpot_ms)).filter(|_| !limit.by_waves)
}

fn limit_settings(scope: &Scope) -> String {
    settings(
        scope,
        &[
            (Vllm, "--max-num-seqs"),
            (LlamaCpp, "--parallel"),
            (Ollama, "OLLAMA_NUM_PARALLEL"),
            (TensorrtLlm, "max_batch_size"),
            (Sglang, "--max-running-requests"),
            (Llmbench, "--slots"),
        ],
    )
}

fn outcome(scope: &Scope, limit: &Limit, steps: &[&Step], is_in_requests: bool) -> Outcome {
    let Limit { step, admitted, by_waves, .. } = *limit;
    let (summary, waits) = (&step.summary, || step.sample.iter().filter_map(first_output_ms));
    let (quickest, slowest) = (least(waits()).unwrap_or(0.0), most(waits()).unwrap_or(0.0));
    let seen = if by_waves {
        format!("answers came in waves of {admitted}")
    } else {
        format!("at most {admitted} {} generating at once", if admitted == 1 { "was" } else { "were" })
    };
    let mut message = format!(
        "At {}, {} requests were in flight and {seen}. The server admits {admitted} at a time and the rest wait \
         their turn, so the first output took from {} to {}.",
        title(step),
        summary.peak_in_flight,
        milliseconds(quickest),
        milliseconds(slowest)
    );
    let queued_ms = summary.queued_ms.filter(|queued| queued.max > 0.0).map(|queued| queued.p50);
    if let Some(ms) = queued_ms.map(milliseconds) {
        message += &format!(
            " Apart from that, the median request waited {ms} in llmbench, behind --max-concurrency."
        );
    }
    let gain = gain(scope, limit);
    let least_gain = if admitted >= USUAL_DEFAULT { LEAST_GAIN_OVER_A_DEFAULT } else { LEAST_GAIN };
    let is_past_the_knee =
        gain.map_or(admitted >= USUAL_DEFAULT && !is_users_load(step), |gain| gain < least_gain);
    if let Some(gain) = gain {
        message +=
            &format!(" Twice the limit would give about {:.0}% more throughput.", 100.0 * (gain - 1.0));
    }
    let advice = if is_past_the_knee {
        format!("The limit lies near the knee or past it. For more than {admitted} in flight, add a replica.")
    } else if is_in_requests {
        format!("Keep to {admitted} in flight, or raise the limit if memory allows{}.", limit_settings(scope))
    } else {
        format!(
            "Keep to {admitted} in flight. The limit is either on requests{} or the size of the KV cache; \
             `llmbench diagnose --only queueing,kv-pressure` tells which.",
            limit_settings(scope)
        )
    };
    let finding = Details {
        severity: if is_past_the_knee { Severity::Info } else { Severity::Warning },
        message,
        evidence: json!({
            "admitted": admitted,
            "in_flight": summary.peak_in_flight,
            "seen_in": if by_waves { "waves" } else { "streams" },
            "first_output_ms": [quickest, slowest],
            "client_queued_ms": queued_ms,
            "gain_from_doubling": gain,
        }),
        advice,
        steps: numbers(steps),
    };
    // Those of the first wave waited for no slot.
    let mut unqueued: Vec<f64> = waits().collect();
    unqueued.sort_by(f64::total_cmp);
    unqueued.truncate(admitted as usize);
    let share = mean(unqueued).zip(mean(waits())).map_or(0.0, |(unqueued, all)| 1.0 - unqueued / all);
    Outcome::found_unless(
        lateness_explains(steps, slowest - quickest),
        finding.costing(share, "TTFT at that load"),
    )
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, request, wording};
    use crate::analysis::run::Run;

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
