//! `unexplained`: what is abnormal in a run's records, where no finding of the right kind and size accounts for it.

use super::prelude::*;
use super::rules::kv_pressure;
use super::scope::Harm;
use super::signals::stream::{Stream, usual_tpot_ms};
use super::signals::{batch::Batch, occupancy::Occupancy, pauses::Pauses, probes::Checkpoint};
use crate::analysis::stats::{Moments, Window};
use crate::data::verdict::Verdict;

/// A fall by a quarter. Throughput is level past the knee, and the same work differs by less on a noisy machine.
const WORSE: Size = Size { factor: 1.33, ms: 3.0 };
/// A shorter step shows no course, and a wait for a first token after which users give up.
const SHORTEST_S: f64 = 5.0;

/// With what could account for it. One that names no harm is news unless its steps have a finding that does harm.
type Symptom = (&'static [Harm], Finding);

pub fn unexplained(run: &Run, found: &[(&[Harm], Finding)]) -> Vec<Finding> {
    let mut left: Vec<Finding> = Vec::new();
    for scope in
        Scope::each(run).filter(|_| run.plan().partial_shards().is_none() && run.header.prediction.is_none())
    {
        let own = scope.steps.iter().map(|step| step.summary.step).collect_vec();
        for (harms, symptom) in all(&scope) {
            let accounts = |(harmed, finding): &(&[Harm], Finding)| {
                let is_local = harms.is_empty() || harmed.contains(&Figures);
                let is_large_enough =
                    finding.cost.is_none_or(|cost| Some(GROSS * GROSS * cost) >= symptom.cost);
                let is_of_that_kind = match harms {
                    [] => !harmed.is_empty() || finding.severity > Severity::Info,
                    _ => is_large_enough && harms.iter().any(|harm| harmed.contains(harm)),
                };
                is_of_that_kind && finding.is_in_any_of(if is_local { &symptom.steps } else { &own })
            };
            let repeats = harms.is_empty() && left.iter().any(|other| other.is_in_any_of(&symptom.steps));
            left.extend((!repeats && !found.iter().any(accounts)).then_some(symptom));
        }
    }
    left
}

/// The worst case of each kind.
fn all(scope: &Scope) -> Vec<Symptom> {
    let each = |experiments, symptom: &dyn Fn(&Step) -> Option<Finding>| {
        worst(
            scope
                .of(experiments)
                .into_iter()
                .filter(|step| !step.summary.client.is_saturated())
                .filter_map(symptom),
        )
    };
    let symptoms: [(&[Harm], _, _); _] = [
        (
            &[Pace],
            throughput_falls(scope),
            "a batch size beyond the captured GPU graphs, a full KV cache, or a slow frontend",
        ),
        (
            &[Pace, Waits, Gaps],
            each(&[Probes], &slow_requests),
            "a slow replica, other traffic, or a machine that is busy now and then",
        ),
        (
            &[Gaps],
            each(&[LongAnswers, GivenLoad], &shared_pauses),
            "garbage collection, a blocked frontend, other traffic, or compiling for a new shape",
        ),
        (
            &[Gaps],
            each(&[Ladder, Sustained, GivenLoad], &frozen_streams)
                .filter(|_| !scope.shows(&kv_pressure::RULE)),
            "preemption, one replica's pauses, or lost packets",
        ),
        (
            &[Pace],
            last_probe_is_slower(scope).or_else(|| each(&[GivenLoad], &slower_at_the_end)),
            "heat, something that grows with use, or other traffic that set in",
        ),
        (
            &[Pace],
            widening_gaps(scope),
            "a parser or detokenizer that goes over the whole answer for each token",
        ),
        (
            &[Waits],
            each(&[GivenLoad], &long_waits),
            "a queue in a gateway or in the server, or other traffic",
        ),
        (
            &[],
            each(&[GivenLoad], &|step| beyond_the_model(scope, step)),
            "pauses, preemption, other traffic, or a speed that comes and goes",
        ),
        (
            &[],
            each(&[GivenLoad], &|step| missed_slo(scope, step)),
            "simply more load than the server can carry within that objective",
        ),
    ];
    let advice = match scope.is_diagnosis() {
        true => "Find the slow requests in requests.jsonl, and by their `request_id` in the server's log.",
        false => "`llmbench diagnose`, with the same workload and load, tests for these.",
    };
    let worded = |(harms, symptom, rivals): (_, Option<Finding>, &str)| {
        let mut own = symptom?;
        own.message =
            own.message.replacen(" Cost:", &format!(". No test has shown why; it may be {rivals}. Cost:"), 1);
        own.advice.extend(own.advice.is_empty().then_some(advice));
        Some((harms, own))
    };
    symptoms.into_iter().filter_map(worded).collect()
}

fn symptom(kind: &str, seen: String, mut evidence: serde_json::Value, steps: &[&Step]) -> Finding {
    evidence["symptom"] = kind.into();
    Finding { code: "unexplained", ..Finding::new(seen, "", evidence, steps) }
}

fn worst(symptoms: impl Iterator<Item = Finding>) -> Option<Finding> {
    symptoms.max_by(|a, b| a.cost.unwrap_or(0.0).total_cmp(&b.cost.unwrap_or(0.0)))
}

fn throughput_falls(scope: &Scope) -> Option<Finding> {
    let throughput = |step: &Step| {
        let (summary, steady) = (&step.summary, step.summary.steady.as_ref());
        // A step that hardly outlasts its start shows no throughput.
        let is_long = summary.duration_s >= Some(NOTICEABLE_MS / 1e3)
            && summary.requests.ok >= summary.concurrency?.into();
        match step.plan.experiment {
            _ if !is_long || summary.client.is_saturated() => None,
            Some(Ladder) => Batch::of(step).filter(|batch| batch.is_even).map(|batch| batch.tokens_per_s()),
            _ => steady.and_then(|steady| steady.output_tokens_per_s).or(summary.output_tokens_per_s),
        }
    };
    let points = scope
        .of(&[Ladder, GivenLoad])
        .into_iter()
        .filter_map(|step| Some((step, throughput(step)?)))
        .collect_vec();
    // Noise only lowers throughput, so each load stands at its best repeat.
    let best = |step: &Step, order| {
        let is_alike = |other: &Step| {
            other.plan.experiment == step.plan.experiment
                && (!is_users_load(step) || is_same_work(step, other))
        };
        let alike = points.iter().filter(|(other, _)| {
            is_alike(other) && other.summary.concurrency.cmp(&step.summary.concurrency) == order
        });
        alike.max_by(|a, b| a.1.total_cmp(&b.1)).copied()
    };
    worst(points.iter().filter_map(|(step, _)| {
        let ((light, high), (heavy, low)) =
            (best(step, std::cmp::Ordering::Less)?, best(step, std::cmp::Ordering::Equal)?);
        let seen = format!(
            "Throughput fell from {} tok/s at {} to {} at {}",
            figure(high),
            title(light),
            figure(low),
            title(heavy)
        );
        let finding =
            symptom("throughput-falls", seen, json!({"tokens_per_s": [high, low]}), &[light, heavy]);
        (high >= WORSE.factor * low).then(|| finding.costing(1.0 - low / high, "throughput"))
    }))
}

fn slow_requests(step: &Step) -> Option<Finding> {
    let times = finished(step)
        .filter(|_| is_lone(step) && has_equal_requests(step))
        .filter_map(last_output_ms)
        .collect_vec();
    let usual_ms = quantile(times.iter().copied(), QUICK)?;
    let slow = times
        .iter()
        .copied()
        .filter(|ms| *ms >= Size { factor: GROSS, ms: HICCUP_MS }.over(usual_ms))
        .collect_vec();
    let slow_ms = median(slow.iter().copied()).filter(|ms| !has_stalled(step, ms - usual_ms))?;
    let (count, all, [usual, long]) = (slow.len(), times.len(), [usual_ms, slow_ms].map(milliseconds));
    (count > 2 && count as f64 > QUICK * all as f64).then_some(())?;
    let seen = format!(
        "Of {all} equal requests, sent one at a time, {count} took about {long} and the quick ones {usual}"
    );
    let finding = symptom(
        "slow-requests",
        seen,
        json!({"slow": count, "requests": all, "e2e_ms": [usual_ms, slow_ms]}),
        &[step],
    );
    Some(finding.costing(1.0 - usual_ms / mean(times)?, "their time"))
}

fn shared_pauses(step: &Step) -> Option<Finding> {
    let pauses = Pauses::of(step)?;
    let long =
        pauses.longer_than(NOTICEABLE_MS.max(10.0 * pauses.usual_gap_ms)).map(|pause| pause.ms).collect_vec();
    // One pause is a hiccup, unless it is a long one.
    let longest_ms = most(long.iter().copied())
        .filter(|ms| !has_stalled(step, *ms) && (long.len() > 1 || *ms >= GROSS * GROSS * NOTICEABLE_MS))?;
    let often = if long.len() == 1 { "once".into() } else { format!("{} times", long.len()) };
    let (title, [longest, gap]) = (title(step), [longest_ms, pauses.usual_gap_ms].map(milliseconds));
    let seen = format!(
        "At {title}, all streams paused {often} for up to {longest}, with no prompt of llmbench's to account for it; \
         their usual gap is {gap}"
    );
    let finding =
        symptom("shared-pauses", seen, json!({"pauses": long.len(), "longest_ms": longest_ms}), &[step]);
    Some(finding.costing(long.iter().sum::<f64>() / pauses.watched_ms, "a stream's time"))
}

fn frozen_streams(step: &Step) -> Option<Finding> {
    let frozen = Occupancy::of(step).freezes_ms;
    let longest_ms = *frozen.last().filter(|ms| **ms >= 1e3 && !has_stalled(step, **ms))?;
    let seen = format!(
        "At {}, streams froze in mid-answer for up to {} while others ran on",
        title(step),
        milliseconds(longest_ms)
    );
    let share = frozen.iter().sum::<f64>() / finished(step).filter_map(last_output_ms).sum::<f64>();
    Some(
        symptom("frozen-streams", seen, json!({"longest_ms": longest_ms}), &[step])
            .costing(share, "the requests' time"),
    )
}

fn slower(place: &str, times_ms: [f64; 2], steps: &[&Step], of: &str) -> Option<Finding> {
    let [early, late] = times_ms.map(milliseconds);
    let seen = format!("{place}, {of} was {early} at the start and {late} at the end");
    let finding = symptom("slower-at-the-end", seen, json!({"times_ms": times_ms}), steps);
    (times_ms[1] >= WORSE.over(times_ms[0])).then(|| finding.costing(1.0 - times_ms[0] / times_ms[1], of))
}

/// The last three must all be slow, so that a passing load is not taken for it.
fn last_probe_is_slower(scope: &Scope) -> Option<Finding> {
    let [first, .., a, b, c] = Checkpoint::all(scope)[..] else { return None };
    slower(
        "For one small request",
        [first.pace_ms, a.pace_ms.min(b.pace_ms).min(c.pace_ms)],
        &[first.step, c.step],
        "TPOT",
    )
}

/// In a closed loop the load is the same throughout, but for the first and the last wave.
fn slower_at_the_end(step: &Step) -> Option<Finding> {
    const FEWEST_WAVES: u64 = 8;
    let (users, summary) = (u64::from(step.summary.concurrency?), &step.summary);
    let is_long =
        summary.requests.ok >= FEWEST_WAVES * users.max(3) && summary.duration_s >= Some(SHORTEST_S);
    let (mut seen, mut settled) = (0, Vec::new());
    for window in step.windows.iter().filter(|_| is_long && summary.by_turn.is_empty()) {
        settled.extend((seen >= users && seen + users < summary.requests.ok).then_some(window));
        seen += window.planned.count;
    }
    let judged = |name, of: fn(&Window) -> &Moments| {
        let typical =
            |windows: &[&Window]| median(windows.iter().filter_map(|window| Some(of(window).mean()? / 1e3)));
        let quarter = settled.len() / 4;
        slower(
            &format!("At {}", title(step)),
            [typical(&settled[..quarter])?, typical(&settled[settled.len() - quarter..])?],
            &[step],
            name,
        )
    };
    judged("TPOT", |window| &window.tpot)
        .or_else(|| judged("E2E", |window| &window.e2e).filter(|_| has_equal_requests(step)))
}

/// Attention slows a long answer too, but no more than a long prompt of as many tokens.
fn widening_gaps(scope: &Scope) -> Option<Finding> {
    let step =
        *scope.only(&[LongAnswers]).iter().find(|step| step.plan.mode == crate::data::plan::Mode::Stream)?;
    let streams = Stream::all(step);
    let (from, to) = (streams.last()?.begins(), streams.iter().map(Stream::ends).min()?);
    let at = |start: f64| {
        [start, start + QUICK].map(|share| from + (share * to.saturating_sub(from) as f64) as Micros)
    };
    let [early_ms, middle_ms, late_ms] =
        [0.0, 2.0 * QUICK, 1.0 - QUICK].map(|start| usual_tpot_ms(&streams, at(start).into()));
    let (early_ms, middle_ms, late_ms) = (early_ms?, middle_ms?, late_ms?);
    (middle_ms >= SLIGHT * early_ms && late_ms >= WORSE.over(early_ms).max(SLIGHT * middle_ms))
        .then_some(())?;
    let (tokens, ladder) = (Occupancy::of(step).tokens, Occupancy::all(&scope.only(&[TokenLadder])));
    let rung = ladder.iter().max_by_key(|rung| rung.tokens as u64)?;
    let by_attention_ms =
        early_ms + (Batch::of(rung.step)?.tpot_ms - early_ms).max(0.0) * tokens / rung.tokens;
    (late_ms >= WORSE.over(by_attention_ms)).then_some(())?;
    let [early, late, long] = [early_ms, late_ms, by_attention_ms].map(milliseconds);
    let seen = format!(
        "Along one long answer TPOT rose from {early} to {late}, while prompts of as many tokens would leave it at {long}"
    );
    let evidence = json!({"tpot_ms": [early_ms, late_ms], "with_long_prompts_ms": by_attention_ms});
    Some(
        symptom("widening-gaps", seen, evidence, &[step])
            .costing(1.0 - early_ms / late_ms, "TPOT late in an answer"),
    )
}

fn long_waits(step: &Step) -> Option<Finding> {
    let (summary, lengths) = (&step.summary, step.lengths.asked_input);
    let waits = || step.sample.iter().filter(|record| record.streamed).filter_map(first_output_ms);
    let (quickest_ms, long_ms) = (least(waits())?, quantile(waits(), 0.95)?);
    // Users that start together wait for each other's prompts, and a longer prompt takes longer.
    let larger =
        lengths.max().zip(lengths.min()).map_or(1.0, |(longest, shortest)| longest / shortest.max(1.0));
    let together =
        if summary.steady.is_some() && summary.concurrency.is_none() { 1 } else { summary.peak_in_flight };
    (long_ms >= (1e3 * SHORTEST_S).max(quickest_ms * larger * (CLEAR * together as f64).max(10.0)))
        .then_some(())?;
    let seen = format!(
        "At {}, TTFT p95 was {}, and the quickest {}",
        title(step),
        milliseconds(long_ms),
        milliseconds(quickest_ms)
    );
    let finding = symptom("long-waits", seen, json!({"ttft_ms": [quickest_ms, long_ms]}), &[step]);
    Some(finding.costing(1.0 - quickest_ms / long_ms, "TTFT p95"))
}

/// The part of TPOT that neither the batch nor others' prompts account for, by the model that was fitted to the run.
fn beyond_the_model(scope: &Scope, step: &Step) -> Option<Finding> {
    let summary =
        Some(&step.summary).filter(|own| own.duration_s >= Some(SHORTEST_S) && !own.client.is_limited())?;
    let tpot_ms = summary.latencies.tpot_ms?.mean;
    let left_ms = scope.run.model_fit().breakdowns.get(summary.step).copied()??.tpot?.pauses;
    (tpot_ms >= Size { factor: CLEAR, ..WORSE }.over(tpot_ms - left_ms)).then_some(())?;
    let (title, [left, tpot]) = (title(step), [left_ms, tpot_ms].map(milliseconds));
    let seen = format!(
        "At {title}, {left} of a mean TPOT of {tpot} went neither to the batch nor to others' prompts, by the server's fitted costs"
    );
    let finding =
        symptom("beyond-the-model", seen, json!({"left_over_ms": left_ms, "tpot_ms": tpot_ms}), &[step]);
    Some(finding.costing(left_ms / tpot_ms, "TPOT"))
}

/// A search misses its objectives on purpose. Broken work explains a miss, and so does a class that the model names.
fn missed_slo(scope: &Scope, step: &Step) -> Option<Finding> {
    let slo = step
        .summary
        .slo
        .as_ref()
        .filter(|_| step.summary.broken_work().is_none() && scope.run.header.capacity.is_none())?;
    let named = || scope.run.model_fit().interference.get(step.summary.step).into_iter().flatten();
    let mut missed = slo.checks.iter().filter(|check| check.verdict == Verdict::Fail);
    let check = missed
        .find(|check| check.slo.class.as_ref().is_none_or(|class| named().all(|own| own.class != *class)))?;
    let seen = format!("At {}, {} was missed: {}", title(step), check.slo, check.detail);
    let finding =
        symptom("missed-slo", seen, json!({"slo": check.slo, "attainment": slo.attainment}), &[step]);
    let finding =
        Finding { advice: "`llmbench search` finds the highest load that meets it.".into(), ..finding };
    Some(finding.into_note().costing(1.0 - slo.attainment.unwrap_or(1.0), "requests"))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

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
    fn a_harmless_note_does_not_hide_a_missed_slo() {
        let mut run = Run::of(vec![(closed(1, 32, 2), Vec::new())]);
        run.header.plan.slos = vec!["ttft.p50<100ms".parse().unwrap()];
        run.steps = vec![Step::of(run.plan(), 0, one_after_another(40, 32, |_| vec![300, 310]))];
        let left = |finding: Finding| super::unexplained(&run, &[(&[], finding)]).len();
        let other = Finding::new(String::new(), "", json!({}), &[&run.steps[0]]);
        assert_eq!([left(other.clone().into_note()), left(other)], [1, 0]);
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
