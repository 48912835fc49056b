//! A distribution of times, summarised in milliseconds.

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::data::metric::Statistic;
use crate::data::units::{Micros, Span};

/// Exact to the microsecond up to 32 ms, and to one part in 16,000 above.
const SIGNIFICANT_FIGURES: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Distribution {
    pub count: u64,
    pub mean: f64,
    pub min: f64,
    pub p50: f64,
    pub p90: f64,
    pub p95: f64,
    pub p99: f64,
    pub max: f64,
}

impl Distribution {
    /// Absent for a percentile that is not among the usual ones.
    pub fn get(&self, statistic: Statistic) -> Option<f64> {
        let values = [self.mean, self.p50, self.p90, self.p95, self.p99, self.max];
        Statistic::USUAL.iter().position(|usual| *usual == statistic).map(|place| values[place])
    }

    /// `None` without samples: a missing figure is never zero.
    pub fn of(micros: impl IntoIterator<Item = f64>) -> Option<Self> {
        // Ranking so few is quicker than walking a histogram's buckets.
        const FEW: usize = 2048;
        let mut samples = micros.into_iter().map(|sample| sample.clamp(0.0, Span::LONGEST as f64)).peekable();
        samples.peek()?;
        let mut histogram = Histogram::<u32>::new(SIGNIFICANT_FIGURES).ok()?;
        let mut few = Vec::new();
        let (mut sum, mut min, mut max) = (0.0, f64::MAX, 0.0_f64);
        for sample in samples {
            few.push(sample.round());
            if few.len() > FEW || !histogram.is_empty() {
                few.drain(..).try_for_each(|sample| histogram.record(sample as u64)).ok()?;
            }
            (sum, min, max) = (sum + sample, min.min(sample), max.max(sample));
        }
        let count = histogram.len() + few.len() as u64;
        let ms = |micros: f64| (micros * 10.0).round() / 1e4;
        // By nearest rank, from the middle of the bucket.
        let ranked = |q| {
            super::quantile(few.iter().copied(), q)
                .map_or_else(|| histogram.value_at_quantile(q), |at| at as u64)
        };
        let percentile = |q| ms((histogram.median_equivalent(ranked(q)) as f64).clamp(min, max));
        let [p50, p90, p95, p99] = [0.5, 0.9, 0.95, 0.99].map(percentile);
        Some(Self { count, mean: ms(sum / count as f64), min: ms(min), p50, p90, p95, p99, max: ms(max) })
    }

    pub fn of_micros(micros: impl IntoIterator<Item = Micros>) -> Option<Self> {
        Self::of(micros.into_iter().map(|micros| micros as f64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let spread = Distribution::of_micros((1..=100).map(|tenth| tenth * 100)).unwrap();
        assert_eq!(
            (spread.min, spread.p50, spread.p90, spread.p99, spread.max, spread.mean),
            (0.1, 5.0, 9.0, 9.9, 10.0, 5.05)
        );
        assert_eq!(Distribution::of([]), None);
    }

    #[test]
    fn a_tenth_of_a_millisecond_shows_at_one_second() {
        let median = Distribution::of_micros([0, 1_000_100, 2_000_000]).unwrap().p50;
        assert!((median - 1000.1).abs() < 0.05, "{median}");
    }
}
