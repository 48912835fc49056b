//! `slot-pollution`: equal serial requests slow down as slots fill, and then level off.

use serde_json::json;

use crate::analysis::findings::advice::settings;
use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, lateness_explains, least, numbers};
use crate::analysis::findings::signals::climb::Climb;
use crate::analysis::findings::signals::serial::{Part, Round};
use crate::analysis::stats::{Step, median, quantile};
use crate::data::server_notes::Software::*;

/// Two whole rounds. Over fewer probes, a machine's own speed wanders by a tenth.
const FEWEST_FOR_A_SLIGHT_CLIMB: usize = 20;

pub fn judge(scope: &Scope) -> Outcome {
    let rounds = Round::all(scope);
    for (repeated, part) in
        repeated_rounds(scope, &rounds).iter().flat_map(|same| Part::BOTH.map(|part| (same, part)))
    {
        if let Some(climb) = after_every_fill(repeated, part) {
            return outcome(scope, &repeated.iter().collect::<Vec<_>>(), part, climb, true);
        }
    }
    for (round, part) in rounds.iter().flat_map(|round| Part::BOTH.map(|part| (round, part))) {
        if let Some(climb) = once(round, part)
            && if scope.is_diagnosis() {
                stays(&rounds, part, climb) || is_unrefuted(&rounds, part, climb)
            } else {
                all_end_slower(round, &rounds, part, climb)
            }
        {
            return outcome(scope, &[round], part, climb, false).only_likely_if(scope.is_diagnosis());
        }
    }
    let probes: usize = rounds.iter().map(|round| round.series(Part::Prefill).len()).sum();
    match rounds.len() {
        0 | 1 => Outcome::unknown("too few serial probes finished"),
        _ if Round::pooled(&rounds, Part::Prefill).is_some_and(|climb| climb.rises(1.2, 5.0)) => {
            Outcome::unknown(
                "serial probes slowed down, but not in the same way each round; try on a quieter machine",
            )
        }
        _ if probes < 10 => Outcome::unknown("too few serial probes finished"),
        _ if is_unsteady(&rounds) => {
            Outcome::unknown("serial probes varied too much to show a climb; try on a quieter machine")
        }
        _ => Outcome::Passed(format!("{probes} serial probes did not slow down as slots filled")),
    }
}

fn is_unsteady(rounds: &[Round]) -> bool {
    /// Probes that vary by this factor hide the climb of a few slots.
    const WIDEST: f64 = 1.4;
    let times: Vec<f64> = rounds.iter().flat_map(|round| round.series(Part::Prefill)).collect();
    let [quick, slow] = [0.1, 0.8].map(|share| quantile(times.iter().copied(), share).unwrap_or(0.0));
    slow > WIDEST * quick
}

/// The rounds of each probe that short prompts came between: in a diagnosis, or in a scenario that does the same.
fn repeated_rounds<'a>(scope: &Scope, rounds: &[Round<'a>]) -> Vec<Vec<Round<'a>>> {
    if scope.is_diagnosis() {
        return vec![rounds.to_vec()];
    }
    let mut groups: Vec<Vec<Round>> = Vec::new();
    for round in rounds {
        match groups.iter_mut().find(|group| Round::is_same_probe(group[0].steps[0], round.steps[0])) {
            Some(group) => group.push(round.clone()),
            None => groups.push(vec![round.clone()]),
        }
    }
    let shortest = least(scope.steps.iter().filter_map(|step| step.summary.mean_lengths.asked_input));
    groups.retain(|group| {
        group.len() > 1 && shortest.is_some_and(|fill| 4.0 * fill <= group[0].prompt_tokens().into())
    });
    groups
}

/// Short prompts undo the slowdown and long ones bring it back, which neither noise nor drift does.
fn after_every_fill(rounds: &[Round], part: Part) -> Option<Climb> {
    let pooled = Round::pooled(rounds, part)?;
    let series: Vec<Vec<f64>> = rounds.iter().map(|round| round.series(part)).collect();
    let is_slow = |times: &[f64]| least(times.iter().copied()).is_some_and(|time| time > pooled.midpoint());
    let has_slow_end =
        |times: &[f64]| median(times[times.len() - 3..].iter().copied()) > Some(pooled.midpoint());
    let climbs = |times: &[f64]| times.len() >= 4 && !is_slow(&times[..2]) && has_slow_end(times);
    let climbing = series.iter().filter(|times| climbs(times)).count();
    // On a server that was already in use the first round has nowhere to climb, and the fills bring a fall.
    let was_used = is_slow(series.first()?);
    let (after_fills, scatter) = (&series[usize::from(was_used)..], Round::scatter(rounds, part));
    let t_score = pooled.t_score_in(after_fills, scatter);
    let is_repeated =
        climbing >= 2 || (was_used && climbing == 1 && pooled.is_gradual && pooled.rises(1.3, 10.0));
    let has_shape = pooled.is_gradual || pooled.levels_off_at().is_some_and(|slots| slots <= 3);
    // A slight climb needs more rounds to stand out than a steep one.
    let probes: usize = series.iter().filter(|times| climbs(times)).map(Vec::len).sum();
    let is_often_seen = 2 * climbing > series.len() && probes >= FEWEST_FOR_A_SLIGHT_CLIMB && t_score >= 10.0;
    let is_enough = pooled.rises(1.2, 3.0) || (pooled.rises(1.1, 3.0) && is_often_seen);
    let is_clear = (is_enough && t_score >= 6.0 && is_repeated)
        || (pooled.rises(1.12, 5.0) && is_fast_only_after_fills(&series, pooled));
    (is_clear && has_shape && outlasts_idling(rounds, part, pooled))
        .then(|| pooled.with_knee_of(after_fills, scatter))
}

