//! How far llmbench's own lateness could have bent a step's figures.
//!
//! A send's lateness is known exactly. A read that was stamped during a stall of the event loop may have arrived at
//! any time since the stall began. Each figure is computed again with those delays taken out, and compared.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Distribution, mean};
use crate::data::plan::StepPlan;
use crate::data::record::{FaultKind, Record};
use crate::data::timeline::{ClientSample, Timeline};
use crate::data::units::{MILLISECOND, Micros, to_ms};

const LEAST_BEND_MS: f64 = 2.0;
const LEAST_BEND_SHARE: f64 = 0.05;
/// A thread this busy for a whole sample never caught up.
const SATURATED: f64 = 0.97;

#[derive(Clone, Debug, Default, Serialize)]
pub struct ClientSummary {
    pub send_lateness_ms: Option<Distribution>,
    pub loop_lateness_mean_ms: Option<f64>,
    pub loop_lateness_max_ms: Option<f64>,
    /// The busiest thread's share of time with work waiting.
    pub busy: Option<f64>,
    /// The share of the step in which a thread never caught up.
    pub saturated: f64,
    /// Requests that failed for want of descriptors or ports on this machine.
    pub starved: u64,
    pub bends: Vec<ErrorBound>,
    /// The metrics that cannot be trusted: `ttft`, `tpot`, `itl`, `e2e`, `throughput`, `errors`.
    pub voided: Vec<&'static str>,
}

/// A figure that lateness could have moved by more than both 2 ms and 5%.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ErrorBound {
    pub metric: &'static str,
    pub statistic: &'static str,
    pub measured_ms: f64,
    pub bend_ms: f64,
}

impl ClientSummary {
    pub fn of(plan: &StepPlan, records: &[Record], timeline: &Timeline) -> Self {
        let length = |sample: &ClientSample| sample.at_us.saturating_sub(sample.from_us) as f64;
        let mut by_shard: BTreeMap<Option<u32>, Vec<&ClientSample>> = BTreeMap::new();
        timeline.client.iter().for_each(|sample| by_shard.entry(sample.shard).or_default().push(sample));
        // The worst shard stands for all: idle ones must not hide it.
        let weighted = |value: &dyn Fn(&ClientSample) -> f64| {
            let of_shard = |samples: &Vec<&ClientSample>| {
                let watched: f64 = samples.iter().map(|sample| length(sample)).sum();
                (watched > 0.0).then(|| {
                    samples.iter().map(|sample| length(sample) * value(sample)).sum::<f64>() / watched
                })
            };
            by_shard.values().filter_map(of_shard).reduce(f64::max)
        };
        // One stall makes a short sample look busy, and is accounted for as a stall.
        let never_caught_up = |sample: &ClientSample| {
            sample.busy >= SATURATED
                && length(sample) >= 1e5
                && (sample.max_late_us as f64) < length(sample) / 2.0
        };
        let is_starved = |record: &&Record| {
            record.error.as_ref().is_some_and(|fault| fault.kind == FaultKind::ClientResources)
        };
        let mut summary = Self {
            send_lateness_ms: Distribution::of_micros(records.iter().map(Record::send_lateness)),
            loop_lateness_mean_ms: mean(timeline.client.iter().map(|sample| to_ms(sample.mean_late_us))),
            loop_lateness_max_ms: timeline.client.iter().map(|sample| sample.max_late_us).max().map(to_ms),
            busy: weighted(&|sample| sample.busy),
            saturated: weighted(&|sample| f64::from(never_caught_up(sample))).unwrap_or(0.0),
            starved: records.iter().filter(is_starved).count() as u64,
            bends: bends(records, &Stalls::new(timeline)),
            voided: Vec::new(),
        };
        summary.voided = summary.voided_metrics(plan);
        summary
    }

    pub fn is_saturated(&self) -> bool {
        self.saturated > LEAST_BEND_SHARE
    }

    pub fn is_limited(&self) -> bool {
        !self.voided.is_empty()
    }

    /// Whether one figure, such as `ttft` `p50`, is in doubt.
    pub fn doubts(&self, metric: &str, statistic: &str) -> bool {
        self.is_saturated()
            || self.bends.iter().any(|bend| bend.metric == metric && bend.statistic == statistic)
    }

