//! `slot-pollution`: equal serial requests slow down as slots fill, and then level off.

use super::{drift, other_traffic, throttling, uneven_replicas};
use crate::analysis::findings::prelude::*;
use crate::analysis::findings::signals::serial::{Part, Round};
use crate::analysis::findings::{effects::Trend, remedy::settings};

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_load("slot-pollution", judge).tested_by(&[Serial]).harms(&[Waits, Pace]);

fn judge(scope: &Scope) -> Outcome {
    let (probes, mut absent) = (Round::all(scope), None);
    for (rounds, part) in probes.iter().cartesian_product(Part::BOTH) {
        let series = rounds.iter().map(|round| round.series(part)).collect_vec();
        let after_fills = after_every_fill(scope, rounds, &series, part);
        if let Ok(trend) = after_fills {
            return found(scope, rounds, part, trend, true);
        }
        if let Some(trend) = once(rounds, &series, part) {
            let rivals = [&other_traffic::RULE, &throttling::RULE, &drift::RULE, &uneven_replicas::RULE];
            scope.rule_out(&rivals[..if scope.is_diagnosis() { rivals.len() } else { 1 }])?;
            return found(scope, rounds, part, trend, false);
        }
        absent = absent.or(after_fills.err());
    }
    Err(absent.unwrap_or("too few serial probes finished".into()))
}

/// Short prompts undo the slowdown and long ones bring it back, which neither noise nor drift does.
fn after_every_fill(
    scope: &Scope,
    rounds: &[Round],
    series: &[Vec<f64>],
    part: Part,
) -> Result<Trend, Absent> {
    let shortest = least(scope.steps.iter().filter_map(|step| step.summary.mean_lengths.asked_input));
    let has_fills = shortest.is_some_and(|fill| fill <= QUICK * f64::from(rounds[0].prompt_tokens()))
        || scope.is_diagnosis();
    // On a server that was already in use the first round has nowhere to climb.
    let fits =
        [series, &series[1..]].into_iter().filter(|_| has_fills && rounds.len() > 1).filter_map(Trend::fit);
    let trend = fits.reduce(|all, later| if all.effect.exceeds(Size::SLOWER) { all } else { later });
    let trend = trend.ok_or("too few serial probes finished")?;
    let ([from, to], probes) = (trend.effect.in_words(), series.iter().map(Vec::len).sum::<usize>());
    trend.effect.decide(
        Size::SLOWER,
        &format!("{probes} serial probes took {from} at first and {to} as slots filled"),
    )?;
    let ends = series.iter().filter_map(|times| median(times.iter().rev().take(3).copied()));
    let falls = ends
        .zip(series[1..].iter().filter_map(|times| times.first()))
        .map(|(end, start)| end / start)
        .collect_vec();
    let is_undone = median(falls).is_some_and(|fall| fall * fall >= trend.effect.ratio());
    // A jump after one probe is a passing load, unless it comes in round after round.
    let has_shape = trend.levels_off_at().is_none_or(|slots| slots > 2) || rounds.len() > 2;
    let outlasts_idling =
        rounds.iter().flat_map(|round| round.after_idling(part)).any(|ms| ms > trend.midpoint_ms());
    let doubt = "serial probes slowed down, but not in the same way each round; try on a quieter machine";
    Ok((is_undone && has_shape && outlasts_idling).then_some(trend).ok_or(doubt)?)
}

/// The first round alone must be unmistakable, and whatever followed must agree with it.
fn once(rounds: &[Round], series: &[Vec<f64>], part: Part) -> Option<Trend> {
    let trend = Trend::fit(&series[..1]).filter(|trend| trend.effect.exceeds(Size::factor(NOTABLE)))?;
    let (slots, is_slow) =
        (trend.levels_off_at().filter(|slots| *slots > 2)?, |ms: f64| ms > trend.midpoint_ms());
    let stays = SLIGHT * share_of(&series[0][slots..], |ms| is_slow(*ms)) >= 1.0;
    let full = series.iter().filter_map(|times| median(times.iter().copied().skip(slots - 1)));
    (stays && full.chain(rounds.iter().flat_map(|round| round.after_idling(part))).all(is_slow))
        .then_some(trend)
}

