//! `uneven-replicas`: equal requests fall into a fast and a slow group.
//!
//! One engine makes a token for all of its streams in each step, so streams that run side by side at different paces
//! are on different engines.

use super::{other_traffic, periodic_pauses};
use crate::analysis::findings::prelude::*;
use crate::analysis::findings::signals::stream::{Interval, Stream, length_ms, pace_ms, spread};
use crate::analysis::findings::signals::{groups::Groups, noise::noise};

#[distributed_slice(RULES)]
pub static RULE: Rule =
    Rule::of_load("uneven-replicas", judge).tested_by(&[Ladder]).harms(&[Waits, Pace, Gaps]);

/// Equal replicas with somewhat unequal batches stay within this.
const APART: Size = Size::factor(NOTABLE);
/// A first token also waits for the step under way, and for the network.
const LATER: Size = Size { factor: CLEAR, ms: 30.0 };
/// So many moments of a step are looked at, and so many requests make a group.
const MOMENTS: usize = 6;
const FEWEST: usize = 3;

fn judge(scope: &Scope) -> Outcome {
    let mut steps = scope.of(&[Ladder, GivenLoad]);
    steps.retain(|step| step.plan.workload.mix.len() < 2);
    // In large batches the work of the batch can drown the difference, so the lightest steps decide.
    steps.sort_by_key(|step| step.summary.peak_in_flight);
    if let Some(outcome) = by_name(scope, &steps) {
        return outcome;
    }
    let moments =
        steps.iter().flat_map(|step| side_by_side(step).into_iter().map(move |groups| (*step, groups)));
    let moments = moments.take(FEWEST * MOMENTS).collect_vec();
    let split = moments.iter().filter_map(|(step, groups)| Some((*step, (*groups)?))).collect_vec();
    if split.len() >= FEWEST && 2 * split.len() > moments.len() {
        let ((step, groups), steps) = (split[split.len() / 2], split.iter().map(|one| one.0).collect_vec());
        // Others' load can be uneven too, but a replica that is twice as slow is so whatever the reason.
        scope.rule_out_if(groups.slow_ms < GROSS * groups.fast_ms, &other_traffic::RULE)?;
        return found(
            scope,
            &format!("At {}, streams that ran side by side", title(step)),
            "TPOT",
            groups,
            &steps,
        );
    }
    if let Some(outcome) = one_at_a_time(scope, moments.len() >= MOMENTS && split.is_empty()) {
        return outcome;
    }
    moments.first().ok_or("too few streams were seen running side by side")?;
    require(split.is_empty(), "streams ran at different paces only now and then")?;
    passed("streams that ran side by side kept one pace")
}

/// The step of a stream's engine when it reads no prompt.
fn quiet_step_ms(stream: &Stream, (from, to): Interval) -> Option<f64> {
    let gaps = stream.gaps().filter(|gap| from <= gap.0 && gap.1 <= to).map(length_ms).collect_vec();
    quantile(gaps.iter().copied(), QUICK).filter(|_| gaps.len() > FEWEST)
}

/// Where the replies name the workers, each is judged at its quickest.
fn by_name(scope: &Scope, steps: &[&Step]) -> Option<Outcome> {
    let streams = steps.iter().flat_map(|step| Stream::all(step));
    let paces =
        streams.filter_map(|one| Some((one.record.served_by()?, quiet_step_ms(&one, (0, Micros::MAX))?)));
    let workers = paces.into_group_map().into_iter().filter(|(_, paces)| paces.len() >= FEWEST);
    let workers = workers
        .filter_map(|(name, paces)| Some((quantile(paces.iter().copied(), QUICK)?, name, paces.len())));
    let [(fast_ms, _, fast), .., (slow_ms, name, slow)] =
        &workers.sorted_by(|a, b| a.0.total_cmp(&b.0)).collect_vec()[..]
    else {
        return None;
    };
    // A worker that was dealt more of the requests is slower for that alone.
    let least = Size::factor(APART.factor.max(*slow as f64 / *fast as f64));
    let effect = Effect::contrast(&[*fast_ms; FEWEST], &[*slow_ms; FEWEST], noise(scope))?;
    let [quickest, slowest] = effect.in_words();
    let seen = format!("took {slowest} for a step, and the quickest worker {quickest}");
    Some(effect.decide(least, &format!("the slowest worker {seen}")).map(|effect| {
        let all = steps.iter().map(|step| step.sample.len()).sum::<usize>();
        let mut finding =
            finding(format!("The worker {name} {seen}"), "TPOT", effect, *slow as f64 / all as f64, steps);
        finding.evidence["worker"] = name.as_str().into();
        finding
    }))
}

/// For a few moments of the step at which enough streams ran, their two groups, if they had such.
fn side_by_side(step: &Step) -> Vec<Option<Groups>> {
    let streams = Stream::all(step);
    let short =
        quantile(streams.iter().map(|stream| (stream.ends() - stream.begins()) as f64), QUICK).unwrap_or(0.0);
    let at = |anchor: &Stream| {
        let during =
            [2.0 * QUICK, 1.0 / SLIGHT].map(|share| anchor.begins() + (share * short) as Micros).into();
        let gaps = streams
            .iter()
            .filter(|one| one.spans(during))
            .filter_map(|one| quiet_step_ms(one, during))
            .collect_vec();
        // A replica that was dealt more of the streams is slower for that alone.
        let is_no_crowding =
            |groups: &Groups| groups.slow_ms / groups.fast_ms > groups.slow as f64 / groups.fast as f64;
        (gaps.len() > FEWEST)
            .then(|| Groups::of(&gaps, gaps.len() / (2 * MOMENTS), APART).filter(is_no_crowding))
    };
    // Among unequal requests, the batches of equal replicas differ too.
    spread(&streams, MOMENTS).filter(|_| has_fixed_lengths(step)).filter_map(at).collect()
}

