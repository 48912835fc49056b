//! `slot-pollution`: equal serial requests slow down as slots fill, and then level off.

use crate::analysis::findings::prelude::*;

rule!("slot-pollution", EachLoad(judge), experiments: &[Serial], harms: &[Waits, Pace]);

fn judge(scope: &Scope) -> Outcome {
    let mut absent = None;
    for probe in &Rounds::all(scope) {
        match after_every_fill(scope, probe) {
            Ok(trend) => return found(scope, probe, trend, true),
            Err(own) => absent = absent.or(Some(own)),
        }
        if let Some(trend) = once(probe) {
            let rivals = [&other_traffic::RULE, &throttling::RULE, &drift::RULE, &uneven_replicas::RULE];
            scope.rule_out(&rivals[..if scope.is_diagnosis() { rivals.len() } else { 1 }])?;
            return found(scope, probe, trend, false);
        }
    }
    Err(absent.unwrap_or("too few serial probes finished".into()))
}

/// Short prompts undo the slowdown and long ones bring it back, which neither noise nor drift does.
fn after_every_fill(scope: &Scope, probe: &Rounds) -> Result<Trend, Absent> {
    let (series, shortest) = (probe.series(), least(scope.steps.each(|step| step.mean_lengths.asked_input)));
    let has_fills = shortest.is_some_and(|fill| fill <= QUICK * f64::from(probe.prompt_tokens()));
    require!(series.len() > 1 && (has_fills || scope.is_diagnosis()), "too few serial probes finished");
    let all = Trend::fit(&series).ok_or("too few serial probes finished")?;
    // On a server that was already in use the first round has nowhere to climb.
    let trend = if all.effect.exceeds(Size::SLOWER) { all } else { Trend::fit(&series[1..]).unwrap_or(all) };
    let ([from, to], probes) = (trend.effect.in_words(), series.concat().len());
    let seen = format!("{probes} serial probes took {from} at first and {to} as slots filled");
    trend.effect.decide(Size::SLOWER, &seen)?;
    let falls = series.array_windows().filter_map(|[a, b]| Some(median(a.rchunks(3).next()?)? / b.first()?));
    let is_undone = median(falls).is_some_and(|fall| fall * fall >= trend.effect.ratio());
    // A jump after one probe is a passing load, unless it comes in round after round.
    let has_shape = trend.levels_off_at().is_none_or(|slots| slots > 2) || series.len() > 2;
    let outlasts_idling = most(probe.after_idling()) > Some(trend.middle_ms);
    let doubt = "serial probes slowed down, but not in the same way each round; try on a quieter machine";
    Ok((is_undone && has_shape && outlasts_idling).then_some(trend).ok_or(doubt)?)
}

/// The first round alone must be unmistakable, and whatever followed must agree with it.
fn once(probe: &Rounds) -> Option<Trend> {
    let series = probe.series();
    let trend = Trend::fit(&series[..1]).filter(|trend| trend.effect.exceeds(Size::factor(NOTABLE)))?;
    let slots = trend.levels_off_at().filter(|slots| *slots > 2)?;
    let stays = SLIGHT * share_of(&series[0][slots..], |ms| *ms > trend.middle_ms) >= 1.0;
    let full = series.iter().filter_map(|times| median(times.iter().skip(slots - 1)));
    (stays && full.chain(probe.after_idling()).all(|ms| ms > trend.middle_ms)).then_some(trend)
}

