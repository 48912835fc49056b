//! `kv-pressure`: the server holds only so many tokens, so long requests wait or are preempted.

use serde_json::json;

use crate::analysis::findings::advice::settings;
use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, is_users_load, most, numbers, stall_explains, title};
use crate::analysis::findings::signals::admission::{limit, most_streams, most_tokens, request_tokens};
use crate::analysis::findings::signals::batch::Batch;
use crate::analysis::findings::signals::freezes::{cache_was_full, freezes, preemptions};
use crate::analysis::findings::signals::speed::Speed;
use crate::analysis::findings::signals::stream::length_ms;
use crate::analysis::stats::Step;
use crate::data::experiment::Experiment;
use crate::data::server_notes::Software::*;
use crate::data::text::milliseconds;

/// So many more streams ran when they were shorter, which no limit on requests allows, even over uneven replicas.
const MORE_WHEN_SHORTER: f64 = 1.5;
/// Two steps that are this close in tokens met the same limit.
const SAME_TOKENS: f64 = 1.6;
/// A pool of this size is what a server that fits its card comes with.
const ROOMY_POOL: f64 = 130_000.0;
/// A pool lies past the knee where doubling it would raise throughput by less than this factor.
const LEAST_GAIN: f64 = 1.2;

/// One step's signs of a full cache.
struct Pressure<'a> {
    step: &'a Step,
    tokens: f64,
    /// How many streams ran while others waited, and how many had run when they were shorter.
    admitted: Option<(u64, u64)>,
    freezes_ms: Vec<f64>,
    preemptions: Option<f64>,
}

impl Pressure<'_> {
    fn is_in_metrics(&self) -> bool {
        self.preemptions > Some(0.0) || (self.admitted.is_some() && cache_was_full(self.step) == Some(true))
    }

    fn has_freezes(&self) -> bool {
        self.freezes_ms.len() >= 2
            && self.preemptions != Some(0.0)
            && cache_was_full(self.step) != Some(false)
    }
}

pub fn judge(scope: &Scope) -> Outcome {
    let loaded = scope.of_any(&[Experiment::Ladder, Experiment::TokenLadder, Experiment::GivenLoad]);
    let sizes: Vec<(f64, u64)> =
        loaded.iter().map(|step| (request_tokens(step), most_streams(step))).collect();
    let is_loaded = |step: &Step| loaded.iter().any(|own| own.summary.step == step.summary.step);
    let steps = scope.steps.iter().filter(|step| is_loaded(step) || preemptions(step) > Some(0.0));
    let all: Vec<Pressure> = steps.map(|step| pressure(step, &sizes)).collect();
    let has_more_when_shorter = |one: &Pressure| {
        one.admitted.is_some_and(|(admitted, shorter)| shorter as f64 >= MORE_WHEN_SHORTER * admitted as f64)
    };
    // A slow replica can look like a hold once, but not at the same tokens with other lengths.
    let is_repeated = |one: &Pressure| {
        all.iter().any(|other| {
            other.step.summary.step != one.step.summary.step
                && other.admitted.is_some()
                && (1.0 / SAME_TOKENS..SAME_TOKENS).contains(&(other.tokens / one.tokens))
        })
    };
    let is_shown = |one: &&Pressure| {
        one.is_in_metrics()
            || one.has_freezes()
            || (has_more_when_shorter(one) && is_repeated(one) && cache_was_full(one.step) != Some(false))
    };
    let shown: Vec<&Pressure> = all.iter().filter(is_shown).collect();
    let harm = |one: &Pressure| {
        (is_users_load(one.step), one.freezes_ms.iter().sum::<f64>() as u64, one.tokens as u64)
    };
    let Some(worst) = shown.iter().max_by_key(|one| harm(one)) else {
        let tokens = most(all.iter().map(|one| one.tokens)).unwrap_or(0.0);
        return match scope.of(Experiment::TokenLadder).iter().any(|step| most_streams(step) > 1) {
            _ if all.iter().any(has_more_when_shorter) => {
                Outcome::unknown("long requests waited once, but not again at as many tokens")
            }
            true => Outcome::Passed(format!("{tokens:.0} tokens were held at once")),
            false => Outcome::unknown("no long requests were seen running together"),
        };
    };
    let steps: Vec<&Step> = shown.iter().map(|one| one.step).collect();
    let pool = most(shown.iter().map(|one| one.tokens)).unwrap_or(0.0);
    let is_certain = shown.iter().any(|one| one.is_in_metrics() || one.has_freezes());
    let longest_ms = most(worst.freezes_ms.iter().copied()).filter(|_| !worst.is_in_metrics());
    Outcome::found_unless(
        longest_ms.is_some_and(|ms| stall_explains(&steps, ms)),
        finding(scope, worst, pool, &steps),
    )
    .only_likely_if(!is_certain)
}

