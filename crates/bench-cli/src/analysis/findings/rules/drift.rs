//! `drift`: the same probe keeps getting slower.

use super::{other_traffic, throttling};
use crate::analysis::findings::effects::Trend;
use crate::analysis::findings::prelude::*;
use crate::analysis::findings::signals::{noise::noise, probes::Checkpoint, serial::Part, serial::Round};

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_load("drift", judge).tested_by(&[Serial, Rest]).harms(&[Waits, Pace]);

const ADVICE: &str = "Restart the server and see whether the speed returns; watch its memory meanwhile.";

fn judge(scope: &Scope) -> Outcome {
    let finding = if scope.is_diagnosis() { over_the_diagnosis(scope)? } else { in_a_series(scope)? };
    scope.rule_out(&[&other_traffic::RULE, &throttling::RULE]).map(|()| finding)
}

/// The loss must grow in stages between the experiments, and outlast the rest.
fn over_the_diagnosis(scope: &Scope) -> Outcome {
    let checkpoints = Checkpoint::all(scope);
    let judged = |name: &str, figure: fn(&Checkpoint) -> f64, least: Size, count: usize| {
        // Noise only adds time, so a probe stands for the quickest from there on.
        let floor = |place| least_of(&checkpoints[place..], figure);
        let times = (0..count).map(floor).collect_vec();
        let [first, _, .., last] = times[..] else { return Err("too few probes finished".into()) };
        let effect = Effect::contrast(&[first], &[last], noise(scope)).ok_or("no probe was timed")?;
        let [from, to] = effect.in_words();
        let seen = format!("{name} was {from} at the start and {to} at the end");
        effect.decide(least, &seen)?;
        // One jump, with a little noise around it, is a neighbour that has set in.
        let is_gradual =
            times.array_windows().all(|[earlier, later]| CLEAR * (later - earlier) <= last - first);
        require(
            is_gradual && checkpoints.last().is_some_and(Checkpoint::is_rested),
            format!("{seen}, but the loss was not steady"),
        )?;
        let message = format!(
            "For one small request, repeated between the experiments, {name} rose in stages from {from} to {to} \
             ({:.1}x). A rest did not undo it, so something in the server grows with use.",
            effect.ratio()
        );
        let steps = checkpoints.iter().map(|one| one.step).collect_vec();
        let evidence = json!({"slowdown": effect.ratio(), "times_ms": times});
        Ok(Finding::new(message, ADVICE, evidence, &steps).costing(effect.share(), name))
    };
    // A first token is a single step, whose noise nothing averages out, and which an idle spell itself may delay.
    let all = checkpoints.len();
    let by_ttft =
        || judged("TTFT", |one| one.ttft_ms, Size { factor: NOTABLE, ms: 6.0 }, all.saturating_sub(1));
    judged("TPOT", |one| one.pace_ms, Size::SLOWER, all).or_else(|absent| by_ttft().or(Err(absent)))
}

fn least_of(checkpoints: &[Checkpoint], figure: fn(&Checkpoint) -> f64) -> f64 {
    checkpoints.iter().map(figure).fold(f64::INFINITY, f64::min)
}

fn in_a_series(scope: &Scope) -> Outcome {
    /// A long series is thinned to between so many medians and twice as many, and a shorter one is not judged.
    const POINTS: usize = 15;
    let rises = |(rounds, part): (Vec<Round>, Part)| {
        let series = rounds.iter().flat_map(|round| round.series(part)).collect_vec();
        let thinned = series.chunks(Some(series.len() / POINTS).filter(|size| *size > 0)?);
        let trend = Trend::fit(&[thinned.filter_map(|times| median(times.iter().copied())).collect()])?;
        let effect = Some(trend.effect)
            .filter(|own| own.exceeds(Size::factor(NOTABLE)) && trend.levels_off_at().is_none())?;
        let cause = "and did not level off. Something in the server grows with use, it is heating up, or it has more \
                     slots than these requests filled.";
        let steps = rounds.iter().flat_map(|round| round.steps.iter().copied()).collect_vec();
        let advice =
            format!("{ADVICE} `llmbench diagnose` tells drift, throttling and slot-pollution apart.");
        let evidence = json!({"slowdown": effect.ratio(), "times_ms": [effect.usual_ms, effect.slow_ms]});
        let finding =
            Finding::new(format!("{} {cause}", rounds[0].rise(part, effect)), advice, evidence, &steps);
        let is_on_time = rule_out_lag(&steps, |step| was_late(step, effect.added_ms()));
        Some(is_on_time.map(|()| finding.costing(effect.share(), rounds[0].figure(part))))
    };
    Round::all(scope)
        .into_iter()
        .cartesian_product(Part::BOTH)
        .find_map(rises)
        .ok_or("no long series slowed down")?
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    #[test]
    fn a_steady_loss_is_drift_and_a_jump_is_not() {
        insta::assert_snapshot!(wording(&serial((0..20).map(|place| 100 + 5 * place))));
        assert_eq!(
            codes(&serial((0..20).map(|place| if place < 17 { 100 + place / 4 } else { 200 }))),
            [""; 0]
        );
    }
}
