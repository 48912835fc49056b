//! How far the load generator's own lag could have moved a step's figures.
//!
//! A send's lateness is known exactly. A read that was stamped during a stall of the event loop may have arrived at
//! any time since the stall began. Each figure is computed again with those delays taken out, and compared.

use std::collections::{BTreeMap, VecDeque};

use schemars::JsonSchema;
use serde::Serialize;

use super::histogram::Histogram;
use super::latencies::{Distribution, LatencyHistograms, rounded_ms};
use super::moments::Moments;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::plan::StepPlan;
use crate::data::record::{FaultKind, Record};
use crate::data::slo::samples_for;
use crate::data::timeline::ClientSample;
use crate::data::units::{MILLISECOND, Micros, to_ms};

/// An error matters when it is above both.
const LEAST_ERROR_MS: f64 = 2.0;
const LEAST_ERROR_SHARE: f64 = 0.05;
/// A thread this busy for a whole sample never caught up.
const SATURATED: f64 = 0.97;
/// Two minutes of the most stalls that the heartbeat can see, and far longer of a usual machine's.
const MOST_STALLS: usize = 1 << 15;

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct ClientSummary {
    /// How long after their planned starts the requests were sent.
    pub send_lateness_ms: Option<Distribution>,
    /// How late llmbench's event loop ran on average.
    pub loop_lateness_mean_ms: Option<f64>,
    /// The latest that it ran.
    pub loop_lateness_max_ms: Option<f64>,
    /// The busiest thread's share of time with work waiting.
    pub busy: Option<f64>,
    /// The share of the step in which a thread never caught up.
    pub saturated: f64,
    /// Requests that failed for want of descriptors or ports on this machine.
    pub starved: u64,
    /// The figures that this lateness could have moved.
    #[serde(rename = "bends")]
    pub error_bounds: Vec<ErrorBound>,
    /// The same for maxima and thin tails. One hiccup decides those, so they matter only to a verdict on them.
    #[serde(skip)]
    tail_bounds: Vec<ErrorBound>,
    /// The share of their time that a closed loop's users stood idle because llmbench was late, where that matters.
    #[serde(skip)]
    pub idle_share: f64,
    /// The metrics that cannot be trusted: `ttft`, `tpot`, `itl`, `e2e`, `throughput`, `errors`.
    #[serde(rename = "voided")]
    pub unreliable: Vec<&'static str>,
}

/// A figure that lag could have moved by more than both 2 ms and 5%.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct ErrorBound {
    /// The latency.
    pub metric: Metric,
    /// Its mean or percentile.
    pub statistic: Statistic,
    /// The figure as it was measured.
    pub measured_ms: f64,
    /// The most of it that may be llmbench's own lateness.
    #[serde(rename = "bend_ms")]
    pub error_ms: f64,
}

/// Lag can shorten a sample only by lengthening its neighbour, so it never understates these.
fn is_tail(statistic: Statistic) -> bool {
    !matches!(statistic, Statistic::Mean | Statistic::Percentile(..=50.0))
}

impl ClientSummary {
    pub fn is_saturated(&self) -> bool {
        self.saturated > LEAST_ERROR_SHARE
    }

    pub fn is_limited(&self) -> bool {
        !self.unreliable.is_empty()
    }

    pub fn error_bound(&self, metric: Metric, statistic: Statistic) -> Option<&ErrorBound> {
        self.error_bounds
            .iter()
            .chain(&self.tail_bounds)
            .find(|bound| (bound.metric, bound.statistic) == (metric, statistic))
    }

