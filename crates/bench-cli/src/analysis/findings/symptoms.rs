//! `unexplained`: what is abnormal in a run's records, where no finding of the right kind and size accounts for it.

use super::{prelude::*, scope::Harm};
use crate::data::verdict::Verdict;

/// A fall by a quarter. Throughput is level past the knee, and the same work differs by less on a noisy machine.
const WORSE: Size = Size { factor: 1.33, ms: 3.0 };
/// A shorter step shows no course, and a wait for a first token after which users give up.
const SHORTEST_S: f64 = 5.0;

pub fn unexplained(run: &Run, found: &[(&[Harm], Finding)]) -> Vec<Finding> {
    let mut left: Vec<Finding> = Vec::new();
    let advice = match run.plan().is_diagnosis() {
        true => "Find the slow requests in requests.jsonl, and by their `request_id` in the server's log.",
        false => "`llmbench diagnose`, with the same workload and load, tests for these.",
    };
    let is_measured_whole = run.plan().partial_shards().is_none() && run.header.prediction.is_none();
    for scope in Scope::each(run).filter(|_| is_measured_whole) {
        let own = scope.steps.iter().map(|step| step.number()).collect_vec();
        for (harms, mut symptom) in all(&scope) {
            let accounts = |(harmed, finding): &(&[Harm], Finding)| {
                let is_local = harms.is_empty() || harmed.contains(&Figures);
                let is_large = finding.cost.is_none_or(|cost| Some(GROSS * GROSS * cost) >= symptom.cost);
                let is_of_that_kind = match harms {
                    [] => !harmed.is_empty() || finding.severity > Severity::Info,
                    _ => is_large && harms.iter().any(|harm| harmed.contains(harm)),
                };
                is_of_that_kind && finding.is_in_any_of(if is_local { &symptom.steps } else { &own })
            };
            let repeats = harms.is_empty() && left.iter().any(|other| other.is_in_any_of(&symptom.steps));
            let is_news = !repeats && !found.iter().any(accounts);
            symptom.advice.extend(symptom.advice.is_empty().then_some(advice));
            left.extend(is_news.then_some(symptom));
        }
    }
    left
}

/// The worst case of each kind, with the harms that could account for it. One without any is news unless its steps
/// have a finding that does harm.
fn all(scope: &Scope) -> impl Iterator<Item = (&'static [Harm], Finding)> + use<> {
    let worst = |experiments, symptom: &dyn Fn(&Step) -> Option<Finding>| {
        let steps = scope.of(experiments).those(|step| !step.client.is_saturated());
        highest(steps.each(symptom), |one| one.cost.unwrap_or(0.0))
    };
    let frozen = worst(&[Ladder, Sustained, GivenLoad], &frozen_streams);
    let symptoms: [(&[Harm], _); _] = [
        (&[Pace], throughput_falls(scope)),
        (&[Pace, Waits, Gaps], worst(&[Probes], &slow_requests)),
        (&[Gaps], worst(&[LongAnswers, GivenLoad], &shared_pauses)),
        (&[Gaps], frozen.filter(|_| !scope.shows(&kv_pressure::RULE))),
        (&[Pace], last_probe_is_slower(scope).or_else(|| worst(&[GivenLoad], &slower_at_the_end))),
        (&[Pace], widening_gaps(scope)),
        (&[Waits], worst(&[GivenLoad], &long_waits)),
        (&[], worst(&[GivenLoad], &|step| beyond_the_model(scope, step))),
        (&[], worst(&[GivenLoad], &|step| missed_slo(scope.run, step))),
    ];
    symptoms.into_iter().filter_map(|(harms, symptom)| Some((harms, symptom?)))
}

fn symptom(seen: String, causes: &str, evidence: Value, steps: &[&Step]) -> Finding {
    let message = format!("{seen}. No test has shown why; it may be {causes}.");
    Finding { code: "unexplained", ..Finding::new(message, "", evidence, steps) }
}

/// Absent for a step that hardly outlasts its start.
fn throughput(step: &Step) -> Option<f64> {
    let is_long = 1e3 * step.duration_s? >= NOTICEABLE_MS && step.requests.ok >= step.concurrency?.into();
    match step.plan.experiment {
        _ if !is_long || step.client.is_saturated() => None,
        Some(Ladder) => Batch::of(step).filter(|batch| batch.is_even).map(|batch| batch.tokens_per_s()),
        _ => step.steady.as_ref().and_then(|steady| steady.output_tokens_per_s).or(step.output_tokens_per_s),
    }
}