/// Lone requests show a replica that is slow to begin, and one whose streams cannot be watched.
fn one_at_a_time(scope: &Scope, ran_alike: bool) -> Option<Outcome> {
    let mut steps = scope.of(&[Probes, Serial]);
    // The first probe after a load may meet the end of it, so a pair says nothing.
    steps.retain(|step| is_lone(step) && has_equal_requests(step) && step.sample.len() >= FEWEST);
    steps.chunk_by(|a, b| is_same_work(a, b)).find_map(|same| {
        let (waits, paces): (Vec<f64>, Vec<f64>) =
            all_finished(same).filter_map(|one| first_output_ms(one).zip(pace_ms(one))).unzip();
        // One late wake-up is all of a very short answer's pace.
        let has_paces = all_finished(same).all(|one| one.asked_output_tokens as usize > FEWEST);
        let (figure, groups) = match dealt_out(&paces, APART).filter(|_| has_paces) {
            Some(groups) => (!ran_alike).then_some(("TPOT", groups))?,
            None => ("TTFT", dealt_out(&waits, LATER)?),
        };
        let pace = |is_slow| {
            median(
                waits
                    .iter()
                    .zip(&paces)
                    .filter(|one| (*one.0 >= groups.boundary_ms) == is_slow)
                    .map(|one| *one.1),
            )
        };
        // A load on the one machine would slow their tokens too, and a pause would delay some first tokens.
        (figure == "TPOT" || pace(true)? < SLIGHT * pace(false)?).then_some(())?;
        let rivals = scope
            .rule_out(&[&other_traffic::RULE])
            .and(scope.rule_out_if(figure == "TTFT", &periodic_pauses::RULE));
        Some(rivals.and_then(|()| found(scope, "Equal requests, sent one at a time,", figure, groups, same)))
    })
}

/// A load that comes and goes makes a few long runs of slow requests; a router deals them out.
fn dealt_out(times: &[f64], apart: Size) -> Option<Groups> {
    let groups = Groups::of(times, (times.len() / (2 * MOMENTS)).max(FEWEST), apart)?;
    let runs = times.iter().map(|ms| *ms >= groups.boundary_ms).dedup().count();
    (runs >= MOMENTS.max(groups.fast.min(groups.slow))).then_some(groups)
}

fn found(scope: &Scope, seen: &str, figure: &str, groups: Groups, steps: &[&Step]) -> Outcome {
    let effect = Effect::contrast(&[groups.fast_ms; FEWEST], &[groups.slow_ms; FEWEST], noise(scope))
        .ok_or("nothing was timed")?;
    let (name, percent, [fast, slow]) =
        (if figure == "TPOT" { "step" } else { figure }, 100.0 * groups.slow_share(), effect.in_words());
    let seen =
        format!("{seen} fell into two groups: {percent:.0}% had a {name} of {slow}, and the rest {fast}");
    let effect = effect.decide(Size::SLOWER, &seen)?;
    Ok(finding(
        format!("{seen}. They most likely reach different replicas"),
        figure,
        effect,
        groups.slow_share(),
        steps,
    ))
}

fn finding(seen: String, figure: &str, effect: Effect, slow_share: f64, steps: &[&Step]) -> Finding {
    let advice = "Measure the replicas apart, with a --url for each, and compare the slow one's device, clocks and \
                  settings. Until then, route by outstanding requests and not in turn.";
    let evidence = json!({"figure": figure.to_lowercase(), "fast_ms": effect.usual_ms, "slow_ms": effect.slow_ms,
                          "slow_share": slow_share, "slowdown": effect.ratio()});
    let finding =
        Finding::new(format!("{seen}: {:.1} times as slow.", effect.ratio()), advice, evidence, steps);
    finding.costing(1.0 - 1.0 / (1.0 + slow_share * (effect.ratio() - 1.0)), &format!("the mean {figure}"))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    fn burst(gap_ms: fn(u64) -> u64) -> Run {
        let records = (0..12).map(|user| request(0, 64, (0..64).map(move |token| 50 + gap_ms(user) * token)));
        Run::of(vec![(closed(12, 64, 64), records.collect())])
    }

    #[test]
    fn streams_side_by_side_differ_only_on_different_engines() {
        insta::assert_snapshot!(wording(&burst(|user| if user % 3 == 0 { 30 } else { 10 })));
        assert_eq!(
            codes(&burst(|user| if user < 9 { 14 } else { 10 })),
            [""; 0],
            "the slow one has more to do"
        );
    }

    #[test]
    fn lone_requests_must_be_dealt_out_and_not_slow_in_one_run() {
        let series = |is_slow: fn(usize) -> bool| {
            let chunks = |place| (1..=20).map(|token| token * if is_slow(place) { 30 } else { 10 }).collect();
            Run::of(vec![(closed(1, 64, 20), one_after_another(18, 64, chunks))])
        };
        assert_eq!(codes(&series(|place| place % 3 == 1)), ["uneven-replicas"]);
        assert_eq!(codes(&series(|place| (6..12).contains(&place))), ["unexplained"]);
    }

    #[test]
    fn a_single_gap_is_no_pace() {
        let chunks = |place| vec![10, if place % 3 == 1 { 40 } else { 20 }];
        let run = Run::of(vec![(closed(1, 64, 2), one_after_another(18, 64, chunks))]);
        assert!(!codes(&run).contains(&"uneven-replicas"));
    }
}