fn found(scope: &Scope, probe: &Rounds, trend: Trend, is_undone: bool) -> Outcome {
    let (course, slots) = match trend.levels_off_at() {
        Some(slots) => (format!("and levelled off at request {slots}"), slots.to_string()),
        None => ("and had not levelled off when the probes ended".into(), "the server's".into()),
    };
    let undone = if is_undone { " Idling did not help, and a round of short prompts did." } else { "" };
    let cause = "slots share one KV buffer, and attention also runs over what the idle ones have left in it";
    let apart = settings(scope, &[(LlamaCpp, "--no-kv-unified"), (Llmbench, "--kv isolated")]);
    let cleared = settings(scope, &[(LlamaCpp, "--cache-ram above 0")]);
    let (effect, figure, [first, level]) = (trend.effect, probe.figure(), trend.effect.in_words());
    let cure = format!("Give each slot its own cache{apart}, or have idle slots cleared{cleared}");
    let advice = format!("{cure}. {figure} then goes from {level} to about {first}.");
    let evidence = json!({"slots": trend.levels_off_at(), "slowdown": effect.ratio(), "first_ms": effect.usual_ms,
                          "level_ms": effect.slow_ms, "undone_by_short_prompts": is_undone,
                          "part": if probe.is_decode { "decode" } else { "prefill" }});
    probe.finding(effect, &format!("{course}.{undone} Most likely {slots} {cause}."), advice, evidence)
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    fn probes(input: u32, times: &[u64]) -> Measured {
        in_turn(times.len(), input, 1, |place, _| times[place])
    }

    #[test]
    fn a_climb_that_levels_off_gives_the_slot_count() {
        let run = serial([1100, 1500, 1800, 2200, 2210, 2190, 2200, 2230, 2200, 2180]);
        assert_eq!(run.findings()[0].evidence["slots"], 4);
        assert_snapshot!(wording(&run));
        // A warm-up, a jump and a passing load are no pollution.
        let causes = |times| codes(&serial(times)).those(|own| !["cold-start", "unexplained"].contains(&own));
        assert_eq!(causes([900, 300, 200, 200, 210, 200, 190, 200, 200, 205]), NOTHING);
        assert_eq!(causes([200, 200, 205, 200, 400, 410, 400, 390, 400, 400]), NOTHING);
        assert_eq!(causes([200, 260, 330, 400, 400, 400, 200, 200, 400, 400]), NOTHING);
    }

    #[test]
    fn the_probes_in_hand_are_judged_when_the_time_runs_out() {
        let long = |times: &[u64]| (Serial, probes(1100, times));
        let idle = |ms| (Serial, after_idling(1, probes(1100, &[ms])));
        let fill = || (ShortFills, probes(16, &[50]));
        let found = |steps: &[_]| {
            let mut run = diagnosis("slot-pollution,drift", [&[fill()], steps].concat());
            run.header.plan.out_of_time = run.header.plan.checks.clone();
            codes(&run)
        };
        // Measured on llama.cpp with four slots.
        let climb = || long(&[3300, 5400, 7600, 9200, 10_000, 10_000, 10_100]);
        assert_eq!(found(&[climb()]), ["slot-pollution"]);
        assert_eq!(found(&[climb(), idle(9900), fill(), long(&[3400, 5500])]), ["slot-pollution"]);
        let is_found = |steps: &[_]| found(steps).contains(&"slot-pollution");
        assert!(!is_found(&[climb(), idle(3300)]));
        assert!(!is_found(&[climb(), fill(), long(&[3300, 3400, 3300, 3350, 3300, 3400])]));
        assert!(!is_found(&[long(&[3300, 4400, 5500, 6600, 7700, 8800, 9900])]));
        assert!(!is_found(&[long(&[3300, 3300, 3400, 10_000, 10_000, 9900, 10_100])]));
        assert!(!is_found(&[long(&[3500, 3300, 3900, 3600, 4400, 4500, 4400])]));
    }

    fn rounds<const N: usize>(times: &[[u64; N]], between: u32) -> Vec<Finding> {
        let idle = || after_idling(1, probes(3000, &[900]));
        run_of(times.iter().flat_map(|times| [probes(3000, times), idle(), probes(between, &[5])])).findings()
    }

    #[test]
    fn rounds_with_short_prompts_between_outlast_the_noise_that_hides_each() {
        let noisy = [
            [535, 756, 715, 897, 1271, 1398, 901, 892, 974],
            [311, 469, 637, 741, 805, 1176, 839, 793, 1227],
            [387, 734, 702, 873, 1081, 917, 881, 1182, 903],
        ];
        assert_eq!(rounds(&noisy, 16)[0].evidence["undone_by_short_prompts"], true);
        assert!(rounds(&noisy, 2000).iter().all(|one| one.evidence["undone_by_short_prompts"] != true));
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
        assert!((14..=16).contains(&rounds(&times, 16)[0].evidence["slots"].as_u64().unwrap()));
    }

    #[test]
    fn one_slow_round_among_level_ones_is_neither_pollution_nor_drift() {
        let rise = |most: u64| std::array::from_fn::<_, 20, _>(|place| 200 + 20 * most.min(place as u64));
        for (slow, code) in [(rise(8), "slot-pollution"), (rise(20), "drift")] {
            assert_eq!(codes(&serial(slow)), [code]);
            let rounds = [rise(0), slow, rise(0)].map(|times| [probes(3000, &times), probes(16, &[5])]);
            assert_eq!(codes(&run_of(rounds.concat())), NOTHING);
        }
    }
}