    /// The shares by which lag may have made a figure look worse than it is, and better. Absent where nothing
    /// bounds that.
    pub fn error_shares(&self, figure: Figure) -> Option<[f64; 2]> {
        let share = |metric, statistic| {
            self.error_bound(metric, statistic)
                .map_or(0.0, |bound| bound.error_ms / bound.measured_ms.max(bound.error_ms))
        };
        match figure {
            Figure::Errors => (self.starved == 0).then_some([0.0; 2]),
            Figure::Valid => Some([0.0; 2]),
            // It is no shorter than TTFT, and lag delays it by no more.
            Figure::Latency(Metric::FirstAnswer, statistic) => {
                self.error_shares(Figure::Latency(Metric::Ttft, statistic))
            }
            _ if self.is_saturated() => None,
            // Lag only ever delays the end of these.
            Figure::Latency(metric @ (Metric::Ttft | Metric::E2e), statistic) => {
                Some([share(metric, statistic), 0.0])
            }
            Figure::Latency(metric, statistic) if is_tail(statistic) => Some([share(metric, statistic), 0.0]),
            Figure::Latency(metric, statistic) => Some([share(metric, statistic); 2]),
            _ if self.starved > 0 => None,
            Figure::Throughput | Figure::Requests => Some([self.idle_share, 0.0]),
        }
    }

    fn unreliable_metrics(&self) -> Vec<&'static str> {
        let is_moved = |metric: &Metric| {
            self.is_saturated() || self.error_bounds.iter().any(|bound| bound.metric == *metric)
        };
        let mut names: Vec<&str> = Metric::ALL.into_iter().filter(is_moved).map(Metric::name).collect();
        let held_back = self.idle_share > 0.0;
        names.extend(
            (self.is_saturated() || held_back || self.starved > 0)
                .then_some(Figure::Throughput.metric_name()),
        );
        names.extend((self.starved > 0).then_some(Figure::Errors.metric_name()));
        names
    }
}

/// One shard's event loop. A stall delays only that shard's reads.
#[derive(Debug, Default)]
struct EventLoop {
    /// Microseconds watched, and of those, busy and saturated.
    watched: f64,
    busy: f64,
    saturated: f64,
    stalls: VecDeque<(Micros, Micros)>,
}

impl EventLoop {
    /// How much earlier than `stamp` a read of `record` may have arrived.
    fn delay(&self, record: &Record, stamp: Micros) -> f64 {
        let latest = self.stalls.partition_point(|(start, _)| *start <= stamp).checked_sub(1);
        // The reads that piled up are worked off just after the heartbeat has woken.
        let covers = |(start, end): &(Micros, Micros)| {
            stamp <= end.saturating_add(MILLISECOND + end.saturating_sub(*start) / 50)
        };
        (latest.map(|latest| self.stalls[latest]).filter(covers))
            .map_or(0.0, |(start, _)| stamp.saturating_sub(record.start_us.max(start)) as f64)
    }
}

#[derive(Debug, Default)]
pub struct ClientAccumulator {
    loops: BTreeMap<Option<u32>, EventLoop>,
    mean_lag_ms: Moments,
    max_lag_ms: Moments,
    send_lateness: Histogram,
    noticed_late_ms: Moments,
    starved: u64,
    /// Each metric with every delay that could have lengthened a sample taken out.
    lowest: [Histogram; 4],
    /// TPOT and ITL with every delay that could have shortened one put back.
    highest: [Histogram; 4],
}

impl ClientAccumulator {
    pub fn add_sample(&mut self, sample: &ClientSample) {
        const SHORTEST_JUDGED_US: f64 = 1e5;
        let (event_loop, length) =
            (self.loops.entry(sample.shard).or_default(), sample.at_us.saturating_sub(sample.from_us) as f64);
        // One stall makes a short sample look busy, and is accounted for as a stall.
        let never_caught_up = sample.busy >= SATURATED
            && length >= SHORTEST_JUDGED_US
            && (sample.max_late_us as f64) < length / 2.0;
        event_loop.watched += length;
        event_loop.busy += length * sample.busy;
        event_loop.saturated += length * f64::from(never_caught_up);
        event_loop.stalls.extend(&sample.stalls_us);
        event_loop.stalls.drain(..event_loop.stalls.len().saturating_sub(MOST_STALLS));
        self.mean_lag_ms.add(to_ms(sample.mean_late_us));
        self.max_lag_ms.add(to_ms(sample.max_late_us));
    }

