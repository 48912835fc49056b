//! The accumulator against figures that are worked out the plain way, with every record at hand.

use rand::{Rng, SeedableRng};

use super::slo::SloSummary;
use super::tally::Tally;
use super::{Sample, Step, StepAccumulator, peak_overlap, quantile};
use crate::data::event::Event;
use crate::data::metric::{Metric, Statistic};
use crate::data::plan::{Load, Pattern, Plan, StepPlan};
use crate::data::record::{Outcome, Phase, Record};
use crate::data::timeline::ClientSample;
use crate::data::verdict::Verdict;

fn plan_of(users: u32) -> Plan {
    let load = Load { pattern: Pattern::closed(users), ..Load::default() };
    Plan { steps: vec![StepPlan { load, ..StepPlan::default() }], ..Plan::default() }
}

/// Users who wait a little between requests of random lengths. User `n` begins at `n × ramp_ms`.
fn closed_loop(users: u32, each: u64, ramp_ms: u64) -> Vec<Record> {
    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    let mut records = Vec::new();
    for user in 0..users {
        let mut at = u64::from(user) * ramp_ms;
        for _ in 0..each {
            let (ttft, gap) = (rng.random_range(5..400), rng.random_range(1..30));
            let chunks = (0..rng.random_range(2..12)).map(|token| at + ttft + gap * token);
            let record = Record { user, index: records.len() as u64, ..Record::streamed_at(at, chunks) };
            at = record.end_us / 1000 + rng.random_range(0..300);
            records.push(record);
        }
    }
    records
}

#[test]
fn a_step_that_outgrows_its_sample_keeps_exact_figures() {
    let mut records = closed_loop(20, 400, 1);
    let step = Step::of(&plan_of(20), 0, records.clone());
    records.sort_by_key(|record| (record.planned_us, record.index));
    assert!(!step.sample_is_complete() && step.sample.bytes() <= Sample::MOST_BYTES);
    assert_eq!(step.sample[..], records[..step.sample.len()]);
    assert_eq!(step.summary.peak_in_flight, peak_overlap(records.iter().map(|r| (r.start_us, r.end_us))));
    let exact = quantile(records.iter().map(|record| record.ttft().unwrap() as f64 / 1e3), 0.99).unwrap();
    assert!((step.summary.latencies.ttft_ms.unwrap().p99 / exact - 1.0).abs() < 1e-4);
    assert!(
        step.windows.len() <= 128 && step.windows.iter().map(|window| window.e2e.count).sum::<u64>() == 8000
    );

    let from = records[..20].iter().map(|record| record.end_us).max().unwrap();
    let to = records.iter().map(|record| record.start_us).max().unwrap();
    let tokens =
        records.iter().flat_map(|record| &record.chunks_us).filter(|at| from < **at && **at <= to).count();
    let steady = step.summary.steady.unwrap();
    assert!((steady.output_tokens_per_s.unwrap() * (to - from) as f64 / 1e6 - tokens as f64).abs() < 1e-3);
    let inside = records.iter().filter(|record| record.planned_us >= from).count();
    assert_eq!(steady.latencies.e2e_ms.unwrap().count, inside as u64);
}

#[test]
fn the_steady_window_opens_after_the_ramp() {
    let records = closed_loop(10, 200, 5000);
    let from = records.iter().find(|record| record.user == 9).unwrap().end_us;
    let to = records.iter().map(|record| record.start_us).max().unwrap();
    assert_eq!(
        Step::of(&plan_of(10), 0, records).summary.steady.unwrap().duration_s,
        (to - from) as f64 / 1e6
    );
}

#[test]
fn merged_tallies_equal_one_tally_of_all() {
    let (mut whole, mut parts) = (Tally::default(), [Tally::default(), Tally::default()]);
    for record in closed_loop(4, 50, 1) {
        whole.add(&record);
        parts[usize::from(record.user == 0)].add(&record);
    }
    let [mut merged, other] = parts;
    merged.merge(&other);
    assert_eq!((merged.requests, merged.output_tokens), (whole.requests, whole.output_tokens));
    assert_eq!(merged.latencies.summary().named(), whole.latencies.summary().named());
}

#[test]
fn a_running_step_has_figures_and_counts_what_is_in_flight() {
    let mut accumulator = StepAccumulator::new(&plan_of(2), 0);
    (0..3).for_each(|_| accumulator.add(Event::Sent { at_us: 0, phase: Phase::Measured }));
    accumulator.add(Event::Request(Box::new(Record::streamed_at(0, [20, 30]))));
    let so_far = accumulator.so_far();
    assert_eq!(
        (so_far.in_flight, so_far.complete, so_far.latencies.ttft_ms.unwrap().p50),
        (Some(2), false, 20.0)
    );
}

