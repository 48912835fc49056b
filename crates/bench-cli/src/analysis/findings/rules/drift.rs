//! `drift`: the same probe keeps getting slower.

use crate::analysis::findings::prelude::*;

rule!("drift", EachLoad(judge), experiments: &[Serial, Rest], harms: &[Waits, Pace]);

const ADVICE: &str = "Restart the server and see whether the speed returns; watch its memory meanwhile.";
/// A first token is a single step, whose noise nothing averages out.
const LATER: Size = Size { factor: NOTABLE, ms: 6.0 };

fn judge(scope: &Scope) -> Outcome {
    let finding = if scope.is_diagnosis() {
        let by_tpot = in_stages(scope, "TPOT", |one| one.pace_ms, Size::SLOWER);
        by_tpot.or_else(|absent| in_stages(scope, "TTFT", |one| one.ttft_ms, LATER).or(Err(absent)))?
    } else {
        Rounds::all(scope).iter().find_map(in_a_series).ok_or("no long series slowed down")??
    };
    scope.rule_out(&[&other_traffic::RULE, &throttling::RULE]).map(|()| finding)
}

/// The loss must grow in stages between the experiments, and outlast the rest.
fn in_stages(scope: &Scope, name: &str, of: fn(&Checkpoint) -> f64, size: Size) -> Outcome {
    let all = Checkpoint::all(scope);
    // Noise only adds time, so a probe stands for the quickest from there on. An idle spell may delay a first token.
    let judged = 0..all.len().saturating_sub(usize::from(name == "TTFT"));
    let times = judged.filter_map(|place| least(all[place..].iter().map(of))).collect_vec();
    let [first, _, .., last] = times[..] else { unknown!("too few probes finished") };
    let effect = Effect::contrast(&[first], &[last], noise(scope)).ok_or("no probe was timed")?;
    let ([from, to], ratio) = (effect.in_words(), effect.ratio());
    let seen = format!("{name} was {from} at the start and {to} at the end");
    effect.decide(size, &seen)?;
    // One jump, with a little noise around it, is a neighbour that has set in.
    let is_gradual = times.array_windows().all(|[earlier, later]| CLEAR * (later - earlier) <= last - first);
    require!(is_gradual && all[all.len() - 1].is_rested, "{seen}, but the loss was not steady");
    let message = format!(
        "For one small request, repeated between the experiments, {name} rose in stages from {from} to {to} \
         ({ratio:.1}x). A rest did not undo it, so something in the server grows with use."
    );
    let (steps, evidence) = (all.each(|one| Some(one.step)), json!({"slowdown": ratio, "times_ms": times}));
    Ok(Finding::new(message, ADVICE, evidence, &steps).costing(effect.share(), name))
}

fn in_a_series(probe: &Rounds) -> Option<Outcome> {
    /// A long series is thinned to between so many medians and twice as many, and a shorter one is not judged.
    const POINTS: usize = 15;
    let series = probe.series().concat();
    let thinned = series.chunks(Some(series.len() / POINTS).filter(|size| *size > 0)?).filter_map(median);
    let effect = Trend::fit(&[thinned.collect()]).filter(|trend| trend.levels_off_at().is_none())?.effect;
    let cause = "and did not level off. Something in the server grows with use, it is heating up, or it has more \
                 slots than these requests filled.";
    let advice = format!("{ADVICE} `llmbench diagnose` tells drift, throttling and slot-pollution apart.");
    let evidence = json!({"slowdown": effect.ratio(), "times_ms": [effect.usual_ms, effect.slow_ms]});
    effect.exceeds(Size::factor(NOTABLE)).then(|| probe.finding(effect, cause, advice, evidence))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    #[test]
    fn a_steady_loss_is_drift_and_a_jump_is_not() {
        assert_snapshot!(wording(&serial((0..20).map(|place| 100 + 5 * place))));
        assert_eq!(codes(&serial((0..20).map(|n| if n < 17 { 100 + n / 4 } else { 200 }))), NOTHING);
    }
}