    fn voided_metrics(&self, plan: &StepPlan) -> Vec<&'static str> {
        let is_bent =
            |metric: &&str| self.is_saturated() || self.bends.iter().any(|bend| bend.metric == *metric);
        let mut voided: Vec<&str> = ["ttft", "tpot", "itl", "e2e"].into_iter().filter(is_bent).collect();
        // A closed loop's users send no faster than they hear answers.
        let held_back = plan.load.pattern.concurrency().is_some() && self.doubts("e2e", "mean");
        voided.extend((self.is_saturated() || held_back || self.starved > 0).then_some("throughput"));
        voided.extend((self.starved > 0).then_some("errors"));
        voided
    }
}

/// Each with its shard, since a stall delays only that shard's reads.
struct Stalls(Vec<(Option<u32>, Micros, Micros)>);

impl Stalls {
    fn new(timeline: &Timeline) -> Self {
        let mut stalls: Vec<_> = (timeline.client.iter())
            .flat_map(|sample| sample.stalls_us.iter().map(|(start, end)| (sample.shard, *start, *end)))
            .collect();
        stalls.sort_unstable();
        Self(stalls)
    }

    /// How much earlier than `stamp` a read of `record` may have arrived.
    fn delay(&self, record: &Record, stamp: Micros) -> f64 {
        let earlier =
            &self.0[..self.0.partition_point(|(shard, start, _)| (*shard, *start) <= (record.shard, stamp))];
        // The reads that piled up are worked off just after the heartbeat has woken.
        let covers = |(shard, start, end): &&(Option<u32>, Micros, Micros)| {
            *shard == record.shard
                && stamp <= end.saturating_add(MILLISECOND + end.saturating_sub(*start) / 50)
        };
        earlier
            .last()
            .filter(covers)
            .map_or(0.0, |(_, start, _)| stamp.saturating_sub(record.start_us.max(*start)) as f64)
    }
}

/// A sample as measured, and how much too long and too short it may be.
#[derive(Clone, Copy)]
struct Doubted {
    value: f64,
    excess: f64,
    shortfall: f64,
}

fn bends(records: &[Record], stalls: &Stalls) -> Vec<ErrorBound> {
    if stalls.0.is_empty() && records.iter().all(|record| to_ms(record.send_lateness()) <= LEAST_BEND_MS) {
        return Vec::new();
    }
    let since_planned = |record: &Record, value: Option<Micros>, stamp: Option<&Micros>| {
        Some(Doubted {
            value: value? as f64,
            excess: record.send_lateness() as f64 + stalls.delay(record, *stamp?),
            shortfall: 0.0,
        })
    };
    let between = |record: &Record, (first, last): (Micros, Micros), parts: f64| Doubted {
        value: last.saturating_sub(first) as f64 / parts,
        excess: stalls.delay(record, last) / parts,
        shortfall: stalls.delay(record, first) / parts,
    };
    let tpot = |record: &Record| {
        record.tpot()?;
        Some(between(
            record,
            (*record.chunks_us.first()?, *record.chunks_us.last()?),
            record.later_tokens()?.into(),
        ))
    };
    let gaps =
        || records.iter().flat_map(|record| record.chunk_pairs().map(move |pair| between(record, pair, 1.0)));
    [
        compare("ttft", || {
            records.iter().filter_map(|record| since_planned(record, record.ttft(), record.chunks_us.first()))
        }),
        compare("tpot", || records.iter().filter_map(tpot)),
        // Delays within a stream cancel out of the mean gap, and TPOT covers its ends.
        compare("itl", gaps).into_iter().filter(|bend| bend.statistic != "mean").collect(),
        compare("e2e", || {
            records.iter().filter_map(|record| since_planned(record, record.e2e(), record.chunks_us.last()))
        }),
    ]
    .concat()
}