/// A neighbour's load can spoil every single round, but it only adds time. On a healthy server the fast probes
/// would then lie anywhere; here they all come early in their rounds.
fn is_fast_only_after_fills(series: &[Vec<f64>], pooled: Climb) -> bool {
    const MOST_CHANCE: f64 = 1e-3;
    let limit = pooled.start + 0.4 * (pooled.level - pooled.start);
    let latest_fast: Vec<usize> =
        series.iter().filter_map(|times| times.iter().rposition(|time| *time < limit)).collect();
    let Some(early) = latest_fast.iter().max().map(|place| place + 1) else { return false };
    let probes = |most: usize| series.iter().map(|times| times.len().min(most)).sum::<usize>() as f64;
    // Neighbouring probes meet the same load, so a round counts once.
    latest_fast.len() >= 3
        && (probes(early) / probes(usize::MAX)).powi(latest_fast.len() as i32) <= MOST_CHANCE
}

/// One series alone must be unmistakable.
fn once(round: &Round, part: Part) -> Option<Climb> {
    let (series, alone) = (round.series(part), std::slice::from_ref(round));
    let is_clear = |climb: &Climb| {
        let level = series
            .get(climb.levels_off_at().filter(|slots| *slots >= 3).unwrap_or(series.len())..)
            .unwrap_or_default();
        let dips = level.iter().filter(|time| **time < climb.midpoint()).count();
        let t_score = climb.t_score_in(std::slice::from_ref(&series), Round::scatter(alone, part));
        !level.is_empty()
            && 20 * dips <= level.len()
            && climb.is_gradual
            && climb.rises(1.25, 6.0)
            && t_score >= 5.0
    };
    Climb::fit(&series).filter(is_clear).or_else(|| Round::pooled(alone, part).filter(is_clear))
}

/// Any round of the same probe and length fills the slots too, and so cannot end as fast as this one began.
fn all_end_slower(round: &Round, rounds: &[Round], part: Part, climb: Climb) -> bool {
    let length = round.whole_series(part).len();
    let ends_slower =
        |times: &Vec<f64>| median(times.iter().rev().take(3).copied()) > Some(1.1 * climb.start);
    round.series_of_same_probe(rounds, part).iter().filter(|times| times.len() >= length).all(ends_slower)
}

/// Whether the level outlasts idling and holds to the end, on a server whose slots short prompts do not clear.
fn stays(rounds: &[Round], part: Part, climb: Climb) -> bool {
    let holds = |round: &Round| {
        least(round.series(part)).is_some_and(|floor| floor > climb.midpoint() && floor < 1.15 * climb.level)
    };
    rounds.len() > 2 && rounds[1..].iter().all(holds) && outlasts_idling(rounds, part, climb)
}

/// A steep climb stands although the time ended before its tests did, as long as those that ran agree with it.
fn is_unrefuted(rounds: &[Round], part: Part, climb: Climb) -> bool {
    let slots = climb.levels_off_at().unwrap_or(usize::MAX);
    let agrees = |round: &Round| {
        let (idled, series) = (round.after_idling(part), round.series(part));
        let full = median(series.into_iter().skip(slots - 1));
        idled.into_iter().chain(full).all(|time| time > climb.midpoint())
    };
    climb.is_steep() && rounds.iter().all(agrees)
}

/// A backlog would have drained.
fn outlasts_idling(rounds: &[Round], part: Part, climb: Climb) -> bool {
    rounds.iter().filter_map(|round| round.after_idling(part)).any(|time| time > climb.midpoint())
}

fn outcome(scope: &Scope, rounds: &[&Round], part: Part, climb: Climb, is_undone_by_fills: bool) -> Outcome {
    let steps: Vec<&Step> = rounds.iter().flat_map(|round| round.steps.iter().copied()).collect();
    let (round, slots) = (rounds[0], climb.levels_off_at());
    let course = match slots {
        Some(slots) => format!("and levelled off at request {slots}"),
        None => "and had not levelled off when the probes ended".into(),
    };
    let undone =
        if is_undone_by_fills { " Idling did not help, and a round of short prompts did." } else { "" };
    let finding = Details {
        severity: Severity::Warning,
        message: format!(
            "For equal requests of {} tokens, sent one at a time, {} ({:.1}x) {course}.{undone} Most likely {} \
             slots share one KV buffer, and attention also runs over what the idle ones have left in it.",
            round.prompt_tokens(),
            round.rise(part, climb.start, climb.level),
            climb.level / climb.start,
            slots.map_or("the server's".into(), |slots| slots.to_string()),
        ),
        evidence: json!({
            "slots": slots,
            "slowdown": climb.level / climb.start,
            "part": if part == Part::Prefill { "prefill" } else { "decode" },
            "first_ms": climb.start,
            "level_ms": climb.level,
            "undone_by_short_prompts": is_undone_by_fills,
        }),
        advice: format!(
            "Give each slot its own cache{}, have idle slots cleared{}, or run fewer slots.",
            settings(scope, &[(LlamaCpp, "--no-kv-unified"), (Llmbench, "--kv isolated")]),
            settings(scope, &[(LlamaCpp, "--cache-ram above 0")])
        ),
        steps: numbers(&steps),
    }
    .costing(1.0 - climb.start / climb.level, part.figure());
    Outcome::found_unless(lateness_explains(&steps, climb.level - climb.start), finding)
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{
        closed, codes, diagnosis, one_after_another, request, serial, wording,
    };
    use crate::analysis::run::Run;
    use crate::data::experiment::Experiment;
    use crate::data::plan::StepPlan;
    use crate::data::units::{SECOND, Span};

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
            let probes = round.iter().map(|one| step(Experiment::Serial, 1100, *one));
            [step(Experiment::ShortFills, 16, (0, &[50]))].into_iter().chain(probes)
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