fn throughput_falls(scope: &Scope) -> Option<Finding> {
    let points = scope.of(&[Ladder, GivenLoad]).each(|step| Some((step, throughput(step)?)));
    let falls = points.each(|(step, _)| {
        let alike = points.those(|(other, _)| other.plan.experiment == step.plan.experiment);
        let alike = alike.those(|(other, _)| !is_users_load(step) || is_same_work(step, other));
        // Noise only lowers throughput, so each load stands at its best repeat.
        let lighter = highest(alike.those(|one| one.0.concurrency < step.concurrency), |one| one.1);
        lighter.zip(highest(alike.those(|one| one.0.concurrency == step.concurrency), |one| one.1))
    });
    let ((light, high), (heavy, low)) = highest(falls, |(light, heavy)| light.1 / heavy.1)?;
    let ([from, to], [lighter, heavier]) = ([high, low].map(figure), [light, heavy].map(title));
    let seen = format!("Throughput fell from {from} tok/s at {lighter} to {to} at {heavier}");
    let causes = "a batch size beyond the captured GPU graphs, a full KV cache, or a slow frontend";
    let evidence = json!({"symptom": "throughput-falls", "tokens_per_s": [high, low]});
    let finding = symptom(seen, causes, evidence, &[light, heavy]).costing(1.0 - low / high, "throughput");
    (high >= WORSE.factor * low).then_some(finding)
}

fn slow_requests(step: &Step) -> Option<Finding> {
    let times = finished(step).filter_map(last_output_ms).collect_vec();
    let usual_ms = quantile(&times, QUICK).filter(|_| is_lone(step) && has_equal_requests(step))?;
    let slow = times.those(|ms| ms >= Size { factor: GROSS, ms: HICCUP_MS }.over(usual_ms));
    let slow_ms = median(&slow).filter(|ms| !has_stalled(step, ms - usual_ms))?;
    let (count, all, e2e_ms) = (slow.len(), times.len(), [usual_ms, slow_ms]);
    let [usual, long] = e2e_ms.map(milliseconds);
    let seen = format!("Of {all} equal lone requests, {count} took about {long} and the quick ones {usual}");
    let causes = "a slow replica, other traffic, or a machine that is busy now and then";
    let evidence = json!({"symptom": "slow-requests", "slow": count, "requests": all, "e2e_ms": e2e_ms});
    (count > 2 && count as f64 > QUICK * all as f64).then_some(())?;
    Some(symptom(seen, causes, evidence, &[step]).costing(1.0 - usual_ms / mean(times)?, "their time"))
}

fn shared_pauses(step: &Step) -> Option<Finding> {
    let pauses = Pauses::of(step)?;
    let long = pauses.lengths_from(NOTICEABLE_MS.max(10.0 * pauses.usual_gap_ms));
    // One pause is a hiccup, unless it is a long one.
    let longest_ms = most(&long).filter(|ms| long.len() > 1 || *ms >= GROSS * GROSS * NOTICEABLE_MS)?;
    let often = if long.len() == 1 { "once".into() } else { format!("{} times", long.len()) };
    let (title, [longest, gap]) = (title(step), [longest_ms, pauses.usual_gap_ms].map(milliseconds));
    let seen = format!(
        "At {title}, all streams paused {often} for up to {longest}, with no prompt of llmbench's to account for it; \
         their usual gap is {gap}"
    );
    let causes = "garbage collection, a blocked frontend, other traffic, or compiling for a new shape";
    let evidence = json!({"symptom": "shared-pauses", "pauses": long.len(), "longest_ms": longest_ms});
    let (finding, all_ms) = (symptom(seen, causes, evidence, &[step]), long.iter().sum::<f64>());
    (!has_stalled(step, longest_ms)).then(|| finding.costing(all_ms / pauses.watched_ms, "a stream's time"))
}

fn frozen_streams(step: &Step) -> Option<Finding> {
    let held = Occupancy::of(step);
    let longest_ms = *held.freezes_ms.last().filter(|ms| **ms >= 1e3 && !has_stalled(step, **ms))?;
    let (title, longest) = (title(step), milliseconds(longest_ms));
    let seen = format!("At {title}, streams froze in mid-answer for up to {longest} while others ran on");
    let evidence = json!({"symptom": "frozen-streams", "longest_ms": longest_ms});
    let finding = symptom(seen, "preemption, one replica's pauses, or lost packets", evidence, &[step]);
    Some(finding.costing(held.frozen_share(), "the requests' time"))
}

