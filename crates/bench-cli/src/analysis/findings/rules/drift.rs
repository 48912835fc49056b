//! `drift`: the same probe keeps getting slower.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, lateness_explains, least, numbers};
use crate::analysis::findings::signals::climb::Climb;
use crate::analysis::findings::signals::probes::Checkpoint;
use crate::analysis::findings::signals::serial::{Part, Round};
use crate::analysis::stats::{Step, quantile};
use crate::data::text::milliseconds;

/// A smaller gain from one round to the next is within what a steady server shows.
pub const LEAST_GAIN: f64 = 1.03;

/// A probe within this factor of an earlier one is as fast as that was.
const BACK_TO_SPEED: f64 = 1.08;
const ADVICE: &str = "Restart the server and see whether the speed returns; watch its memory meanwhile.";

pub fn judge(scope: &Scope) -> Outcome {
    let rounds = Round::all(scope);
    if scope.is_diagnosis() {
        return in_a_diagnosis(scope, &rounds);
    }
    for (round, part) in rounds.iter().flat_map(|round| Part::BOTH.map(|part| (round, part))) {
        if let Some(floors) = within(&round.whole_series(part))
            && is_borne_out(&round.series_of_same_probe(&rounds, part))
        {
            return outcome(&[round], part, &floors, false);
        }
    }
    Outcome::unknown("no long series of equal serial requests slowed down")
}

fn in_a_diagnosis(scope: &Scope, rounds: &[Round]) -> Outcome {
    let checkpoints = Checkpoint::all(scope);
    if let [first, .., last] = &checkpoints[..]
        && last.is_rested()
        && last.pace_ms < BACK_TO_SPEED * first.pace_ms
        && last.ttft_ms < BACK_TO_SPEED * first.ttft_ms + 2.0
    {
        let [first, last] = [first, last].map(|probe| milliseconds(probe.pace_ms));
        return Outcome::Passed(format!("a step took {first} at the start, and {last} at the end"));
    }
    match (across_rounds(scope), over_the_diagnosis(&checkpoints)) {
        (Some((part, floors)), _) => outcome(&rounds.iter().collect::<Vec<_>>(), part, &floors, true),
        (None, Some(finding)) => Outcome::Found(finding),
        _ if checkpoints.last().is_some_and(Checkpoint::is_rested) => {
            Outcome::unknown("the last probe was slower than the first, but the loss was not steady")
        }
        _ if rounds.len() < 2 => Outcome::unknown("too few serial probes finished"),
        _ if keeps_rising(&floors(rounds, Part::Prefill)) => Outcome::unknown(
            "each round of probes was slower than the last, but there were too few to be sure",
        ),
        _ => Outcome::Passed(format!("no steady loss over {} rounds of probes", rounds.len())),
    }
}

/// A loss that comes with load shows only between the experiments. It must grow in stages, and outlast the rest.
fn over_the_diagnosis(checkpoints: &[Checkpoint]) -> Option<Details> {
    const LEAST_SLOWDOWN: f64 = 1.2;
    const FEWEST_STAGES: usize = 3;
    checkpoints.last().filter(|last| last.is_rested())?;
    type Figure = fn(&Checkpoint) -> f64;
    // A first token is a single step, whose noise nothing averages out, so it must rise by more milliseconds.
    let figures: [(&str, Figure, f64); 2] =
        [("TPOT", |one| one.pace_ms, 1.0), ("TTFT", |one| one.ttft_ms, 6.0)];
    figures.into_iter().find_map(|(name, figure, least_ms)| {
        let times: Vec<f64> = checkpoints.iter().map(figure).collect();
        let (first, last) = (*times.first()?, *times.last()?);
        let stages = times.windows(2).filter(|pair| pair[1] >= LEAST_GAIN * pair[0]).count();
        // One jump, with a little noise around it, is a neighbour that has set in.
        let largest = times.windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max);
        let is_gradual = largest <= 0.7 * (last - first);
        let never_recovers = times.windows(2).all(|pair| BACK_TO_SPEED * pair[1] >= pair[0]);
        (last >= LEAST_SLOWDOWN * first + least_ms && stages >= FEWEST_STAGES && is_gradual && never_recovers).then(|| {
            Details {
                severity: Severity::Warning,
                message: format!(
                    "For one small request, repeated between the experiments, {name} rose in stages from {} to {} \
                     ({:.1}x). A rest did not undo it, so something in the server grows with use.",
                    milliseconds(first),
                    milliseconds(last),
                    last / first
                ),
                evidence: json!({"slowdown": last / first, "times_ms": times}),
                advice: ADVICE.into(),
                steps: numbers(checkpoints.iter().map(|one| &one.step)),
            }
            .costing(1.0 - first / last, name)
        })
    })
}

