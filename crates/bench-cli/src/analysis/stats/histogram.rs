//! Times in microseconds, kept in an HDR histogram. Every percentile of a step comes from here.

use super::moments::Moments;
use super::series::nearest_rank;
use crate::data::metric::Statistic;
use crate::data::units::{Micros, Span};

#[derive(Clone, Debug)]
pub struct Histogram {
    significant_figures: u8,
    /// Absent until there is a sample, since it takes 128 KiB and more.
    buckets: Option<hdrhistogram::Histogram<u32>>,
    /// Exact, where the buckets round.
    pub moments: Moments,
}

impl Default for Histogram {
    fn default() -> Self {
        Self::with_figures(Self::FULL_PRECISION)
    }
}

impl Histogram {
    /// Exact to the microsecond up to 32 ms, and to one part in 16,000 above.
    pub const FULL_PRECISION: u8 = 4;

    pub fn with_figures(significant_figures: u8) -> Self {
        Self { significant_figures, buckets: None, moments: Moments::default() }
    }

    pub fn count(&self) -> u64 {
        self.moments.count
    }

    pub fn add(&mut self, micros: f64) {
        self.add_times(micros, 1);
    }

    pub fn add_known(&mut self, micros: Option<Micros>) {
        if let Some(micros) = micros {
            self.add(micros as f64);
        }
    }

    pub fn add_times(&mut self, micros: f64, count: u32) {
        let micros = micros.clamp(0.0, Span::LONGEST as f64);
        if self.buckets.is_none() {
            self.buckets = hdrhistogram::Histogram::new(self.significant_figures).ok();
        }
        if self.buckets.as_mut().is_some_and(|buckets| buckets.record_n((micros + 0.5) as u64, count).is_ok())
        {
            self.moments.add_times(micros, count.into());
        }
    }

    pub fn merge(&mut self, other: &Self) {
        match (&mut self.buckets, &other.buckets) {
            (None, _) => self.clone_from(other),
            (Some(own), Some(others)) => {
                if own.add(others).is_ok() {
                    self.moments.merge(&other.moments);
                }
            }
            (Some(_), None) => {}
        }
    }

    /// The `rank`th smallest sample, counted from 1, from the middle of its bucket.
    pub fn at_rank(&self, rank: u64) -> Option<f64> {
        let buckets = self.buckets.as_ref()?;
        // Most percentiles of a small step are its last sample, which needs no walk over the buckets.
        let bucket = match rank {
            _ if rank >= buckets.len() => buckets.max(),
            1 => buckets.min(),
            _ => buckets.value_at_quantile((rank as f64 - 0.5) / buckets.len() as f64),
        };
        Some((buckets.median_equivalent(bucket) as f64).clamp(self.moments.min()?, self.moments.max()?))
    }

    /// Percentiles go by nearest rank.
    pub fn get(&self, statistic: Statistic) -> Option<f64> {
        self.get_with_misses(statistic, 0)
    }

    /// The same with `misses` further samples that are infinitely slow.
    pub fn get_with_misses(&self, statistic: Statistic, misses: u64) -> Option<f64> {
        match statistic {
            Statistic::Percentile(percent) => {
                let rank = nearest_rank(percent / 100.0, self.count().saturating_add(misses))?;
                if rank > self.count() { Some(f64::INFINITY) } else { self.at_rank(rank) }
            }
            _ if misses > 0 => Some(f64::INFINITY),
            Statistic::Mean => self.moments.mean(),
            Statistic::Max => self.moments.max(),
        }
    }

    /// Each bucket that has samples, from the lowest: its middle, and how many.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u32)> + '_ {
        let (min, max) = (self.moments.min().unwrap_or(0.0), self.moments.max().unwrap_or(0.0));
        self.buckets.iter().flat_map(move |buckets| {
            buckets.iter_recorded().map(move |bucket| {
                let middle = buckets.median_equivalent(bucket.value_iterated_to()) as f64;
                (middle.clamp(min, max), bucket.count_at_value())
            })
        })
    }
}