fn slower(place: &str, times_ms: [f64; 2], steps: &[&Step], of: &str) -> Option<Finding> {
    let [early, late] = times_ms.map(milliseconds);
    let seen = format!("{place}, {of} was {early} at the start and {late} at the end");
    let causes = "heat, something that grows with use, or other traffic that set in";
    let finding = symptom(seen, causes, json!({"symptom": "slower-at-the-end", "times_ms": times_ms}), steps);
    (times_ms[1] >= WORSE.over(times_ms[0])).then(|| finding.costing(1.0 - times_ms[0] / times_ms[1], of))
}

/// The last three must all be slow, so that a passing load is not taken for it.
fn last_probe_is_slower(scope: &Scope) -> Option<Finding> {
    let [first, .., a, b, c] = Checkpoint::all(scope)[..] else { return None };
    let times_ms = [first.pace_ms, least([a, b, c].map(|one| one.pace_ms))?];
    slower("For one small request", times_ms, &[first.step, c.step], "TPOT")
}

/// In a closed loop the load is the same throughout, but for the first and the last wave.
fn slower_at_the_end(step: &Step) -> Option<Finding> {
    const FEWEST_WAVES: u64 = 8;
    let (users, mut seen, mut settled) = (u64::from(step.concurrency?), 0, Vec::new());
    let is_long = step.requests.ok >= FEWEST_WAVES * users.max(3) && step.duration_s >= Some(SHORTEST_S);
    for window in step.windows.iter().filter(|_| is_long && step.by_turn.is_empty()) {
        settled.extend((seen >= users && seen + users < step.requests.ok).then_some(window));
        seen += window.planned.count;
    }
    let quarters = [&settled[..settled.len() / 4], &settled[settled.len() - settled.len() / 4..]];
    let judged = |name, of: fn(&Window) -> Option<f64>| {
        let [early, late] = quarters.map(|windows| median(windows.each(of)));
        slower(&format!("At {}", title(step)), [early? / 1e3, late? / 1e3], &[step], name)
    };
    let by_e2e = || judged("E2E", |window| window.e2e.mean()).filter(|_| has_equal_requests(step));
    judged("TPOT", |window| window.tpot.mean()).or_else(by_e2e)
}

/// Attention slows a long answer too, but no more than a long prompt of as many tokens.
fn widening_gaps(scope: &Scope) -> Option<Finding> {
    let step = *scope.only(&[LongAnswers]).iter().find(|step| step.plan.mode == Mode::Stream)?;
    let streams = Stream::all(step);
    let (from, to) = while_all_ran(&streams)?;
    let at = |share: f64| from + (share * to.saturating_sub(from) as f64) as Micros;
    let fifth = |place: f64| usual_tpot_ms(&streams, (at(place / 5.0), at((place + 1.0) / 5.0)));
    let (ends @ [early_ms, late_ms], middle_ms) = ([fifth(0.0)?, fifth(4.0)?], fifth(2.0)?);
    (middle_ms >= SLIGHT * early_ms && late_ms >= SLIGHT * middle_ms).then_some(())?;
    let rung = highest(Occupancy::all(&scope.only(&[TokenLadder])), |rung| rung.tokens.trunc())?;
    let added_ms = (Batch::of(rung.step)?.tpot_ms - early_ms).max(0.0);
    let long_ms = early_ms + added_ms * Occupancy::of(step).tokens / rung.tokens;
    let [early, late, long] = [early_ms, late_ms, long_ms].map(milliseconds);
    let seen = format!("Along one answer TPOT rose from {early} to {late}; as long a prompt gives {long}");
    let causes = "a parser or detokenizer that goes over the whole answer for each token";
    let evidence = json!({"symptom": "widening-gaps", "tpot_ms": ends, "with_long_prompts_ms": long_ms});
    let (finding, cost) = (symptom(seen, causes, evidence, &[step]), 1.0 - early_ms / late_ms);
    (late_ms >= WORSE.over(long_ms)).then(|| finding.costing(cost, "TPOT late in an answer"))
}

fn long_waits(step: &Step) -> Option<Finding> {
    let waits = step.sample.iter().filter(|one| one.streamed).filter_map(first_output_ms).collect_vec();
    let (quickest_ms, long_ms, lengths) = (least(&waits)?, quantile(waits, 0.95)?, step.lengths.asked_input);
    // Users that start together wait for each other's prompts, and a longer prompt takes longer.
    let larger = lengths.max().zip(lengths.min()).map_or(1.0, |(most, least)| most / least.max(1.0));
    let together = if step.steady.is_some() && step.concurrency.is_none() { 1 } else { step.peak_in_flight };
    let allowed_ms = (1e3 * SHORTEST_S).max(quickest_ms * larger * (CLEAR * together as f64).max(10.0));
    let (title, [long, quickest]) = (title(step), [long_ms, quickest_ms].map(milliseconds));
    let seen = format!("At {title}, TTFT p95 was {long}, and the quickest {quickest}");
    let evidence = json!({"symptom": "long-waits", "ttft_ms": [quickest_ms, long_ms]});
    let finding = symptom(seen, "a queue in a gateway or in the server, or other traffic", evidence, &[step]);
    (long_ms >= allowed_ms).then(|| finding.costing(1.0 - quickest_ms / long_ms, "TTFT p95"))
}

