//! `uneven-replicas`: equal requests fall into a fast and a slow group.
//!
//! One engine makes a token for all of its streams in each step, so streams that run side by side at different paces
//! are on different engines.

use crate::analysis::findings::prelude::*;

rule!("uneven-replicas", EachLoad(judge), experiments: &[Ladder], harms: &[Waits, Pace, Gaps]);

/// Equal replicas with somewhat unequal batches stay within this.
const APART: Size = Size::factor(NOTABLE);
/// A first token also waits for the step under way, and for the network.
const LATER: Size = Size { factor: CLEAR, ms: 30.0 };
/// So many moments of a step are looked at, and so many requests make a group.
const MOMENTS: usize = 6;
const FEWEST: usize = 3;

fn judge(scope: &Scope) -> Outcome {
    let mut steps = scope.of(&[Ladder, GivenLoad]).those(|step| step.plan.workload.mix.len() < 2);
    // In large batches the work of the batch can drown the difference, so the lightest steps decide.
    steps.sort_by_key(|step| step.peak_in_flight);
    if let Some(outcome) = by_name(scope, &steps) {
        return outcome;
    }
    // Among unequal requests, the batches of equal replicas differ too.
    let moments = steps.those(has_fixed_lengths).into_iter().flat_map(side_by_side);
    let moments = moments.take(FEWEST * MOMENTS).collect_vec();
    let split = moments.each(|(step, groups)| Some((step, groups?)));
    if split.len() >= FEWEST && 2 * split.len() > moments.len() {
        let ((step, groups), steps) = (split[split.len() / 2], split.each(|(step, _)| Some(step)));
        // Others' load can be uneven too, but a replica that is twice as slow is so whatever the reason.
        scope.rule_out_if(groups.slow_ms < GROSS * groups.fast_ms, &other_traffic::RULE)?;
        let who = format!("At {}, streams that ran side by side", title(step));
        return in_groups(scope, &who, "TPOT", groups, &steps);
    }
    let lone = scope.of(&[Probes, Serial]).those(|step| is_lone(step) && has_equal_requests(step));
    // A router deals out all rounds of one work. A pair says nothing, since its first may meet the end of a load.
    for same in &by_work(&lone.those(|step| step.sample.len() >= FEWEST)) {
        if let Some((figure, groups)) = one_at_a_time(same, moments.len() >= MOMENTS && split.is_empty()) {
            scope.rule_out(&[&other_traffic::RULE])?;
            // A pause would delay some first tokens too.
            scope.rule_out_if(figure == "TTFT", &periodic_pauses::RULE)?;
            return in_groups(scope, "Equal requests, sent one at a time,", figure, groups, same);
        }
    }
    require!(!moments.is_empty(), "too few streams were seen running side by side");
    require!(split.is_empty(), "streams ran at different paces only now and then");
    pass!("streams that ran side by side kept one pace")
}

/// The step of a stream's engine when it reads no prompt.
fn quiet_step_ms(stream: &Stream, during: Interval) -> Option<f64> {
    quantile(Some(stream.gaps_ms(during)).filter(|gaps| gaps.len() > FEWEST)?, QUICK)
}

/// Where the replies name the workers, each is judged at its quickest.
fn by_name(scope: &Scope, steps: &[&Step]) -> Option<Outcome> {
    let streams = all_sent(steps).filter_map(Stream::of);
    let paces = streams.filter_map(|one| Some((one.record.served_by()?, quiet_step_ms(&one, ALWAYS)?)));
    let workers = paces.into_group_map().into_iter().filter(|(_, paces)| paces.len() >= FEWEST);
    let workers = workers.filter_map(|(name, own)| Some((quantile(&own, QUICK)?, name, own.len() as f64)));
    let workers = workers.sorted_by(|a, b| a.0.total_cmp(&b.0)).collect_vec();
    let [(fast_ms, _, fast), .., (slow_ms, name, slow)] = &workers[..] else { return None };
    let effect = Effect::contrast(&[*fast_ms; FEWEST], &[*slow_ms; FEWEST], noise(scope))?;
    let ([quickest, slowest], share) = (effect.in_words(), slow / all_sent(steps).count() as f64);
    let seen = format!("took {slowest} for a step, and the quickest worker {quickest}");
    let mut finding = finding(format!("The worker {name} {seen}"), "TPOT", effect, share, steps);
    finding.evidence["worker"] = name.as_str().into();
    // A worker that was dealt more of the requests is slower for that alone.
    let least = Size::factor(APART.factor.max(slow / fast));
    Some(effect.decide(least, &format!("the slowest worker {seen}")).map(|_| finding))
}

