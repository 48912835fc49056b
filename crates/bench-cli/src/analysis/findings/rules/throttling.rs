//! `throttling`: the server slows down under sustained load, and is fast again after a rest.

use crate::analysis::findings::prelude::*;

rule!("throttling", EachLoad(judge), experiments: &[Sustained, Ladder, Rest], harms: &[Pace]);

/// The slow state must have lasted this long, which a neighbour's passing load seldom does.
pub const HOT_SPELL: Micros = 12 * SECOND;
/// A device warms up under so much load.
pub const WARMING: Micros = 22 * SECOND;

/// Behind a router the requests differ by replica, so the quick ones stand for the step.
pub fn step_pace_ms(step: &Step) -> Option<f64> {
    quantile(finished(step).filter_map(pace_ms), QUICK)
}

/// From the first request of the steps to the end of the last.
fn span(steps: &[&Step]) -> Micros {
    let moments = all_sent(steps).flat_map(|record| [record.start_us, record.end_us]);
    moments.minmax().into_option().map_or(0, |(first, last)| last - first)
}

fn judge(scope: &Scope) -> Outcome {
    let checkpoints = Checkpoint::all(scope);
    let rested = checkpoints.iter().find(|one| one.is_rested).ok_or("no rest followed a sustained load")?;
    let is_before = |step: &Step| step.number() < rested.step.number();
    let loads = scope.only(&[Sustained]);
    let (before, after) = loads.split_at(loads.those(is_before).len());
    let hot = &before[(0..before.len()).rfind(|from| span(&before[*from..]) >= HOT_SPELL).unwrap_or(0)..];
    let (cool_ms, hot_ms) = (after.each(step_pace_ms), hot.each(step_pace_ms));
    let last_probes = checkpoints.iter().rfind(|one| is_before(one.step));
    let hot_probes = last_probes.filter(|one| one.pace_ms >= SLIGHT * rested.pace_ms).map(|one| one.step);
    // A device can heat up again within a burst, so the quicker one counts where the probes bear it out.
    let cool_ms = if hot_probes.is_some() { least(cool_ms) } else { most(cool_ms) };
    // Bursts that follow each other meet the same machine, so the spell counts as two moments and the rest as one.
    let halves = hot_ms.chunks(hot_ms.len().div_ceil(2).max(1)).filter_map(|half| quantile(half, QUICK));
    let effect = Effect::contrast(cool_ms.as_slice(), &halves.collect_vec(), noise(scope));
    let effect = effect.ok_or("too little of the sustained load finished")?;
    let load = scope.only(&[Ladder, LongAnswers, Sustained]).those(is_before).chunks(1).map(span).sum();
    let [loaded, rest] = [load, rested.step.plan.pause.0].map(to_ms).map(milliseconds);
    let ([cool, slow], Effect { usual_ms, slow_ms, .. }) = (effect.in_words(), effect);
    require!(load >= WARMING || effect.exceeds(Size::SLOWER), "there was time for only {loaded} of load");
    let seen = format!("a step took {slow} after {loaded} of load, and {cool} after a rest");
    effect.decide(Size::SLOWER, &seen)?;
    let spell = span(&[hot, hot_probes.as_slice()].concat());
    let has_lasted = spell >= HOT_SPELL && quantile(hot_ms, QUICK) >= Some(SLIGHT * usual_ms);
    require!(has_lasted, "the server was slower under sustained load, but not for long");
    // Short requests also clear out what long ones have left in the slots, which a rest does not.
    let has_recovered = rested.pace_ms < SLIGHT * checkpoints[0].pace_ms || hot_probes.is_some();
    require!(has_recovered, "the load ran faster after the rest, but the probes were still slow");
    scope.rule_out(&[&other_traffic::RULE])?;
    rule_out_lag(hot, is_swamped)?;
    let message = format!(
        "After {loaded} of load a step took {slow}, and after {rest} of rest the same load had {cool}. Something holds \
         the server back as it works: heat, a power cap, or a quota that allows bursts."
    );
    let advice = "Watch the device's clocks and throttle reasons under load (`nvidia-smi -q -d PERFORMANCE`), and the \
                  machine's CPU credits. Plan capacity from a long run: a short one flatters this server.";
    let evidence = json!({"loaded_ms": slow_ms, "rested_ms": usual_ms, "slowdown": effect.ratio()});
    let finding = Finding::new(message, advice, evidence, &[hot, after].concat());
    Ok(finding.costing(effect.share(), "TPOT under sustained load"))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    /// Steps of a second each, a rest, and one more.
    fn load_and_rest(gap_ms: fn(u64) -> u64, rested_ms: u64) -> Run {
        let answer = |from, gap_ms: u64| request(from, 32, (1..=1000 / gap_ms).map(|n| from + gap_ms * n));
        let step = |second: u64, gap_ms| (closed(1, 32, 20), vec![answer(1000 * second, gap_ms)]);
        let rested = [(Rest, after_idling(30, step(54, rested_ms))), (Sustained, step(55, rested_ms))];
        diagnosis("throttling", (0..24).map(|second| (Sustained, step(second, gap_ms(second)))).chain(rested))
    }

    #[test]
    fn the_slowdown_must_last_and_a_rest_must_undo_it() {
        assert_snapshot!(wording(&load_and_rest(|second| if second < 8 { 10 } else { 16 }, 10)));
        assert_eq!(codes(&load_and_rest(|second| if second < 15 { 10 } else { 16 }, 10)), NOTHING);
        assert_eq!(codes(&load_and_rest(|second| if second < 8 { 10 } else { 16 }, 16)), NOTHING);
        assert_eq!(codes(&load_and_rest(|second| 10 + second % 5 * 2, 10)), NOTHING);
    }
}
