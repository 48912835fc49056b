//! `uneven-replicas`: equal requests fall into a fast and a slow group.
//!
//! One engine makes a token for all of its streams in each step, so streams that run side by side at different paces
//! are on different engines.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{
    Scope, finished, first_output_ms, has_equal_requests, numbers, title,
};
use crate::analysis::findings::signals::groups::Groups;
use crate::analysis::findings::signals::stream::{Stream, pace_ms, spread};
use crate::analysis::stats::{Step, median, quantile};
use crate::data::experiment::Experiment;
use crate::data::record::Record;
use crate::data::text::milliseconds;
use crate::data::units::Micros;

/// Equal replicas with somewhat unequal batches stay within this factor.
const LEAST_PACE_RATIO: f64 = 1.25;
/// A first token also waits for the step under way, and for the network.
const LEAST_TTFT_RATIO: f64 = 1.5;
const LEAST_TTFT_DIFFERENCE_MS: f64 = 30.0;
const FEWEST_SIDE_BY_SIDE: usize = 4;
const MOMENTS: usize = 6;
const FEWEST_IN_A_SERIES: usize = 9;
/// A load that comes and goes makes a few long runs of slow requests; a router deals them out.
const FEWEST_SWITCHES: usize = 5;

pub fn judge(scope: &Scope) -> Outcome {
    let steps = scope.of_any(&[Experiment::Ladder, Experiment::GivenLoad]);
    let compared: Vec<(&Step, Option<Groups>)> = steps
        .iter()
        .filter(|step| step.plan.workload.mix.len() < 2 && step.summary.by_class.len() < 2)
        .flat_map(|step| side_by_side(step).into_iter().map(move |groups| (*step, groups)))
        .collect();
    // In large batches the work of the batch can drown the difference, so the lightest steps decide.
    let mut light = compared.clone();
    light.sort_by_key(|(step, _)| step.summary.peak_in_flight);
    light.truncate(3 * MOMENTS);
    let split: Vec<(&Step, Groups)> =
        light.iter().filter_map(|(step, groups)| Some((*step, (*groups)?))).collect();
    if let Some(&(step, groups)) =
        split.get(split.len() / 2).filter(|_| split.len() >= 3 && 5 * split.len() >= 3 * light.len())
    {
        let seen = format!("At {}, streams that ran side by side", title(step));
        // Others' load can be uneven too, but a replica that is twice as slow is so whatever the reason.
        return Outcome::Found(finding(&seen, "TPOT", groups, numbers(split.iter().map(|(step, _)| step))))
            .only_likely_if(groups.ratio() < 2.0);
    }
    let ran_alike = light.len() >= MOMENTS && split.is_empty();
    if let Some(finding) = one_at_a_time(scope, ran_alike) {
        return Outcome::Likely(finding);
    }
    match compared.last() {
        Some(_) if split.is_empty() => Outcome::Passed("streams that ran side by side kept one pace".into()),
        Some(_) => Outcome::unknown("streams ran at different paces only now and then"),
        None => Outcome::unknown("too few streams were seen running side by side"),
    }
}

/// For a few moments of the step at which enough streams ran, their two groups, if they had such.
fn side_by_side(step: &Step) -> Vec<Option<Groups>> {
    let streams = Stream::all(step);
    let Some(short) = quantile(streams.iter().map(|stream| (stream.ends() - stream.begins()) as f64), 0.1)
    else {
        return Vec::new();
    };
    let at = |anchor: &Stream| {
        let [from, to] = [0.35, 0.9].map(|share| anchor.begins() + (share * short) as Micros);
        let running = streams.iter().filter(|stream| stream.spans((from, to)));
        let gaps: Vec<f64> = running.filter_map(|stream| stream.gap_ms((from, to))).collect();
        // A replica that was dealt more of the streams is slower for that alone.
        let is_no_crowding = |groups: &Groups| groups.ratio() > groups.slow as f64 / groups.fast as f64;
        (gaps.len() >= FEWEST_SIDE_BY_SIDE)
            .then(|| Groups::of(&gaps, gaps.len() / 12, LEAST_PACE_RATIO).filter(is_no_crowding))
    };
    spread(&streams, MOMENTS).filter_map(at).collect()
}

/// Lone requests show a replica that is slow to begin, and one whose streams cannot be watched.
fn one_at_a_time(scope: &Scope, ran_alike: bool) -> Option<Details> {
    let mut steps = scope.of_any(&[Experiment::Probes, Experiment::Serial]);
    steps.retain(|step| step.summary.peak_in_flight == 1 && has_equal_requests(step));
    steps.chunk_by(|a, b| (&a.plan.workload, a.plan.mode) == (&b.plan.workload, b.plan.mode)).find_map(
        |same| {
            let records: Vec<&Record> = same.iter().flat_map(|step| finished(step)).collect();
            let times: Vec<(f64, f64)> =
                records.iter().filter_map(|one| first_output_ms(one).zip(pace_ms(one))).collect();
            let (waits, paces): (Vec<f64>, Vec<f64>) = times.iter().copied().unzip();
            let seen = "Equal requests, sent one at a time,";
            if let Some(groups) = dealt_out(&paces, LEAST_PACE_RATIO) {
                return (!ran_alike).then(|| finding(seen, "TPOT", groups, numbers(same)));
            }
            let groups = dealt_out(&waits, LEAST_TTFT_RATIO)?;
            // A load on the one machine would slow their tokens too.
            let pace = |is_slow| {
                median(
                    times
                        .iter()
                        .filter(|(wait, _)| (*wait >= groups.boundary_ms) == is_slow)
                        .map(|(_, pace)| *pace),
                )
            };
            (groups.slow_ms - groups.fast_ms >= LEAST_TTFT_DIFFERENCE_MS && pace(true)? < 1.1 * pace(false)?)
                .then(|| finding(seen, "TTFT", groups, numbers(same)))
        },
    )
}

fn dealt_out(times: &[f64], least_ratio: f64) -> Option<Groups> {
    let groups = Groups::of(times, (times.len() / 10).max(3), least_ratio)
        .filter(|_| times.len() >= FEWEST_IN_A_SERIES)?;
    let switches =
        times.windows(2).filter(|pair| (pair[0] >= groups.boundary_ms) != (pair[1] >= groups.boundary_ms));
    (switches.count() >= FEWEST_SWITCHES.max(4 * groups.fast.min(groups.slow) / 5)).then_some(groups)
}

fn finding(seen: &str, figure: &str, groups: Groups, steps: Vec<usize>) -> Details {
    let name = if figure == "TPOT" { "a step of" } else { "a TTFT of" };
    let mean_ratio = 1.0 + groups.slow_share() * (groups.ratio() - 1.0);
    Details {
        severity: Severity::Warning,
        message: format!(
            "{seen} fell into two groups: {:.0}% had {name} {}, and the rest {}. They most likely reach different \
             replicas, of which some are {:.1} times as slow.",
            100.0 * groups.slow_share(),
            milliseconds(groups.slow_ms),
            milliseconds(groups.fast_ms),
            groups.ratio()
        ),
        evidence: json!({"figure": figure.to_lowercase(), "fast_ms": groups.fast_ms, "slow_ms": groups.slow_ms,
                         "slow_share": groups.slow_share(), "slowdown": groups.ratio()}),
        advice: "Measure the replicas apart, with a --url for each, and compare the slow one's device, clocks and \
                 settings. Until then, route by outstanding requests and not in turn."
            .into(),
        steps,
    }
    .costing(1.0 - 1.0 / mean_ratio, &format!("the mean {figure}"))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, one_after_another, request, wording};
    use crate::analysis::run::Run;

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
}
