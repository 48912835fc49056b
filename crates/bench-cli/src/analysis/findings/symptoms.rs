//! What is abnormal in a run's records, whatever the cause. Failures are the business of `errors`.

use serde::Serialize;
use serde_json::{Value, json};

use super::scope::{
    Scope, finished, first_output_ms, has_equal_requests, last_output_ms, least, most, numbers,
    stall_explains, title,
};
use super::signals::admission::most_tokens;
use super::signals::batch::Batch;
use super::signals::freezes::freezes;
use super::signals::pauses::Pauses;
use super::signals::probes::Checkpoint;
use super::signals::stream::{Stream, length_ms, usual_tpot_ms};
use crate::analysis::stats::{Moments, Step, Window, median, quantile};
use crate::data::experiment::Experiment;
use crate::data::text::{figure, milliseconds};
use crate::data::verdict::Verdict;

/// Throughput is level past the knee, and a noisy machine moves it by less than this share.
const LEAST_FALL: f64 = 0.25;
/// A request is slow at this many times the usual, and so long a delay; it is a symptom from this share of them.
const SLOW_FACTOR: f64 = 2.0;
const LEAST_DELAY_MS: f64 = 100.0;
const LEAST_SLOW_SHARE: f64 = 0.15;
/// A pause that every reader notices.
const LONG_PAUSE_MS: f64 = 500.0;
/// The same work differs by less than this factor from one minute to another.
const LEAST_SLOWDOWN: f64 = 1.35;
/// A wait for the first token after which users give up.
const LONG_WAIT_MS: f64 = 5000.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    ThroughputFalls,
    SlowRequests,
    SharedPauses,
    FrozenStreams,
    SlowerAtTheEnd,
    WideningGaps,
    LongWaits,
    BeyondTheModel,
    MissedSlo,
}

