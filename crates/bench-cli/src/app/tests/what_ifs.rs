//! Classes, what-ifs and a day's plan, each held against the simulated server when it really is so.

use super::simulated::{plain, sweep};
use super::simulator::Profile;
use crate::analysis::model::Detail;
use crate::analysis::run::Run;
use crate::app::experiments::predict::{Learnt, Predictor};
use crate::app::planner::DraftPlan;
use crate::data::metric::{Metric, Statistic};
use crate::data::plan::StepPlan;
use crate::data::units::{SECOND, Span};
use crate::data::verdict::Verdict;
use crate::data::what_if::{Change, deployments};
use crate::report::{Colour, Format, render};

const VARIED: &str = "--input-tokens 100..1500 --output-tokens 20..80";

fn learnt() -> Learnt {
    let source = sweep(&plain(), &format!("-c 2,32 -n 80 {VARIED}"));
    Learnt::new(&[source], &[], Vec::new()).unwrap()
}

fn predicted(learnt: &Learnt, flags: &str, ask: impl Fn(&mut Predictor, &StepPlan)) -> Run {
    let mut draft = DraftPlan::from_line(flags);
    draft.fill_defaults(&[]);
    let source = learnt.source(draft.datasets.clone());
    let mut predictor = Predictor::new(learnt, &source, draft.plan(), None);
    predictor.detail = Detail::FirstAndLast;
    ask(&mut predictor, &draft.steps[0]);
    predictor.finish()
}

fn with(learnt: &Learnt, flags: &str, sets: &[&str]) -> Run {
    let all = deployments(&sets.iter().map(|set| set.parse().unwrap()).collect::<Vec<_>>()).unwrap();
    predicted(learnt, flags, |predictor, step| {
        for changes in &all {
            predictor.change(changes);
            predictor.predict(step.clone()).unwrap();
        }
    })
}

#[test]
fn each_change_gives_what_the_changed_server_does() {
    let (learnt, load) = (learnt(), format!("--rate 4/s --duration 40s {VARIED}"));
    let unchanged = with(&learnt, &load, &[]);
    for (set, changed) in [
        ("max_running=6", Profile { slots: 6, ..plain() }),
        ("token_budget=128", Profile { chunk: 128, ..plain() }),
        ("kv_tokens=6000", Profile { kv_tokens: 6000, ..plain() }),
        ("replicas=3", Profile { replicas: 3, ..plain() }),
        ("speed=2", Profile { step_ms: 10.0, prefill_ms: 0.1, decode_ms: 0.15, ..plain() }),
    ] {
        let runs = [with(&learnt, &load, &[set]), sweep(&changed, &load), unchanged.clone()];
        let [own, truth, before] =
            runs.map(|run| run.steps[0].summary.latency_ms(Metric::Ttft, Statistic::Mean).unwrap());
        assert!(
            (own / truth - 1.0).abs() < 0.25 && (own - truth).abs() < (before - truth).abs() / 2.0,
            "{set}: {own} for {truth}, from {before}"
        );
    }
}

#[test]
fn the_cheapest_deployment_holds_and_one_worker_less_does_not() {
    let load = format!("--rate 11/s --duration 40s {VARIED} --slo ttft.p90<600ms,tpot.p90<60ms --price 3/h");
    let run = with(&learnt(), &load, &["replicas=1..6"]);
    let replicas: usize = run.header.best.as_ref().unwrap()["replicas"].parse().unwrap();
    let verdicts =
        [replicas, replicas - 1].map(|replicas| sweep(&Profile { replicas, ..plain() }, &load).slo_verdict());
    assert_eq!((verdicts, run.verdict()), ([Some(Verdict::Pass), Some(Verdict::Fail)], Some(Verdict::Pass)));
    assert_eq!(run.deployments()[1].workers(), replicas + 1);
}

#[test]
fn pools_that_were_never_split_are_an_assumption_with_a_wider_range_and_no_pass() {
    let run = with(
        &learnt(),
        &format!("--rate 2/s --duration 40s {VARIED} --slo ttft.p50<5s"),
        &["prefill_workers=0,1"],
    );
    let [whole, split] = [0, 1].map(|step| run.predicted(step).unwrap());
    let [narrow, wide] = [whole, split].map(|step| step.range.tpot_ms.map(|[low, high]| high / low).unwrap());
    assert!(
        whole.assumes.is_empty()
            && split.assumes[0].contains("no time for its KV cache")
            && wide > 1.1 * narrow
    );
    assert_eq!(run.steps[1].summary.slo.as_ref().unwrap().verdict, Verdict::Inconclusive);
}