/// For a few moments of the step at which enough streams ran, their two groups, if they had such.
fn side_by_side(step: &Step) -> Vec<(&Step, Option<Groups>)> {
    let streams = Stream::all(step);
    let short = quantile(streams.iter().map(|one| (one.ends() - one.begins()) as f64), QUICK).unwrap_or(0.0);
    let at = |anchor: &Stream| {
        let during = [2.0 * QUICK, 1.0 / SLIGHT].map(|by| anchor.begins() + (by * short) as Micros).into();
        let running = streams.iter().filter(|one| one.spans(during));
        let gaps = running.filter_map(|one| quiet_step_ms(one, during)).collect_vec();
        // A replica that was dealt more of the streams is slower for that alone.
        let is_no_crowding = |own: &Groups| own.slow_ms / (own.slow_ms + own.fast_ms) > own.slow_share;
        let groups = Groups::of(&gaps, gaps.len() / (2 * MOMENTS), APART).filter(is_no_crowding);
        (gaps.len() > FEWEST).then_some((step, groups))
    };
    spread(&streams, MOMENTS).filter_map(at).collect()
}

/// Lone requests show a replica that is slow to begin, and one whose streams cannot be watched.
fn one_at_a_time(steps: &[&Step], ran_alike: bool) -> Option<(&'static str, Groups)> {
    let timed = all_finished(steps).filter_map(|one| first_output_ms(one).zip(pace_ms(one))).collect_vec();
    let (waits, paces): (Vec<f64>, Vec<f64>) = timed.iter().copied().unzip();
    // One late wake-up is all of a very short answer's pace.
    let has_paces = all_finished(steps).all(|one| answer_tokens(one) > FEWEST as f64);
    if let Some(groups) = dealt_out(&paces, APART).filter(|_| has_paces) {
        return (!ran_alike).then_some(("TPOT", groups));
    }
    let groups = dealt_out(&waits, LATER)?;
    let pace = |late| median(timed.each(|(wait, ms)| ((wait >= groups.boundary_ms) == late).then_some(ms)));
    // A load on the one machine would slow their tokens too.
    (pace(true)? < SLIGHT * pace(false)?).then_some(("TTFT", groups))
}

/// A load that comes and goes makes a few long runs of slow requests; a router deals them out.
fn dealt_out(times: &[f64], apart: Size) -> Option<Groups> {
    let groups = Groups::of(times, (times.len() / (2 * MOMENTS)).max(FEWEST), apart)?;
    let runs = times.iter().map(|ms| *ms >= groups.boundary_ms).dedup().count();
    (runs >= MOMENTS.max(groups.smaller)).then_some(groups)
}

fn in_groups(scope: &Scope, who: &str, figure: &str, groups: Groups, steps: &[&Step]) -> Outcome {
    let effect = Effect::contrast(&[groups.fast_ms; FEWEST], &[groups.slow_ms; FEWEST], noise(scope));
    let (effect, share) = (effect.ok_or("nothing was timed")?, groups.slow_share);
    let (name, [fast, slow], part) = (figure.replace("TPOT", "step"), effect.in_words(), 100.0 * share);
    let seen = format!("{who} fell into two groups: {part:.0}% had a {name} of {slow}, and the rest {fast}");
    effect.decide(Size::SLOWER, &seen)?;
    Ok(finding(format!("{seen}. They most likely reach different replicas"), figure, effect, share, steps))
}

fn finding(seen: String, figure: &str, effect: Effect, slow_share: f64, steps: &[&Step]) -> Finding {
    let (ratio, of) = (effect.ratio(), format!("the mean {figure}"));
    let advice = "Measure the replicas apart, with a --url for each, and compare the slow one's device, clocks and \
                  settings. Until then, route by outstanding requests and not in turn.";
    let evidence = json!({"figure": figure.to_lowercase(), "fast_ms": effect.usual_ms, "slow_ms": effect.slow_ms,
                          "slow_share": slow_share, "slowdown": ratio});
    let finding = Finding::new(format!("{seen}: {ratio:.1} times as slow."), advice, evidence, steps);
    finding.costing(1.0 - 1.0 / (1.0 + slow_share * (ratio - 1.0)), &of)
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    #[test]
    fn streams_side_by_side_differ_only_on_different_engines() {
        let paced = |gap_ms: fn(u64) -> u64| run_of([burst(12, 64, 64, |user, n| 50 + gap_ms(user) * n)]);
        assert_snapshot!(wording(&paced(|user| if user % 3 == 0 { 30 } else { 10 })));
        assert_eq!(codes(&paced(|user| if user < 9 { 14 } else { 10 })), NOTHING, "it has more to do");
    }

    fn round(tokens: u32, is_slow: fn(usize) -> bool) -> Measured {
        in_turn(18, 64, tokens, |place, n| (n + 1) * if is_slow(place) { 30 } else { 10 })
    }

    #[test]
    fn lone_requests_must_be_dealt_out_and_not_slow_in_one_run() {
        assert_eq!(codes(&run_of([round(20, |place| place % 3 == 1)])), ["uneven-replicas"]);
        assert_eq!(codes(&run_of([round(20, |place| (6..12).contains(&place))])), ["unexplained"]);
        assert!(!codes(&run_of([round(2, |n| n % 3 == 1)])).contains(&"uneven-replicas"), "one gap only");
        let once = [round(20, |n| n % 6 > 0), in_turn(3, 64, 2, |_, n| n + 1), round(20, |_| false)];
        assert!(!codes(&run_of(once)).contains(&"uneven-replicas"), "the next round had one pace");
    }
}