pub struct Symptom {
    pub kind: Kind,
    pub seen: String,
    /// An object.
    pub evidence: Value,
    pub steps: Vec<usize>,
    pub cost: (f64, &'static str),
}

/// The worst case of each kind.
pub fn all(scope: &Scope) -> Vec<Symptom> {
    let each = |steps: Vec<&Step>, symptom: fn(&Step) -> Option<Symptom>| {
        worst(steps.into_iter().filter(|step| !step.summary.client.is_saturated()).filter_map(symptom))
    };
    let given = || scope.of(Experiment::GivenLoad);
    let symptoms = [
        throughput_falls(scope),
        each(scope.of(Experiment::Probes), slow_requests),
        each(scope.of_any(&[Experiment::LongAnswers, Experiment::GivenLoad]), shared_pauses),
        each(
            scope.of_any(&[Experiment::Ladder, Experiment::Sustained, Experiment::GivenLoad]),
            frozen_streams,
        ),
        last_probe_is_slower(scope).or_else(|| each(given(), slower_at_the_end)),
        widening_gaps(scope),
        each(given(), long_waits),
        worst(given().into_iter().filter_map(|step| beyond_the_model(scope, step))),
        // A search misses its objectives on purpose.
        each(given().into_iter().filter(|step| !is_hurt_by_a_class(scope, step)).collect(), missed_slo)
            .filter(|_| scope.run.header.capacity.is_none()),
    ];
    symptoms.into_iter().flatten().collect()
}

fn worst(symptoms: impl Iterator<Item = Symptom>) -> Option<Symptom> {
    symptoms.max_by(|a, b| a.cost.0.total_cmp(&b.cost.0))
}

fn throughput_falls(scope: &Scope) -> Option<Symptom> {
    let throughput = |step: &Step| match step.plan.experiment {
        Some(Experiment::Ladder) => {
            Batch::of(step).filter(|batch| batch.is_even).map(|batch| batch.tokens_per_s())
        }
        _ => step
            .summary
            .steady
            .as_ref()
            .and_then(|steady| steady.output_tokens_per_s)
            .or(step.summary.output_tokens_per_s),
    };
    let mut steps = scope.of_any(&[Experiment::Ladder, Experiment::GivenLoad]);
    // A step that hardly outlasts its start shows no throughput.
    steps.retain(|step| {
        let summary = &step.summary;
        summary.duration_s >= Some(0.5)
            && !summary.client.is_saturated()
            && summary.concurrency.is_some_and(|users| summary.requests.ok >= u64::from(users))
    });
    let points: Vec<(&Step, f64)> =
        steps.into_iter().filter_map(|step| Some((step, throughput(step)?))).collect();
    let is_alike = |a: &Step, b: &Step| {
        (a.plan.experiment, a.plan.mode) == (b.plan.experiment, b.plan.mode)
            && (a.plan.experiment.is_some() || a.plan.workload == b.plan.workload)
    };
    // Noise only lowers throughput, so each load stands at its best repeat.
    let is_best = |&&(step, rate): &&(&Step, f64)| {
        points.iter().all(|(other, own)| {
            !is_alike(step, other) || other.summary.concurrency != step.summary.concurrency || *own <= rate
        })
    };
    worst(points.iter().filter(is_best).filter_map(|&(step, rate)| {
        let lighter = points.iter().filter(|(other, _)| {
            is_alike(step, other) && other.summary.concurrency < step.summary.concurrency
        });
        let &(best, best_rate) = lighter.max_by(|a, b| a.1.total_cmp(&b.1))?;
        (rate <= (1.0 - LEAST_FALL) * best_rate).then(|| Symptom {
            kind: Kind::ThroughputFalls,
            seen: format!(
                "Throughput fell from {} tok/s at {} to {} at {}",
                figure(best_rate),
                title(best),
                figure(rate),
                title(step)
            ),
            evidence: json!({"tokens_per_s": [best_rate, rate]}),
            steps: numbers(&[best, step]),
            cost: (1.0 - rate / best_rate, "throughput"),
        })
    }))
}

fn slow_requests(step: &Step) -> Option<Symptom> {
    const FEWEST_SLOW: usize = 3;
    (step.summary.peak_in_flight == 1 && has_equal_requests(step)).then_some(())?;
    let times: Vec<f64> = finished(step).filter_map(last_output_ms).collect();
    let usual_ms = quantile(times.iter().copied(), 0.25)?;
    let slow: Vec<f64> = times
        .iter()
        .copied()
        .filter(|ms| *ms >= (SLOW_FACTOR * usual_ms).max(usual_ms + LEAST_DELAY_MS))
        .collect();
    let slow_ms = median(slow.iter().copied())?;
    (slow.len() >= FEWEST_SLOW
        && slow.len() as f64 >= LEAST_SLOW_SHARE * times.len() as f64
        && !stall_explains(&[step], slow_ms - usual_ms))
    .then(|| Symptom {
        kind: Kind::SlowRequests,
        seen: format!(
            "Of {} equal requests, sent one at a time, {} took about {} and the quick ones {}",
            times.len(),
            slow.len(),
            milliseconds(slow_ms),
            milliseconds(usual_ms)
        ),
        evidence: json!({"slow": slow.len(), "requests": times.len(), "e2e_ms": [usual_ms, slow_ms]}),
        steps: vec![step.summary.step],
        cost: (1.0 - usual_ms * times.len() as f64 / times.iter().sum::<f64>(), "their time"),
    })
}

fn shared_pauses(step: &Step) -> Option<Symptom> {
    let pauses = Pauses::of(step)?;
    let long = pauses.longer_than(LONG_PAUSE_MS.max(10.0 * pauses.usual_gap_ms));
    let longest_ms = most(long.iter().map(|pause| pause.ms)).filter(|ms| !stall_explains(&[step], *ms))?;
    // One pause is a hiccup, unless it is a long one.
    (long.len() >= 2 || longest_ms >= 3.0 * LONG_PAUSE_MS).then(|| Symptom {
        kind: Kind::SharedPauses,
        seen: format!(
            "At {}, all streams paused {} for up to {}, with no prompt of llmbench's to account for it; their usual gap is {}",
            title(step),
            if long.len() == 1 { "once".into() } else { format!("{} times", long.len()) },
            milliseconds(longest_ms),
            milliseconds(pauses.usual_gap_ms)
        ),
        evidence: json!({"pauses": long.len(), "longest_ms": longest_ms}),
        steps: vec![step.summary.step],
        cost: (pauses.share_of_time(&long), "a stream's time"),
    })
}

fn frozen_streams(step: &Step) -> Option<Symptom> {
    let frozen: Vec<f64> = freezes(step).into_iter().map(length_ms).collect();
    let longest_ms = most(frozen.iter().copied())
        .filter(|ms| *ms >= 2.0 * LONG_PAUSE_MS && !stall_explains(&[step], *ms))?;
    Some(Symptom {
        kind: Kind::FrozenStreams,
        seen: format!(
            "At {}, streams froze in mid-answer for up to {} while others ran on",
            title(step),
            milliseconds(longest_ms)
        ),
        evidence: json!({"longest_ms": longest_ms}),
        steps: vec![step.summary.step],
        cost: (
            frozen.iter().sum::<f64>() / finished(step).filter_map(last_output_ms).sum::<f64>(),
            "the requests' time",
        ),
    })
}

fn slower(
    seen: String,
    [early_ms, late_ms]: [f64; 2],
    steps: Vec<usize>,
    of: &'static str,
) -> Option<Symptom> {
    const LEAST_RISE_MS: f64 = 3.0;
    (late_ms >= (LEAST_SLOWDOWN * early_ms).max(early_ms + LEAST_RISE_MS)).then(|| Symptom {
        kind: Kind::SlowerAtTheEnd,
        seen: format!(
            "{seen} {of} was {} at the start and {} at the end",
            milliseconds(early_ms),
            milliseconds(late_ms)
        ),
        evidence: json!({"times_ms": [early_ms, late_ms]}),
        steps,
        cost: (1.0 - early_ms / late_ms, of),
    })
}

/// The last three must all be slow, so that a passing load is not taken for it.
fn last_probe_is_slower(scope: &Scope) -> Option<Symptom> {
    let checkpoints = Checkpoint::all(scope);
    let [first, .., a, b, c] = &checkpoints[..] else { return None };
    let late_ms = a.pace_ms.min(b.pace_ms).min(c.pace_ms);
    slower("For one small request,".into(), [first.pace_ms, late_ms], numbers(&[first.step, c.step]), "TPOT")
}

/// In a closed loop the load is the same throughout, but for the first and the last wave.
fn slower_at_the_end(step: &Step) -> Option<Symptom> {
    const FEWEST_WAVES: u64 = 8;
    const SHORTEST_S: f64 = 5.0;
    let (users, summary) = (u64::from(step.summary.concurrency?), &step.summary);
    (summary.requests.ok >= FEWEST_WAVES * users.max(3)
        && summary.duration_s >= Some(SHORTEST_S)
        && summary.by_turn.is_empty())
    .then_some(())?;
    let (mut seen, mut settled) = (0, Vec::new());
    for window in step.windows.iter() {
        settled.extend((seen >= users && seen + users < summary.requests.ok).then_some(window));
        seen += window.planned.count;
    }
    let (quarter, is_equal) = (settled.len() / 4, has_equal_requests(step));
    type Figure = fn(&Window) -> &Moments;
    let figures: [(&str, Figure); 2] = [("TPOT", |window| &window.tpot), ("E2E", |window| &window.e2e)];
    figures.into_iter().take(if is_equal { 2 } else { 1 }).find_map(|(name, of)| {
        let typical =
            |windows: &[&Window]| median(windows.iter().filter_map(|window| Some(of(window).mean()? / 1e3)));
        let times = [typical(&settled[..quarter])?, typical(&settled[settled.len() - quarter..])?];
        slower(format!("At {},", title(step)), times, vec![summary.step], name)
    })
}

/// Attention slows a long answer too, but no more than a long prompt of as many tokens.
fn widening_gaps(scope: &Scope) -> Option<Symptom> {
    let step = *scope.of(Experiment::LongAnswers).first().filter(|_| scope.is_diagnosis())?;
    let streams = Stream::all(step);
    let (from, to) = (streams.last()?.begins(), streams.iter().map(Stream::ends).min()?);
    let fifth = to.checked_sub(from)? / 5;
    let at = |part: u64| usual_tpot_ms(&streams, (from + part * fifth, from + (part + 1) * fifth));
    let (early_ms, middle_ms, late_ms) = (at(0)?, at(2)?, at(4)?);
    let ladder = scope.of(Experiment::TokenLadder);
    let larger = ladder.iter().filter(|other| most_tokens(other) >= most_tokens(step));
    let by_attention_ms = least(larger.filter_map(|other| Batch::of(other)).map(|batch| batch.tpot_ms))?;
    let is_steady = middle_ms >= 1.1 * early_ms && late_ms >= 1.1 * middle_ms;
    (is_steady && late_ms >= LEAST_SLOWDOWN * early_ms.max(by_attention_ms)).then(|| Symptom {
        kind: Kind::WideningGaps,
        seen: format!(
            "Along one long answer TPOT rose from {} to {}, while prompts of more tokens than that left it at {}",
            milliseconds(early_ms),
            milliseconds(late_ms),
            milliseconds(by_attention_ms)
        ),
        evidence: json!({"tpot_ms": [early_ms, late_ms], "with_long_prompts_ms": by_attention_ms}),
        steps: vec![step.summary.step],
        cost: (1.0 - early_ms / late_ms, "TPOT late in an answer"),
    })
}

fn long_waits(step: &Step) -> Option<Symptom> {
    let summary = &step.summary;
    let waits = || step.sample.iter().filter(|record| record.streamed).filter_map(first_output_ms);
    let (quickest_ms, long_ms) = (least(waits())?, quantile(waits(), 0.95)?);
    // Users that start together wait for each other's prompts, and a longer prompt takes longer.
    let lengths = step.lengths.asked_input;
    let larger =
        lengths.max().zip(lengths.min()).map_or(1.0, |(longest, shortest)| longest / shortest.max(1.0));
    let together = if summary.steady.is_some() && summary.concurrency.is_none() {
        1.0
    } else {
        summary.peak_in_flight as f64
    };
    (long_ms >= LONG_WAIT_MS.max(quickest_ms * larger * (1.5 * together).max(10.0))).then(|| Symptom {
        kind: Kind::LongWaits,
        seen: format!(
            "At {}, TTFT p95 was {}, and the quickest {}",
            title(step),
            milliseconds(long_ms),
            milliseconds(quickest_ms)
        ),
        evidence: json!({"ttft_ms": [quickest_ms, long_ms]}),
        steps: vec![summary.step],
        cost: (1.0 - quickest_ms / long_ms, "TTFT p95"),
    })
}

/// The part of TPOT that neither the batch nor others' prompts account for, by the model that was fitted to the run.
fn beyond_the_model(scope: &Scope, step: &Step) -> Option<Symptom> {
    /// The model's own errors, and a busy machine, stay below this share.
    const LEAST_SHARE: f64 = 0.3;
    const SHORTEST_S: f64 = 5.0;
    let summary = &step.summary;
    let tpot_ms = summary
        .latencies
        .tpot_ms
        .filter(|_| summary.duration_s >= Some(SHORTEST_S) && !summary.client.is_limited())?
        .mean;
    let left_ms = scope.run.explanation().breakdowns.get(summary.step).copied()??.tpot?.pauses;
    (left_ms >= (LEAST_SHARE * tpot_ms).max(2.0)).then(|| Symptom {
        kind: Kind::BeyondTheModel,
        seen: format!(
            "At {}, {} of a mean TPOT of {} went neither to the batch nor to others' prompts, by the server's fitted costs",
            title(step),
            milliseconds(left_ms),
            milliseconds(tpot_ms)
        ),
        evidence: json!({"left_over_ms": left_ms, "tpot_ms": tpot_ms}),
        steps: vec![summary.step],
        cost: (left_ms / tpot_ms, "TPOT"),
    })
}

/// Whether the model has named who is behind each of the step's missed SLOs.
fn is_hurt_by_a_class(scope: &Scope, step: &Step) -> bool {
    let mut missed =
        step.summary.slo.iter().flat_map(|slo| &slo.checks).filter(|check| check.verdict == Verdict::Fail);
    let named = || scope.run.explanation().interference.get(step.summary.step).into_iter().flatten();
    missed.all(|check| check.slo.class.as_ref().is_some_and(|class| named().any(|own| own.class == *class)))
}

fn missed_slo(step: &Step) -> Option<Symptom> {
    // Broken work explains the miss.
    let slo = step.summary.slo.as_ref().filter(|_| step.summary.broken_work().is_none())?;
    let check = slo.checks.iter().find(|check| check.verdict == Verdict::Fail)?;
    Some(Symptom {
        kind: Kind::MissedSlo,
        seen: format!("At {}, {} was missed: {}", title(step), check.slo, check.detail),
        evidence: json!({"slo": check.slo, "attainment": slo.attainment}),
        steps: vec![step.summary.step],
        cost: (1.0 - slo.attainment.unwrap_or(1.0), "requests"),
    })
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, request, wording};
    use crate::analysis::run::Run;

    #[test]
    fn throughput_that_falls_with_load_is_reported_though_no_rule_claims_it() {
        let ladder = |gaps_ms: [u64; 3]| {
            let step = |(users, gap_ms): (u32, u64)| {
                (
                    closed(users, 32, 64),
                    vec![request(0, 32, (1..=64).map(|token| gap_ms * token)); users as usize],
                )
            };
            Run::of([4, 16, 32].into_iter().zip(gaps_ms).map(step).collect())
        };
        insta::assert_snapshot!(wording(&ladder([16, 17, 54])));
        assert_eq!(codes(&ladder([16, 17, 34])), [""; 0]);
    }

    #[test]
    fn an_end_slower_than_the_start_is_reported() {
        let soak = |late_gap_ms: u64| {
            let record = |n: u64| {
                let (start, gap_ms) = (n / 4 * 1000, if n < 80 { 10 } else { late_gap_ms });
                request(start, 32, (1..=32).map(|token| start + gap_ms * token))
            };
            Run::of(vec![(closed(4, 32, 32), (0..160).map(record).collect())])
        };
        assert_eq!(soak(16).findings()[0].evidence["symptom"], "slower-at-the-end");
        assert_eq!(codes(&soak(11)), [""; 0]);
    }
}
