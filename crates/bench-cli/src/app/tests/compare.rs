//! Comparisons and gates of made-up runs.

use crate::analysis::compare::{Comparison, Named, Ranking, RankingTerms, Terms};
use crate::analysis::run::Run;
use crate::data::exit::Result;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::plan::{Load, Pattern, StepPlan};
use crate::data::record::{Outcome, Record};
use crate::data::turns::{Role, Turns};
use crate::data::verdict::Verdict;

/// Twenty requests one after another, each of `tokens` tokens 10 ms apart after `ttft` ms.
fn requests(ttft: u64, tokens: u64) -> Vec<Record> {
    let request = |start: u64| Record::streamed_at(start, (0..tokens).map(|token| start + ttft + 10 * token));
    (0..20).map(|index| request(index * (ttft + 10 * tokens))).collect()
}

fn run_of(repeats: u32, records: impl Fn(u32) -> Vec<Record>) -> Run {
    Run::of(
        (0..repeats).map(|repeat| (StepPlan { repeat, ..StepPlan::default() }, records(repeat))).collect(),
    )
}

fn run(ttft: u64) -> Run {
    run_of(5, |repeat| requests(ttft + u64::from(repeat % 2), 50))
}

fn gate_with<'a>(baseline: &'a Run, candidate: &'a Run, terms: &Terms) -> Result<Comparison<'a>> {
    Comparison::of_runs(
        vec![Named { name: "old", run: baseline }],
        Named { name: "new", run: candidate },
        terms,
    )
}

fn gate<'a>(baseline: &'a Run, candidate: &'a Run) -> Comparison<'a> {
    gate_with(baseline, candidate, &Terms::of(candidate)).unwrap()
}

fn failed(comparison: &Comparison) -> Vec<String> {
    let failed = comparison.checks.iter().filter(|check| check.verdict == Some(Verdict::Fail));
    failed.map(|check| check.metric.to_string()).collect()
}

#[test]
fn equal_and_better_pass_and_a_regression_fails_by_name() {
    assert_eq!(gate(&run(100), &run(100)).verdict, Some(Verdict::Pass));
    assert_eq!(gate(&run(100), &run(50)).verdict, Some(Verdict::Pass));
    let (old, new) = (run(100), run(112));
    let comparison = gate(&old, &new);
    assert_eq!(failed(&comparison), ["ttft.p50"]);
    insta::assert_snapshot!(crate::report::render_comparison(
        &comparison,
        Default::default(),
        crate::report::Colour::Off
    ));
}

#[test]
fn noise_is_inconclusive_and_names_the_repeats_that_would_settle_it() {
    let noisy = run_of(5, |repeat| requests(92 + 4 * u64::from(repeat), 50));
    let comparison = gate(&noisy, &noisy);
    assert_eq!(comparison.verdict, Some(Verdict::Inconclusive));
    assert!(comparison.advice().unwrap().starts_with("About 1"), "{:?}", comparison.advice());
}

#[test]
fn shedding_load_does_not_pass_as_speed() {
    let shedding = run_of(5, |_| {
        let mut records = requests(50, 50);
        records.iter_mut().step_by(5).for_each(|record| record.outcome = Outcome::Failed);
        records
    });
    assert!(failed(&gate(&run(100), &shedding)).contains(&"errors".to_owned()));
}

#[test]
fn an_incomplete_or_saturated_run_never_passes() {
    let (sound, mut incomplete, mut saturated) = (run(100), run(100), run(100));
    incomplete.header.complete = false;
    saturated.steps.iter_mut().for_each(|step| step.summary.client.saturated = 1.0);
    for flawed in [&incomplete, &saturated] {
        assert_eq!(gate(&sound, flawed).verdict, Some(Verdict::Inconclusive));
        assert_eq!(gate(flawed, &sound).verdict, Some(Verdict::Inconclusive));
    }
}

fn sent_late(ttft: u64, late_ms: u64) -> Run {
    run_of(5, |_| {
        requests(ttft, 50)
            .into_iter()
            .map(|r| Record { start_us: r.planned_us + late_ms * 1000, ..r })
            .collect()
    })
}

#[test]
fn lag_touches_a_verdict_only_where_it_could_change_it() {
    assert!(sent_late(100, 10).steps[0].summary.client.is_limited());
    assert_eq!(gate(&run(100), &sent_late(100, 10)).verdict, Some(Verdict::Pass));
    assert_eq!(gate(&run(100), &sent_late(200, 20)).verdict, Some(Verdict::Fail));
    // Without its lag the baseline may have been a tenth faster.
    assert_eq!(gate(&sent_late(100, 10), &run(100)).verdict, Some(Verdict::Inconclusive));
}