    /// Call once the samples that cover the request have been added.
    pub fn add_request(&mut self, record: &Record) {
        self.send_lateness.add(record.send_lateness() as f64);
        self.noticed_late_ms.add(to_ms(record.noticed_late_us));
        self.starved +=
            u64::from(record.error.as_ref().is_some_and(|fault| fault.kind == FaultKind::ClientResources));
        let (Some(&first), Some(&last)) = (record.chunks_us.first(), record.chunks_us.last()) else { return };
        let event_loop = self.loops.get(&record.shard).filter(|_| !record.kernel_stamped);
        let delay = |stamp| event_loop.map_or(0.0, |event_loop| event_loop.delay(record, stamp));
        for (metric, value, stamp) in
            [(Metric::Ttft, record.ttft(), first), (Metric::E2e, record.e2e(), last)]
        {
            if let Some(value) = value {
                self.lowest[metric as usize].add(value as f64 - record.send_lateness() as f64 - delay(stamp));
            }
        }
        let mut add_span = |metric: Metric, value: f64, (earlier, later), parts: f64| {
            self.lowest[metric as usize].add(value - delay(later) / parts);
            self.highest[metric as usize].add(value + delay(earlier) / parts);
        };
        if let Some((tpot, tokens)) = record.tpot().zip(record.later_tokens()) {
            add_span(Metric::Tpot, tpot, (first, last), tokens.into());
        }
        for (earlier, later) in record.chunk_pairs() {
            add_span(Metric::Itl, later.saturating_sub(earlier) as f64, (earlier, later), 1.0);
        }
    }

    /// `measured` are the latencies of the requests that were added; it is absent while some are still to come.
    /// `unusual` are figures to judge besides the usual ones.
    pub fn summary(
        &self,
        plan: &StepPlan,
        measured: Option<&LatencyHistograms>,
        unusual: &[Figure],
    ) -> ClientSummary {
        // The worst shard stands for all: idle ones must not hide it.
        let worst_share = |part: fn(&EventLoop) -> f64| {
            let watched = self.loops.values().filter(|event_loop| event_loop.watched > 0.0);
            watched.map(|event_loop| part(event_loop) / event_loop.watched).reduce(f64::max)
        };
        let usual = Metric::ALL
            .into_iter()
            .flat_map(|metric| Statistic::USUAL.map(|usual| Figure::Latency(metric, usual)));
        let figures = usual.chain(unusual.iter().copied());
        let is_well_sampled = |bound: &ErrorBound| match bound.statistic {
            Statistic::Mean | Statistic::Percentile(..=50.0) => true,
            Statistic::Percentile(percent) => {
                measured.is_some_and(|all| all.get(bound.metric).count() / 2 >= samples_for(percent))
            }
            Statistic::Max => false,
        };
        let (error_bounds, tail_bounds) =
            figures.filter_map(|figure| self.error_bound(figure, measured?)).partition(is_well_sampled);
        let mut summary = ClientSummary {
            send_lateness_ms: Distribution::of(&self.send_lateness),
            loop_lateness_mean_ms: self.mean_lag_ms.mean(),
            loop_lateness_max_ms: self.max_lag_ms.max(),
            busy: worst_share(|event_loop| event_loop.busy),
            saturated: worst_share(|event_loop| event_loop.saturated).unwrap_or(0.0),
            starved: self.starved,
            error_bounds,
            tail_bounds,
            idle_share: 0.0,
            unreliable: Vec::new(),
        };
        // A closed loop's users send no faster than they hear answers.
        if plan.load.pattern.concurrency().is_some() {
            let within =
                summary.error_bound(Metric::E2e, Statistic::Mean).map_or(0.0, |bound| bound.error_ms);
            let idle_ms = within + self.noticed_late_ms.mean().unwrap_or(0.0);
            let e2e_ms = measured.and_then(|all| all.get(Metric::E2e).moments.mean()).map(rounded_ms);
            let share = e2e_ms.map_or(0.0, |e2e_ms| idle_ms / (e2e_ms + idle_ms - within).max(idle_ms));
            summary.idle_share =
                if idle_ms > LEAST_ERROR_MS && share > LEAST_ERROR_SHARE { share } else { 0.0 };
        }
        summary.unreliable = summary.unreliable_metrics();
        summary
    }