fn pressure<'a>(step: &'a Step, sizes: &[(f64, u64)]) -> Pressure<'a> {
    let limit = limit(step).filter(|limit| limit.is_cap);
    let shorter =
        sizes.iter().filter(|(tokens, _)| *tokens < request_tokens(step)).map(|(_, streams)| *streams);
    Pressure {
        step,
        tokens: limit.map_or_else(|| most_tokens(step), |limit| limit.tokens()),
        admitted: limit.map(|limit| (limit.admitted, shorter.max().unwrap_or(0))),
        freezes_ms: freezes(step).into_iter().map(length_ms).collect(),
        preemptions: preemptions(step),
    }
}

fn finding(scope: &Scope, worst: &Pressure, pool: f64, steps: &[&Step]) -> Details {
    let (step, mut seen) = (worst.step, Vec::new());
    let longest_ms = most(worst.freezes_ms.iter().copied());
    seen.extend(worst.admitted.map(|(admitted, shorter)| {
        let before =
            if shorter > admitted { format!(", against {shorter} shorter ones") } else { String::new() };
        format!("only {admitted} ran at once{before}")
    }));
    seen.extend(
        longest_ms.map(|ms| format!("streams froze for up to {} while others ran on", milliseconds(ms))),
    );
    seen.extend(
        worst
            .preemptions
            .filter(|count| *count > 0.0)
            .map(|count| format!("the server counted {count:.0} preemptions")),
    );
    // Beside other traffic, most of the cache is not ours to count.
    let is_ours = worst.admitted.is_some() || step.summary.peak_in_flight > 2;
    let size = if is_ours { format!(" at about {pool:.0} tokens") } else { String::new() };
    let gain = Speed::alone(scope)
        .zip(Batch::of(step))
        .map(|(speed, batch)| speed.gain_from_doubling(batch.tpot_ms));
    let is_past_the_knee =
        !is_users_load(step) && (pool >= ROOMY_POOL || gain.is_some_and(|gain| gain < LEAST_GAIN));
    let served_ms: f64 = step.sample.iter().map(|record| length_ms((record.start_us, record.end_us))).sum();
    let waiting = worst
        .admitted
        .map_or(0.0, |(admitted, _)| 1.0 - admitted as f64 / step.summary.peak_in_flight as f64);
    Details {
        severity: if is_past_the_knee { Severity::Info } else { Severity::Warning },
        message: format!(
            "At {}, with requests of {:.0} tokens, {}. The KV cache is full{size}, so the limit is in tokens and not \
             in requests.",
            title(step),
            request_tokens(step),
            seen.join("; ")
        ),
        evidence: json!({
            "kv_tokens": is_ours.then_some(pool.round()),
            "admitted": worst.admitted.map(|(admitted, _)| admitted),
            "preemptions": worst.preemptions,
            "longest_freeze_ms": longest_ms,
        }),
        advice: format!(
            "Give the cache more memory{}, store it in fewer bits{}, or send fewer long requests at once.",
            settings(scope, &[
                (Vllm, "--gpu-memory-utilization, and no --num-gpu-blocks-override"),
                (Sglang, "--mem-fraction-static"),
                (TensorrtLlm, "free_gpu_memory_fraction"),
                (LlamaCpp, "--ctx-size"),
                (Llmbench, "--kv-cells"),
            ]),
            settings(scope, &[(Vllm, "--kv-cache-dtype fp8"), (Sglang, "--kv-cache-dtype"), (LlamaCpp, "--cache-type-k")])
        ),
        steps: numbers(steps),
    }
    .costing(waiting.max(worst.freezes_ms.iter().sum::<f64>() / served_ms), "the requests' time at that load")
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, request, wording};
    use crate::analysis::run::Run;

    /// Eight streams of 100 tokens. Those from `frozen` on stop at the token that `at` gives until the others are done.
    fn burst(frozen: u64, at: fn(u64) -> u64) -> Run {
        let chunk_ms =
            |user, token| 100 + 10 * token + if user >= frozen && token >= at(user) { 900 } else { 0 };
        let records = (0..8).map(|user| request(0, 900, (0..100).map(move |token| chunk_ms(user, token))));
        Run::of(vec![(closed(8, 900, 100), records.collect())])
    }

    #[test]
    fn streams_that_freeze_one_by_one_are_preempted_and_half_at_once_is_a_replicas_pause() {
        insta::assert_snapshot!(wording(&burst(6, |user| 5 * user)));
        assert!(!codes(&burst(4, |_| 30)).contains(&"kv-pressure"));
    }

    #[test]
    fn a_limit_that_stays_at_equal_tokens_is_no_cap_on_requests() {
        let step = |input: u32, admitted: u64| {
            let chunks = move |user| (0..64).map(move |token| user / admitted * 700 + 50 + 10 * token);
            (closed(24, input, 64), (0..24).map(|user| request(0, input, chunks(user))).collect())
        };
        assert_eq!(codes(&Run::of(vec![step(500, 12), step(2200, 3)])), ["kv-pressure"]);
        assert_eq!(codes(&Run::of(vec![step(500, 12), step(2200, 12)])), ["queueing"]);
    }
}