#[test]
fn lateness_of_the_client_is_not_held_against_the_server() {
    let late = run_of(5, |_| {
        requests(130, 50).into_iter().map(|r| Record { start_us: r.planned_us + 30_000, ..r }).collect()
    });
    assert_eq!(gate(&run(100), &late).checks[0].verdict, Some(Verdict::Inconclusive));
}

#[test]
fn a38_other_sampling_is_refused_by_name_unless_allowed() {
    let (old, mut new) = (run(100), run(100));
    new.header.plan.targets[0].dialect.temperature = Some(0.7);
    let failure = gate_with(&old, &new, &Terms::of(&new)).err().unwrap();
    assert!(
        failure.message.contains("temperature is unset in the baseline and 0.7 in the candidate"),
        "{failure}"
    );
    new.header.plan.gate.allow = vec!["temperature".into()];
    let allowed = gate(&old, &new);
    assert_eq!((allowed.verdict, allowed.differences.len()), (Some(Verdict::Pass), 1));
}

#[test]
fn points_match_in_any_order_and_none_may_be_missing() {
    let sweep = |users: &[u32]| {
        let plan = |users| StepPlan {
            load: Load { pattern: Pattern::closed(users), ..Load::default() },
            ..StepPlan::default()
        };
        Run::of(users.iter().map(|users| (plan(*users), requests(100 * u64::from(*users), 5))).collect())
    };
    assert_eq!(gate(&sweep(&[1, 2]), &sweep(&[2, 1])).checks[0].change, Some(1.0));
    let refusal = |old, new| gate_with(&sweep(old), &sweep(new), &Terms::default()).err().unwrap().message;
    assert!(refusal(&[1, 2], &[1]).contains("only the baseline measured concurrency 2"));
    assert!(refusal(&[1], &[4]).contains("load.pattern.concurrency is 1 in the baseline and 4"));
}

#[test]
fn shorter_answers_are_flagged_and_compared_per_token() {
    let (old, new) = (run(100), run_of(5, |_| requests(100, 10)));
    let comparison = gate_with(&old, &new, &Terms::default()).unwrap();
    let e2e = comparison
        .checks
        .iter()
        .find(|check| check.metric == Figure::Latency(Metric::E2e, Statistic::P50))
        .unwrap();
    assert_eq!((comparison.findings[0].code, e2e.unit, e2e.outcome()), ("unequal-output", "ms/tok", "worse"));
}

#[test]
fn turns_in_which_the_client_was_saturated_must_be_made_up_for() {
    let verdict = |repeats: u32| {
        let turn = |repeat, role: Role| {
            (StepPlan { repeat, target: role as usize, ..StepPlan::default() }, requests(100, 5))
        };
        let mut run = Run::of(
            (0..repeats).flat_map(|repeat| Role::in_turn(repeat).map(|role| turn(repeat, role))).collect(),
        );
        run.header.plan.targets.push(run.plan().targets[0].clone());
        run.header.plan.gate.turns = Some(Turns { repeats: 5, max_repeats: 20, candidate_targets: 1 });
        run.steps[..10].iter_mut().for_each(|step| step.summary.client.saturated = 1.0);
        let comparison = Comparison::so_far(&run).unwrap();
        (comparison.verdict.unwrap(), comparison.is_open())
    };
    assert_eq!([verdict(5), verdict(10)], [(Verdict::Inconclusive, true), (Verdict::Pass, false)]);
}

#[test]
fn a_ranking_of_unequal_answers_shows_what_it_ranks_by() {
    // The short answers end first, and are the slowest for a token.
    let runs = [("short", run_of(5, |_| requests(100, 10))), ("long", run(100)), ("late", run(400))];
    let named = runs.iter().map(|(name, run)| Named { name, run }).collect();
    let by = Some(Figure::Latency(Metric::E2e, Statistic::P50));
    let ranking = Ranking::of(named, &RankingTerms { by, ..RankingTerms::default() });
    let text = crate::report::render_ranking(
        &ranking,
        crate::report::OverviewFormat::Table,
        crate::report::Colour::Off,
    );
    assert!(
        text.contains("E2E p50 a token: long 11.8 ms, late +50.8%, short +60.9%")
            && text.contains("19.0 ms/tok"),
        "{text}"
    );
}