    fn error_bound(&self, figure: Figure, measured: &LatencyHistograms) -> Option<ErrorBound> {
        let Figure::Latency(metric, statistic) = figure else { return None };
        // Delays within a stream cancel out of the mean gap, and TPOT covers its ends.
        ((metric, statistic) != (Metric::Itl, Statistic::Mean) && metric != Metric::FirstAnswer)
            .then_some(())?;
        let ms = |histogram: &Histogram| histogram.get(statistic).map(rounded_ms);
        let measured_ms = ms(measured.get(metric))?;
        let high = if is_tail(statistic) {
            measured_ms
        } else {
            ms(&self.highest[metric as usize]).unwrap_or(measured_ms)
        };
        let error_ms = (measured_ms - ms(&self.lowest[metric as usize])?).max(high - measured_ms);
        (error_ms > LEAST_ERROR_MS && error_ms > LEAST_ERROR_SHARE * measured_ms).then_some(ErrorBound {
            metric,
            statistic,
            measured_ms,
            error_ms,
        })
    }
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
        let (mut client, mut measured) = (ClientAccumulator::default(), LatencyHistograms::default());
        client.add_sample(&ClientSample { at_us: 40_000_000, ..sample });
        for record in records {
            client.add_request(record);
            measured.add(record);
        }
        client.summary(&StepPlan::default(), Some(&measured), &[])
    }

    fn sent_late(ttft_ms: u64, late_us: Micros) -> Vec<&'static str> {
        let late = records(ttft_ms)
            .into_iter()
            .map(|record| Record { start_us: record.start_us + late_us, ..record });
        judge(&late.collect::<Vec<_>>(), ClientSample::default()).unreliable
    }

    #[test]
    fn lateness_must_pass_both_two_milliseconds_and_five_percent() {
        assert_eq!(sent_late(50, 3_000), ["ttft"]);
        assert_eq!(sent_late(50, 10_000), ["ttft", "e2e", "throughput"]);
        assert!(sent_late(5, 1_500).is_empty());
        assert!(sent_late(1000, 40_000).is_empty());
    }

    #[test]
    fn an_end_that_is_noticed_late_puts_only_throughput_in_doubt() {
        let late: Vec<Record> =
            records(50).into_iter().map(|record| Record { noticed_late_us: 10_000, ..record }).collect();
        let client = judge(&late, ClientSample::default());
        assert_eq!(
            (client.error_shares(Figure::Throughput), &client.unreliable[..]),
            (Some([0.1, 0.0]), &["throughput"][..])
        );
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
        assert!(judge(&records(50), stalls_at(30, 50)).error_bound(Metric::Ttft, Statistic::P50).is_some());
        assert!(!judge(&records(50), stalls_at(500, 900)).is_limited());
    }

    #[test]
    fn a_stall_moves_no_time_that_the_kernel_took() {
        let stalls_us =
            (0..20).map(|place| ((place * 2000 + 30) * 1000, (place * 2000 + 50) * 1000)).collect();
        let stamped: Vec<Record> =
            records(50).into_iter().map(|record| Record { kernel_stamped: true, ..record }).collect();
        assert!(!judge(&stamped, ClientSample { stalls_us, ..ClientSample::default() }).is_limited());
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
    fn a23_a_thread_that_never_catches_up_makes_everything_unreliable() {
        assert_eq!(judge(&records(50), ClientSample { busy: 1.0, ..Default::default() }).unreliable.len(), 5);
        assert!(!judge(&records(50), ClientSample { busy: 0.8, ..Default::default() }).is_limited());
    }
}