#[test]
fn a_predicted_hit_rate_has_a_range_and_a_load_without_hits_has_none() {
    let [shared, unrelated] = ["--shared-prefix 400 --prefix-groups 4", ""].map(|prefix| {
        with(&learnt(), &format!("-c 4 -n 40 --input-tokens 600 --output-tokens 20 {prefix}"), &[])
    });
    let [low, high] = shared.predicted(0).unwrap().range.cache_hit_rate.unwrap();
    let rate = shared.steps[0].summary.cache_hit_rate.unwrap();
    assert!(low < rate && rate < high && high <= 1.0, "{low} {rate} {high}");
    assert!(render(&shared, Format::Table, Colour::Off).contains(&format!("{:.0}% to ", 100.0 * low)));
    assert_eq!(unrelated.predicted(0).unwrap().range.cache_hit_rate, None);
}

#[test]
fn a_slow_start_misses_the_slos_at_a_jump_and_the_fixed_fleet_holds_its_peak() {
    let (learnt, slo) = (learnt(), "--slo ttft.p90<600ms,tpot.p90<60ms");
    let day = format!("--shape 1/s:6min,8/s:4min,1/s:10min --window 2min {VARIED} {slo} --price 6/h");
    let plan = |start_up_s| {
        predicted(&learnt, &day, |predictor, step| {
            predictor.plan_day(step, Span(start_up_s * SECOND)).unwrap()
        })
    };
    let [quick, slow] = [0, 120].map(plan);
    let (capacity, windows) =
        (slow.header.capacity.clone().unwrap(), &slow.steps[0].summary.over_time.windows);
    let fixed = capacity.replicas.unwrap();
    assert_eq!([0, 4, 9].map(|place| windows[place].replicas.unwrap()), [1, fixed, 1]);
    assert!(windows[3].breaks_slos() && !windows[2].breaks_slos() && !windows[8].breaks_slos());
    assert!(
        (capacity.cost_fixed.unwrap() - 2.0 * fixed as f64).abs() < 0.05
            && capacity.cost_autoscaled < capacity.cost_fixed
    );
    let attainment = |run: &Run| run.steps[0].summary.slo.as_ref().unwrap().attainment;
    assert!(attainment(&quick) > attainment(&slow));
    let peak = format!("--rate 8/s --duration 1min {VARIED} {slo}");
    let verdicts =
        [fixed, fixed - 1].map(|replicas| sweep(&Profile { replicas, ..plain() }, &peak).slo_verdict());
    assert_eq!(verdicts, [Some(Verdict::Pass), Some(Verdict::Fail)], "{capacity:?}");
}

#[test]
fn a_cache_under_one_request_is_refused() {
    predicted(&learnt(), "--input-tokens 1000 --output-tokens 50", |predictor, step| {
        predictor.change(&[Change::KvTokens(1024)]);
        assert!(
            predictor
                .predict(step.clone())
                .unwrap_err()
                .message
                .contains("smaller than one request, which has 1050")
        );
    });
}

#[test]
fn a_class_is_judged_by_itself_and_told_who_hurts_it() {
    let folder = tempfile::tempdir().unwrap();
    let [chat, batch] =
        [("chat", "100..300", "slo = 'ttft.p90<200ms'"), ("batch", "3000", "")].map(|(name, tokens, slo)| {
            let path = folder.path().join(format!("{name}.toml"));
            std::fs::write(
                &path,
                format!("input-tokens = '{tokens}'\noutput-tokens = 30\nconcurrency = 9\n{slo}"),
            )
            .unwrap();
            path.display().to_string()
        });
    let run = sweep(
        &plain(),
        &format!("--classes {chat}=85,{batch}=15 --rate 4/s --duration 60s --slo batch:ttft.p50<5s"),
    );
    let step = &run.steps[0].summary;
    let verdicts = ["chat", "batch"].map(|name| step.class(name).unwrap().slo.as_ref().unwrap().verdict);
    assert_eq!((verdicts, run.verdict()), ([Verdict::Fail, Verdict::Pass], Some(Verdict::Fail)));
    let share = step.requests.share(step.class("batch").unwrap().group.requests.sent).unwrap();
    assert!(
        (share - 0.15).abs() < 0.06
            && run.findings().iter().all(|finding| !finding.message.contains("was missed"))
    );

    let said = &run.model_fit().interference[0][0];
    let alone = sweep(&plain(), &format!("--classes {chat}=100 --rate 3.4/s --duration 60s"));
    let truth = alone.steps[0].summary.latency_ms(Metric::Ttft, Statistic::Percentile(90.0)).unwrap();
    assert_eq!((&*said.class, &*said.without), ("chat", "batch"));
    assert!((said.ms_without / truth - 1.0).abs() < 0.25 && said.ms > 3.0 * truth, "{said:?} for {truth}");
}