fn compare<I: Iterator<Item = Doubted>>(metric: &'static str, samples: impl Fn() -> I) -> Vec<ErrorBound> {
    let spread = |value: fn(Doubted) -> f64| Distribution::of(samples().map(value));
    let all =
        (spread(|sample| sample.value), spread(|s| s.value - s.excess), spread(|s| s.value + s.shortfall));
    let (Some(measured), Some(lowest), Some(highest)) = all else { return Vec::new() };
    // A tail percentile of too few samples is just the maximum, which one hiccup decides. Lateness can shorten a
    // sample only by lengthening its neighbour, so tails are not understated.
    let figures = [
        ("mean", 1, measured.mean, lowest.mean, highest.mean),
        ("p50", 1, measured.p50, lowest.p50, highest.p50),
        ("p90", 20, measured.p90, lowest.p90, measured.p90),
        ("p95", 40, measured.p95, lowest.p95, measured.p95),
        ("p99", 200, measured.p99, lowest.p99, measured.p99),
    ];
    let judged = figures.into_iter().filter(|(_, fewest, ..)| measured.count >= *fewest);
    judged
        .map(|(statistic, _, measured_ms, low, high)| ErrorBound {
            metric,
            statistic,
            measured_ms,
            bend_ms: (measured_ms - low).max(high - measured_ms),
        })
        .filter(|bend| bend.bend_ms > LEAST_BEND_MS && bend.bend_ms > LEAST_BEND_SHARE * bend.measured_ms)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Twenty requests one after another: the first token after `ttft_ms`, then four more 10 ms apart.
    fn records(ttft_ms: u64) -> Vec<Record> {
        (0..20)
            .map(|place| place * 2000)
            .map(|at| Record::streamed_at(at, (0..5).map(|token| at + ttft_ms + token * 10)))
            .collect()
    }

    fn judge(records: &[Record], sample: ClientSample) -> ClientSummary {
        let timeline =
            Timeline { client: vec![ClientSample { at_us: 40_000_000, ..sample }], ..Timeline::default() };
        ClientSummary::of(&StepPlan::default(), records, &timeline)
    }

    fn sent_late(ttft_ms: u64, late_us: Micros) -> Vec<&'static str> {
        let late = records(ttft_ms)
            .into_iter()
            .map(|record| Record { start_us: record.start_us + late_us, ..record });
        judge(&late.collect::<Vec<_>>(), ClientSample::default()).voided
    }

    #[test]
    fn lateness_must_pass_both_two_milliseconds_and_five_percent() {
        assert_eq!(sent_late(50, 3_000), ["ttft"]);
        assert_eq!(sent_late(50, 10_000), ["ttft", "e2e", "throughput"]);
        assert!(sent_late(5, 1_500).is_empty());
        assert!(sent_late(1000, 40_000).is_empty());
    }

    #[test]
    fn waiting_behind_the_cap_is_not_lateness() {
        let queued = records(50).into_iter().map(|record| Record {
            start_us: record.start_us + 30_000,
            queued_us: 30_000,
            ..record
        });
        assert!(!judge(&queued.collect::<Vec<_>>(), ClientSample::default()).is_limited());
    }

    #[test]
    fn a_stall_counts_only_where_reads_fell_into_it() {
        let stalls_at = |from_ms: u64, to_ms: u64| ClientSample {
            stalls_us: (0..20)
                .map(|place| ((place * 2000 + from_ms) * 1000, (place * 2000 + to_ms) * 1000))
                .collect(),
            ..ClientSample::default()
        };
        assert!(judge(&records(50), stalls_at(30, 50)).doubts("ttft", "p50"));
        assert!(!judge(&records(50), stalls_at(500, 900)).is_limited());
    }

    #[test]
    fn one_shards_stall_delays_no_other_shards_reads() {
        let stalls_us =
            (0..20).map(|place| ((place * 2000 + 30) * 1000, (place * 2000 + 50) * 1000)).collect();
        let stalled = ClientSample { shard: Some(0), stalls_us, ..ClientSample::default() };
        let of_shard = |shard| -> Vec<Record> {
            records(50).into_iter().map(|record| Record { shard: Some(shard), ..record }).collect()
        };
        assert!(judge(&of_shard(0), stalled.clone()).is_limited());
        assert!(!judge(&of_shard(1), stalled).is_limited());
    }

    #[test]
    fn a23_a_thread_that_never_catches_up_voids_everything() {
        assert_eq!(judge(&records(50), ClientSample { busy: 1.0, ..Default::default() }).voided.len(), 5);
        assert!(!judge(&records(50), ClientSample { busy: 0.8, ..Default::default() }).is_limited());
    }
}