/// One rising round among several met a neighbour's load, unless most rise, or they do as a whole.
fn is_borne_out(rounds: &[Vec<f64>]) -> bool {
    2 * rounds.iter().filter_map(|series| within(series)).count() > rounds.len()
        || within(&rounds.concat()).is_some()
}

/// The least time of each round: short fills came before it, so full slots play no part.
pub fn floors(rounds: &[Round], part: Part) -> Vec<f64> {
    rounds.iter().filter_map(|round| least(round.series(part))).collect()
}

fn across_rounds(scope: &Scope) -> Option<(Part, Vec<f64>)> {
    let rounds = Round::all(scope);
    Part::BOTH.into_iter().find_map(|part| {
        let floors = floors(&rounds, part);
        // A round that a later one undercuts met a passing load.
        let is_never_undercut =
            |place: &usize| floors[place + 1..].iter().all(|later| *later >= LEAST_GAIN * floors[*place]);
        let kept: Vec<f64> = (0..floors.len()).filter(is_never_undercut).map(|place| floors[place]).collect();
        // A neighbour's load can make a few rounds look like steps, but not many and not steep ones.
        let chance = 2.0 * Round::scatter(&rounds, part);
        let factor = match kept.len() {
            0..3 => return None,
            3 => 3.0,
            4 => 2.2,
            _ => 1.15,
        } + chance;
        // The first round goes on while it rises, so it may hold most of the loss.
        let is_enough = kept[kept.len() - 1] >= factor * kept[0]
            && (is_steady_rise(&kept, 1.0) || (kept.len() > 3 && is_steady_rise(&kept[1..], 1.1 + chance)));
        is_enough.then_some((part, kept))
    })
}

fn keeps_rising(floors: &[f64]) -> bool {
    floors.windows(2).all(|pair| pair[1] >= 1.1 * pair[0])
}

fn within(series: &[f64]) -> Option<Vec<f64>> {
    const PARTS: usize = 5;
    let size = Some(series.len() / PARTS).filter(|size| *size >= 3)?;
    let parts = series.rchunks_exact(size).take(PARTS).rev();
    let floors: Vec<f64> = parts.filter_map(|part| quantile(part.iter().copied(), 0.3)).collect();
    let levels_off =
        Climb::fit(series).is_some_and(|climb| climb.rises(1.25, 8.0) && climb.levels_off_at().is_some());
    (is_steady_rise(&floors, 1.3) && !levels_off).then_some(floors)
}

/// Every stretch has its part in the rise, so that it is no single jump.
fn is_steady_rise(times: &[f64], factor: f64) -> bool {
    const LEAST_RISE_MS: f64 = 2.0;
    let [first, .., last] = *times else { return false };
    let share = (last - first) / (times.len() - 1) as f64;
    last >= factor * first
        && last - first >= LEAST_RISE_MS
        && times.windows(2).all(|pair| pair[1] - pair[0] >= 0.3 * share)
}

fn outcome(rounds: &[&Round], part: Part, floors: &[f64], slots_are_ruled_out: bool) -> Outcome {
    let steps: Vec<&Step> = rounds.iter().flat_map(|round| round.steps.iter().copied()).collect();
    let (first, last) = (floors[0], floors[floors.len() - 1]);
    let (cause, next) = if slots_are_ruled_out {
        ("Neither idling nor short prompts undid it, so something in the server grows with use", "")
    } else {
        (
            "Something in the server grows with use, it is heating up, or it has more slots than these requests filled",
            " `llmbench diagnose` tells drift, throttling and slot-pollution apart.",
        )
    };
    let finding = Details {
        severity: Severity::Warning,
        message: format!(
            "For equal requests of {} tokens, sent one at a time, {} ({:.1}x) and did not level off. {cause}.",
            rounds[0].prompt_tokens(),
            rounds[0].rise(part, first, last),
            last / first
        ),
        evidence: json!({"slowdown": last / first, "times_ms": floors}),
        advice: format!("{ADVICE}{next}"),
        steps: numbers(&steps),
    }
    .costing(1.0 - first / last, part.figure());
    Outcome::found_unless(lateness_explains(&steps, last - first), finding)
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{codes, serial, wording};

    #[test]
    fn a_steady_loss_is_drift_and_a_jump_is_not() {
        insta::assert_snapshot!(wording(&serial((0..20).map(|place| 100 + 5 * place))));
        assert_eq!(
            codes(&serial((0..20).map(|place| if place < 17 { 100 + place / 4 } else { 200 }))),
            [""; 0]
        );
    }
}