#[test]
fn a_gate_limit_may_name_any_percentile() {
    let mut plan = plan_of(1);
    plan.gate.max_regression.push("ttft.p99.9=10%".parse().unwrap());
    let records =
        (1..=2000).map(|n| Record { chunks_us: vec![10 * n], ..Record::streamed_at(0, [30]) }).collect();
    assert_eq!(
        Step::of(&plan, 0, records).summary.latency_ms(Metric::Ttft, Statistic::Percentile(99.9)),
        Some(19.98)
    );
}

#[test]
fn a_stall_of_the_client_fails_no_slo_on_the_maximum() {
    let verdict = |stalls_us| {
        let mut step =
            StepAccumulator::new(&Plan { slos: vec!["itl.max<200ms".parse().unwrap()], ..plan_of(1) }, 0);
        step.add(Event::Client(ClientSample { at_us: 2_000_000, stalls_us, ..ClientSample::default() }));
        step.add(Event::Request(Box::new(Record::streamed_at(0, (1..100).map(|n| 10 * n).chain([1490])))));
        step.add(Event::End(Default::default()));
        step.finish().summary.slo.unwrap().verdict
    };
    assert_eq!(
        [verdict(vec![]), verdict(vec![(995_000, 1_490_000)])],
        [Verdict::Fail, Verdict::Inconclusive]
    );
}

fn judge(slo: &str, records: &[Record]) -> SloSummary {
    Step::of(&Plan { slos: vec![slo.parse().unwrap()], ..plan_of(1) }, 0, records.to_vec())
        .summary
        .slo
        .unwrap()
}

fn with_ttft(ms: u64, count: usize) -> Vec<Record> {
    vec![Record::streamed_at(0, [ms, 1000]); count]
}

#[test]
fn a_percentile_allows_its_share_of_misses() {
    let mixed = |slow| [with_ttft(100, 200 - slow), with_ttft(900, slow)].concat();
    assert_eq!(judge("ttft.p99<500ms", &mixed(2)).verdict, Verdict::Pass);
    let failed = judge("ttft.p99<500ms", &mixed(3));
    assert_eq!(
        (failed.verdict, failed.attainment, failed.goodput_per_s),
        (Verdict::Fail, Some(0.985), Some(197.0))
    );
}

#[test]
fn too_few_samples_cannot_pass_but_can_plainly_fail() {
    assert_eq!(judge("ttft.p99<500ms", &with_ttft(100, 20)).verdict, Verdict::Inconclusive);
    assert_eq!(
        judge("ttft.p99<500ms", &[with_ttft(100, 19), with_ttft(900, 1)].concat()).verdict,
        Verdict::Inconclusive
    );
    assert_eq!(judge("ttft.p99<500ms", &with_ttft(900, 20)).verdict, Verdict::Fail);
}

#[test]
fn a9_failures_count_against_latency_slos() {
    let failed = Record { outcome: Outcome::Failed, ..Record::streamed_at(0, [1, 2]) };
    let records = [with_ttft(100, 80), vec![failed; 20]].concat();
    assert_eq!(judge("ttft.p90<500ms", &records).verdict, Verdict::Fail);
    assert_eq!(judge("errors<25%", &records).verdict, Verdict::Pass);
}

#[test]
fn a_cut_off_request_misses_only_what_its_age_exceeds() {
    let cut_at = |ms: u64| {
        vec![Record { outcome: Outcome::CutOff, end_us: ms * 1000, ..Record::streamed_at(0, []) }; 50]
    };
    assert_eq!(judge("e2e.p90<2s", &[with_ttft(100, 50), cut_at(1500)].concat()).verdict, Verdict::Pass);
    assert_eq!(judge("e2e.p90<2s", &[with_ttft(100, 50), cut_at(2500)].concat()).verdict, Verdict::Fail);
}

#[test]
fn one_long_gap_in_a_cut_off_stream_counts_for_the_maximum_only() {
    let chunks = (1..50).map(|token| 10 * token + if token > 20 { 300 } else { 0 });
    let cut_off = Record { outcome: Outcome::CutOff, ..Record::streamed_at(0, chunks) };
    let records =
        [vec![Record::streamed_at(0, (1..=50).map(|token| 10 * token)); 5], vec![cut_off; 5]].concat();
    let percentile = judge("itl.p95<20ms", &records);
    assert_eq!((percentile.verdict, percentile.attainment), (Verdict::Pass, Some(1.0)));
    assert_eq!(judge("itl.p99<20ms", &records).verdict, Verdict::Pass);
    assert_eq!(judge("itl.max<200ms", &records).verdict, Verdict::Fail);
}