/// The part of TPOT that neither the batch nor others' prompts account for, by the model that was fitted to the run.
fn beyond_the_model(scope: &Scope, step: &Step) -> Option<Finding> {
    let is_telling = step.duration_s >= Some(SHORTEST_S) && !step.client.is_limited();
    let tpot_ms = step.latencies.tpot_ms.filter(|_| is_telling)?.mean;
    let left_ms = scope.run.model_fit().breakdowns.get(step.number()).copied()??.tpot?.pauses;
    let (title, [left, tpot]) = (title(step), [left_ms, tpot_ms].map(milliseconds));
    let seen = format!("At {title}, {left} of a TPOT of {tpot} went to neither the batch nor any prompt");
    let causes = "pauses, preemption, other traffic, or a speed that comes and goes";
    let evidence = json!({"symptom": "beyond-the-model", "left_over_ms": left_ms, "tpot_ms": tpot_ms});
    let finding = symptom(seen, causes, evidence, &[step]).costing(left_ms / tpot_ms, "TPOT");
    (tpot_ms >= Size { factor: CLEAR, ..WORSE }.over(tpot_ms - left_ms)).then_some(finding)
}

/// A search misses its objectives on purpose. Broken work explains a miss, and so does a class that the model names.
fn missed_slo(run: &Run, step: &Step) -> Option<Finding> {
    let slo = step.slo.as_ref().filter(|_| step.broken_work().is_none() && run.header.capacity.is_none())?;
    let named = || run.model_fit().interference.get(step.number()).into_iter().flatten();
    let mut missed = slo.checks.iter().filter(|check| check.verdict == Verdict::Fail);
    let check =
        missed.find(|one| one.slo.class.iter().all(|class| named().all(|own| own.class != *class)))?;
    let seen = format!("At {}, {} was missed: {}", title(step), check.slo, check.detail);
    let causes = "simply more load than the server can carry within that objective";
    let evidence = json!({"symptom": "missed-slo", "slo": check.slo, "attainment": slo.attainment});
    let advice = "`llmbench search` finds the highest load that meets it.".into();
    let finding = Finding { advice, ..symptom(seen, causes, evidence, &[step]) };
    Some(finding.into_note().costing(1.0 - slo.attainment.unwrap_or(1.0), "requests"))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    #[test]
    fn throughput_that_falls_with_load_is_reported_though_no_rule_claims_it() {
        let step = |(users, gap_ms)| burst(users, 32, 64, |_, token| (token + 1) * gap_ms);
        let ladder = |last_ms: u64| run_of([(4, 16), (16, 17), (32, last_ms)].map(step));
        assert_snapshot!(wording(&ladder(54)));
        assert_eq!(codes(&ladder(34)), NOTHING);
    }

    #[test]
    fn a_harmless_note_does_not_hide_a_missed_slo() {
        let mut run = run_of([(closed(1, 32, 2), Vec::new())]);
        run.header.plan.slos = vec!["ttft.p50<100ms".parse().unwrap()];
        run.steps = vec![Step::of(run.plan(), 0, in_turn(40, 32, 2, |_, token| 300 + 10 * token).1)];
        let left = |finding: Finding| super::unexplained(&run, &[(&[], finding)]).len();
        let other = Finding::new(String::new(), "", json!({}), &[&run.steps[0]]);
        assert_eq!([left(other.clone().into_note()), left(other)], [1, 0]);
    }

    #[test]
    fn an_end_slower_than_the_start_is_reported() {
        let answer = |start, gap_ms: u64| request(start, 32, (1..=32).map(|token| start + gap_ms * token));
        let records = |late| (0..160).map(move |n| answer(n / 4 * 1000, if n < 80 { 10 } else { late }));
        let soak = |late_ms| run_of([(closed(4, 32, 32), records(late_ms).collect())]);
        assert_eq!(soak(16).findings()[0].evidence["symptom"], "slower-at-the-end");
        assert_eq!(codes(&soak(11)), NOTHING);
    }
}
