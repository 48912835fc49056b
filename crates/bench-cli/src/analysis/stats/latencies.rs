//! The latencies of a set of requests, and the figures that sum them up.

use schemars::JsonSchema;
use serde::Serialize;

use super::histogram::Histogram;
use super::unfinished::{Longest, Unfinished, with_lower_bounds};
use crate::data::metric::{Metric, Statistic};
use crate::data::record::Record;

/// A time in milliseconds. Only a file of vLLM's leaves a figure null.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Distribution {
    /// The number of samples.
    pub count: u64,
    /// Their mean.
    pub mean: f64,
    /// The smallest.
    #[schemars(with = "Option<f64>")]
    pub min: f64,
    /// The median, by nearest rank.
    #[schemars(with = "Option<f64>")]
    pub p50: f64,
    /// The 90th percentile.
    #[schemars(with = "Option<f64>")]
    pub p90: f64,
    /// The 95th percentile.
    #[schemars(with = "Option<f64>")]
    pub p95: f64,
    /// The 99th percentile.
    #[schemars(with = "Option<f64>")]
    pub p99: f64,
    /// The largest.
    #[schemars(with = "Option<f64>")]
    pub max: f64,
}

#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct Latencies {
    /// Time to first token, from a request's planned start. Null without streaming.
    pub ttft_ms: Option<Distribution>,
    /// Each request's mean time for an output token after its first chunk.
    pub tpot_ms: Option<Distribution>,
    /// The gaps between chunks of output, of all requests together.
    pub itl_ms: Option<Distribution>,
    /// The time from a request's planned start to its last output.
    pub e2e_ms: Option<Distribution>,
    /// The time to the first output that is not reasoning.
    pub first_answer_ms: Option<Distribution>,
}

/// To a tenth of a microsecond.
pub fn rounded_ms(micros: f64) -> f64 {
    (micros * 10.0).round() / 1e4
}

impl Distribution {
    /// A figure that another tool's file lacks. `get` gives none for it, and JSON `null`.
    pub const UNSTATED: f64 = f64::NAN;

    /// `None` without samples.
    pub fn of(histogram: &Histogram) -> Option<Self> {
        Self::with(histogram, |statistic| histogram.get(statistic))
    }

    /// The count and the minimum are the histogram's, and the rest come from `value`.
    fn with(histogram: &Histogram, value: impl Fn(Statistic) -> Option<f64>) -> Option<Self> {
        let min = rounded_ms(histogram.moments.min()?);
        let [mean, p50, p90, p95, p99, max] = Statistic::USUAL.map(|usual| value(usual).map(rounded_ms));
        Some(Self {
            count: histogram.count(),
            mean: mean?,
            min,
            p50: p50?,
            p90: p90?,
            p95: p95?,
            p99: p99?,
            max: max?,
        })
    }

    /// Absent for a percentile that is not among the usual ones.
    pub fn get(&self, statistic: Statistic) -> Option<f64> {
        let values = [self.mean, self.p50, self.p90, self.p95, self.p99, self.max];
        Statistic::USUAL
            .iter()
            .position(|usual| *usual == statistic)
            .map(|place| values[place])
            .filter(|ms| ms.is_finite())
    }
}

impl Latencies {
    pub fn get(&self, metric: Metric) -> Option<Distribution> {
        [self.ttft_ms, self.tpot_ms, self.itl_ms, self.e2e_ms, self.first_answer_ms][metric as usize]
    }

    pub fn named(&self) -> [(&'static str, Option<Distribution>); 4] {
        Metric::ALL.map(|metric| (metric.name(), self.get(metric)))
    }
}

/// What one request adds to a latency, in microseconds: one sample or none, and for ITL one a gap.
pub fn samples_of(record: &Record, metric: Metric) -> impl Iterator<Item = f64> + '_ {
    let single = match metric {
        Metric::Ttft => record.ttft().map(|micros| micros as f64),
        Metric::Tpot => record.tpot(),
        Metric::E2e => record.e2e().map(|micros| micros as f64),
        Metric::FirstAnswer => record.first_answer().map(|micros| micros as f64),
        Metric::Itl => None,
    };
    let gaps = (metric == Metric::Itl).then(|| record.gaps().map(|gap| gap as f64));
    single.into_iter().chain(gaps.into_iter().flatten())
}

#[derive(Clone, Debug, Default)]
pub struct LatencyHistograms {
    finished: [Histogram; 5],
    /// No more than were in flight when the step ended.
    pub unfinished: Vec<Unfinished>,
    /// The longest that a successful stream stayed open after its last text.
    pub longest_tail: f64,
}

impl LatencyHistograms {
    pub fn with_figures(significant_figures: u8) -> Self {
        Self {
            finished: Metric::EVERY.map(|_| Histogram::with_figures(significant_figures)),
            ..Self::default()
        }
    }

    /// The true samples, without the lower bounds.
    pub fn get(&self, metric: Metric) -> &Histogram {
        &self.finished[metric as usize]
    }

    /// The stuck requests, and the other unfinished ones.
    pub fn split_unfinished(&self, longest: Option<&Longest>) -> (Vec<Unfinished>, Vec<Unfinished>) {
        self.unfinished.iter().partition(|request| longest.is_some_and(|longest| request.is_stuck(longest)))
    }

    /// In microseconds, with the lower bounds.
    pub fn value(&self, metric: Metric, statistic: Statistic) -> Option<f64> {
        let lower_bounds = self
            .unfinished
            .iter()
            .filter_map(|request| request.lower_bound(metric, statistic, self.longest_tail));
        with_lower_bounds(self.get(metric), lower_bounds, statistic, 0)
    }

    pub fn add(&mut self, record: &Record) {
        for (metric, histogram) in Metric::EVERY.into_iter().zip(&mut self.finished) {
            samples_of(record, metric).for_each(|sample| histogram.add(sample));
        }
        self.unfinished.extend(Unfinished::of(record));
        if let Some(last) = record.chunks_us.last().filter(|_| record.is_ok()) {
            self.longest_tail = self.longest_tail.max(record.end_us.saturating_sub(*last) as f64);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.finished.iter_mut().zip(&other.finished).for_each(|(own, others)| own.merge(others));
        self.unfinished.extend(&other.unfinished);
        self.longest_tail = self.longest_tail.max(other.longest_tail);
    }

    pub fn summary(&self) -> Latencies {
        let [ttft_ms, tpot_ms, itl_ms, e2e_ms, first_answer_ms] = Metric::EVERY
            .map(|metric| Distribution::with(self.get(metric), |statistic| self.value(metric, statistic)));
        Latencies { ttft_ms, tpot_ms, itl_ms, e2e_ms, first_answer_ms }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn distribution(micros: impl IntoIterator<Item = u64>) -> Option<Distribution> {
        let mut histogram = Histogram::default();
        micros.into_iter().for_each(|micros| histogram.add(micros as f64));
        Distribution::of(&histogram)
    }

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let spread = distribution((1..=100).map(|tenth| tenth * 100)).unwrap();
        assert_eq!(
            (spread.min, spread.p50, spread.p90, spread.p99, spread.max, spread.mean),
            (0.1, 5.0, 9.0, 9.9, 10.0, 5.05)
        );
        assert_eq!(distribution([]), None);
    }

    #[test]
    fn a_tenth_of_a_millisecond_shows_at_one_second() {
        let median = distribution([0, 1_000_100, 2_000_000]).unwrap().p50;
        assert!((median - 1000.1).abs() < 0.05, "{median}");
    }
}
