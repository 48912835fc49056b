//! `throttling`: the server slows down under sustained load, and is fast again after a rest.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, finished, is_swamped, numbers};
use crate::analysis::findings::signals::probes::Checkpoint;
use crate::analysis::findings::signals::stream::{length_ms, pace_ms};
use crate::analysis::stats::{Step, median, quantile};
use crate::data::experiment::Experiment;
use crate::data::text::milliseconds;
use crate::data::units::{Micros, SECOND};

/// The same load varies by less than this from one minute to the next.
pub const LEAST_SLOWDOWN: f64 = 1.15;
/// The paces of a throttled device lie within this factor.
const STEADY: f64 = 1.05;
/// The slow state must have lasted this long, which a neighbour's passing load seldom does.
pub const HOT_SPELL: Micros = 14 * SECOND;

/// The paces of the requests that began in the last `spell` of the steps.
pub fn latest_paces(steps: &[&Step], spell: Micros) -> Vec<f64> {
    let records = || steps.iter().flat_map(|step| finished(step));
    let from = records().map(|record| record.end_us).max().unwrap_or(0).saturating_sub(spell);
    records().filter(|record| record.start_us >= from).filter_map(pace_ms).collect()
}

pub fn judge(scope: &Scope) -> Outcome {
    let checkpoints = Checkpoint::all(scope);
    let Some(rested) = checkpoints.iter().find(|one| one.is_rested()) else {
        return Outcome::unknown("no rest followed a sustained load");
    };
    let (before, after): (Vec<&Step>, Vec<&Step>) =
        scope.of(Experiment::Sustained).iter().partition(|step| step.summary.step < rested.step.summary.step);
    let hot = latest_paces(&before, HOT_SPELL);
    let cool = median(after.iter().flat_map(|step| finished(step)).filter_map(pace_ms));
    let (Some(hot_ms), Some(cool_ms)) = (median(hot.iter().copied()), cool) else {
        return Outcome::unknown("too little of the sustained load finished");
    };
    let records = || before.iter().flat_map(|step| &step.sample);
    let began = records().map(|record| record.start_us).min().unwrap_or(0);
    let loaded = milliseconds(length_ms((began, records().map(|record| record.end_us).max().unwrap_or(0))));
    let (hot_text, cool_text) = (milliseconds(hot_ms), milliseconds(cool_ms));
    if hot_ms < LEAST_SLOWDOWN * cool_ms {
        return Outcome::Passed(format!(
            "a step took {hot_text} after {loaded} of load, and {cool_text} after a rest"
        ));
    }
    // Short requests also clear out what long ones have left in the slots, which a rest does not.
    let hot_probes = checkpoints.iter().rfind(|one| one.step.summary.step < rested.step.summary.step);
    let has_recovered = rested.pace_ms < LEAST_SLOWDOWN * checkpoints[0].pace_ms
        || hot_probes.is_some_and(|hot| hot.pace_ms >= LEAST_SLOWDOWN * rested.pace_ms);
    if !has_recovered {
        return Outcome::unknown("the load ran faster after the rest, but the probes were still slow");
    }
    // A frontend that is short of processor time slows only a large batch, and unsteadily.
    let slows_probes = hot_probes.is_some_and(|hot| hot.pace_ms >= LEAST_SLOWDOWN.sqrt() * rested.pace_ms);
    let [low, high] = [0.15, 0.85].map(|share| quantile(hot.iter().copied(), share).unwrap_or(hot_ms));
    if !slows_probes && high > STEADY * low {
        return Outcome::unknown(
            "the load ran faster after the rest, but its pace was unsteady and lone requests were never slow",
        );
    }
    // Behind a router the requests differ by replica, so like is compared with like.
    let quick = |paces: Vec<f64>| quantile(paces, 0.15).unwrap_or(0.0);
    let cool_floor = quick(after.iter().flat_map(|step| finished(step)).filter_map(pace_ms).collect());
    if quick(hot) < LEAST_SLOWDOWN.sqrt() * cool_floor {
        return Outcome::unknown("the server was slower under sustained load, but not throughout");
    }
    let details = Details {
        severity: Severity::Warning,
        message: format!(
            "After {loaded} of sustained load a step took {hot_text}, and after {} of rest the same load had \
             {cool_text}. Something holds the server back as it works: heat, a power cap, or a quota that allows bursts.",
            milliseconds(length_ms((0, rested.step.plan.pause.0)))
        ),
        evidence: json!({"loaded_ms": hot_ms, "rested_ms": cool_ms, "slowdown": hot_ms / cool_ms}),
        advice: "Watch the device's clocks and throttle reasons under load (`nvidia-smi -q -d PERFORMANCE`), and the \
                 machine's CPU credits. Plan capacity from a long run: a short one flatters this server."
            .into(),
        steps: numbers(before.iter().chain(&after)),
    };
    let is_lagged = before.iter().all(|step| is_swamped(step));
    Outcome::found_unless(is_lagged, details.costing(1.0 - cool_ms / hot_ms, "TPOT under sustained load"))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, diagnosis, request, wording};
    use crate::analysis::run::Run;
    use crate::data::experiment::Experiment::{Rest, Sustained};
    use crate::data::units::{SECOND, Span};

    fn load_and_rest(gap_ms: fn(u64) -> u64, rested_ms: u64) -> Run {
        let answer = |second: u64, gap_ms: u64| {
            request(1000 * second, 32, (1..=20).map(|token| 1000 * second + gap_ms * token))
        };
        let (plan, mut rest) = (closed(1, 32, 20), closed(1, 32, 20));
        rest.pause = Span(30 * SECOND);
        diagnosis(
            "throttling",
            vec![
                (Sustained, plan.clone(), (0..24).map(|second| answer(second, gap_ms(second))).collect()),
                (Rest, rest, vec![answer(54, rested_ms)]),
                (Sustained, plan, vec![answer(55, rested_ms)]),
            ],
        )
    }

    #[test]
    fn the_slowdown_must_last_and_a_rest_must_undo_it() {
        insta::assert_snapshot!(wording(&load_and_rest(|second| if second < 8 { 10 } else { 16 }, 10)));
        assert_eq!(codes(&load_and_rest(|second| if second < 15 { 10 } else { 16 }, 10)), [""; 0]);
        assert_eq!(codes(&load_and_rest(|second| if second < 8 { 10 } else { 16 }, 16)), [""; 0]);
        assert_eq!(codes(&load_and_rest(|second| 13 + second % 5, 10)), [""; 0]);
    }
}