fn found(scope: &Scope, rounds: &[Round], part: Part, trend: Trend, is_undone_by_fills: bool) -> Outcome {
    let (steps, effect) =
        (rounds.iter().flat_map(|round| round.steps.iter().copied()).collect_vec(), trend.effect);
    rule_out_lag(&steps, |step| was_late(step, effect.added_ms()))?;
    let (course, slots) = match trend.levels_off_at() {
        Some(slots) => (format!("and levelled off at request {slots}"), slots.to_string()),
        None => ("and had not levelled off when the probes ended".into(), "the server's".into()),
    };
    let undone =
        if is_undone_by_fills { " Idling did not help, and a round of short prompts did." } else { "" };
    let (rise, figure, [first, level]) =
        (rounds[0].rise(part, effect), rounds[0].figure(part), effect.in_words());
    let message = format!(
        "{rise} {course}.{undone} Most likely {slots} slots share one KV buffer, and attention also runs over what the \
         idle ones have left in it."
    );
    let apart = settings(scope, &[(LlamaCpp, "--no-kv-unified"), (Llmbench, "--kv isolated")]);
    let cleared = settings(scope, &[(LlamaCpp, "--cache-ram above 0")]);
    let advice = format!(
        "Give each slot its own cache{apart}, or have idle slots cleared{cleared}. {figure} then goes from {level} to about {first}."
    );
    let evidence = json!({"slots": trend.levels_off_at(), "slowdown": effect.ratio(), "first_ms": effect.usual_ms,
                          "level_ms": effect.slow_ms, "undone_by_short_prompts": is_undone_by_fills,
                          "part": if part == Part::Prefill { "prefill" } else { "decode" }});
    Ok(Finding::new(message, advice, evidence, &steps).costing(effect.share(), figure))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    #[test]
    fn a_climb_that_levels_off_gives_the_slot_count() {
        let run = serial([1100, 1500, 1800, 2200, 2210, 2190, 2200, 2230, 2200, 2180]);
        assert_eq!(run.findings()[0].evidence["slots"], 4);
        insta::assert_snapshot!(wording(&run));
    }

    /// A diagnosis whose time ran out after these rounds of probes, each of `(pause, times)` steps.
    fn cut_short(rounds: &[&[(u64, &[u64])]]) -> Vec<&'static str> {
        let step = |experiment, input, (pause, times): (u64, &[u64])| {
            let sent = |(place, ms): (usize, &u64)| {
                request(20_000 * place as u64, input, [20_000 * place as u64 + ms])
            };
            let plan = StepPlan { pause: Span(pause), ..closed(1, input, 1) };
            (experiment, plan, times.iter().enumerate().map(sent).collect())
        };
        let steps = rounds.iter().flat_map(|round| {
            let probes = round.iter().map(|one| step(Serial, 1100, *one));
            [step(ShortFills, 16, (0, &[50]))].into_iter().chain(probes)
        });
        let mut run = diagnosis("slot-pollution,drift", steps.collect());
        run.header.plan.out_of_time = run.header.plan.checks.clone();
        codes(&run)
    }

    #[test]
    fn the_probes_in_hand_are_judged_when_the_time_runs_out() {
        // Measured on llama.cpp with four slots.
        let climb = (0, &[3300, 5400, 7600, 9200, 10_000, 10_000, 10_100][..]);
        assert_eq!(cut_short(&[&[climb]]), ["slot-pollution"]);
        assert_eq!(cut_short(&[&[climb, (SECOND, &[9900])], &[(0, &[3400, 5500])]]), ["slot-pollution"]);
        for other in [
            &[&[climb, (SECOND, &[3300])][..]][..],
            &[&[climb], &[(0, &[3300, 3400, 3300, 3350, 3300, 3400])]],
            &[&[(0, &[3300, 4400, 5500, 6600, 7700, 8800, 9900])]],
            &[&[(0, &[3300, 3300, 3400, 10_000, 10_000, 9900, 10_100])]],
            &[&[(0, &[3500, 3300, 3900, 3600, 4400, 4500, 4400])]],
        ] {
            assert!(!cut_short(other).contains(&"slot-pollution"), "{other:?}");
        }
    }

    fn rounds<const N: usize>(times: &[[u64; N]], input_between: u32) -> Run {
        let step = |input, pause, times: &[u64]| {
            (
                StepPlan { pause: Span(pause), ..closed(1, input, 1) },
                one_after_another(times.len(), input, |place| vec![times[place]]),
            )
        };
        let round = |times: &[u64; N]| {
            [step(3000, 0, times), step(3000, SECOND, &[900]), step(input_between, 0, &[5])]
        };
        Run::of(times.iter().flat_map(round).collect())
    }

    #[test]
    fn rounds_with_short_prompts_between_outlast_the_noise_that_hides_each() {
        let noisy = [
            [535, 756, 715, 897, 1271, 1398, 901, 892, 974],
            [311, 469, 637, 741, 805, 1176, 839, 793, 1227],
            [387, 734, 702, 873, 1081, 917, 881, 1182, 903],
        ];
        assert_eq!(rounds(&noisy, 16).findings()[0].evidence["undone_by_short_prompts"], true);
        assert!(
            rounds(&noisy, 2000)
                .findings()
                .iter()
                .all(|finding| finding.evidence["undone_by_short_prompts"] != true)
        );
    }

    #[test]
    fn the_slot_count_is_within_one_on_a_machine_whose_speed_wanders() {
        // Measured with 15 slots. The least times at each place level off only at the 17th.
        #[rustfmt::skip]
        let times = [
            [210, 243, 244, 242, 266, 387, 354, 354, 384, 406, 559, 530, 703, 773, 735, 556, 612, 586, 907, 931, 966],
            [239, 260, 293, 329, 369, 463, 512, 572, 624, 604, 635, 657, 702, 758, 813, 790, 794, 800, 808, 798, 798],
            [208, 247, 258, 258, 262, 432, 470, 508, 550, 547, 416, 636, 506, 521, 549, 601, 619, 561, 655, 804, 748],
            [138, 169, 192, 228, 267, 332, 344, 368, 416, 429, 454, 482, 502, 538, 563, 627, 596, 673, 826, 570, 647],
        ];
        let slots = rounds(&times, 16).findings()[0].evidence["slots"].as_u64().unwrap();
        assert!(slots.abs_diff(15) <= 1, "{slots}");
    }

    #[test]
    fn one_slow_round_among_level_ones_is_neither_pollution_nor_drift() {
        let rise = |most: u64| std::array::from_fn::<_, 20, _>(|place| 200 + 20 * most.min(place as u64));
        for (slow, code) in [(rise(8), "slot-pollution"), (rise(20), "drift")] {
            assert_eq!(codes(&serial(slow)), [code]);
            let step = |input, times: &[u64]| {
                (closed(1, input, 1), one_after_another(times.len(), input, |place| vec![times[place]]))
            };
            let rounds = [rise(0), slow, rise(0)].map(|times| [step(3000, &times), step(16, &[5])]);
            assert_eq!(codes(&Run::of(rounds.into_iter().flatten().collect())), [""; 0]);
        }
    }

    #[test]
    fn a_warm_up_a_jump_and_a_passing_load_are_no_pollution() {
        for times in [
            [900, 300, 200, 200, 210, 200, 190, 200, 200, 205],
            [200, 200, 205, 200, 400, 410, 400, 390, 400, 400],
            [200, 260, 330, 400, 400, 400, 200, 200, 400, 400],
        ] {
            let codes = codes(&serial(times));
            assert!(
                codes.iter().all(|code| ["cold-start", "unexplained"].contains(code)),
                "{times:?}: {codes:?}"
            );
        }
    }
}
