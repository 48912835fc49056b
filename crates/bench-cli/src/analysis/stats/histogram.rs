//! Times in microseconds, kept in an HDR histogram. Every percentile of a step comes from here.

use std::sync::OnceLock;

use itertools::Itertools;

use super::moments::Moments;
use super::series::nearest_rank;
use crate::data::metric::Statistic;
use crate::data::units::{Micros, Span};

type Buckets = hdrhistogram::Histogram<u32>;

#[derive(Clone, Debug)]
pub struct Histogram {
    significant_figures: u8,
    /// The samples themselves, while they take less room and time than the buckets' 128 KiB and more.
    few: Vec<u64>,
    buckets: Option<Buckets>,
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
    /// The most that the buckets can have.
    const MOST_FIGURES: u8 = 5;

    pub fn with_figures(significant_figures: u8) -> Self {
        Self { significant_figures, few: Vec::new(), buckets: None, moments: Moments::default() }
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
        self.record((micros + 0.5) as u64, count);
        self.moments.add_times(micros, count.into());
    }

    fn record(&mut self, value: u64, count: u32) {
        if self.buckets.is_none()
            && self.few.len() + count as usize <= 10_usize.pow(self.significant_figures.into())
        {
            return self.few.extend(std::iter::repeat_n(value, count as usize));
        }
        // It grows as needed, so no value is out of its range.
        let _ = self.spread_out().record_n(value, count);
    }

    fn spread_out(&mut self) -> &mut Buckets {
        let scale = self.scale();
        let buckets = self.buckets.get_or_insert_with(|| scale.clone());
        std::mem::take(&mut self.few).into_iter().for_each(|value| *buckets += value);
        buckets
    }

    /// Empty buckets of its precision, which say how a sample is rounded.
    fn scale(&self) -> &'static Buckets {
        static SCALES: [OnceLock<Buckets>; Histogram::MOST_FIGURES as usize + 1] =
            [const { OnceLock::new() }; _];
        let figures = self.significant_figures.min(Self::MOST_FIGURES);
        SCALES[usize::from(figures)]
            .get_or_init(|| Buckets::new(figures).expect("up to five figures are allowed"))
    }

    pub fn merge(&mut self, other: &Self) {
        if self.count() == 0 {
            return self.clone_from(other);
        }
        if let Some(others) = &other.buckets {
            let _ = self.spread_out().add(others);
        }
        other.few.iter().for_each(|value| self.record(*value, 1));
        self.moments.merge(&other.moments);
    }

    fn middle(&self, value: u64) -> Option<f64> {
        Some((self.scale().median_equivalent(value) as f64).clamp(self.moments.min()?, self.moments.max()?))
    }

    /// The `rank`th smallest sample, counted from 1, from the middle of its bucket.
    pub fn at_rank(&self, rank: u64) -> Option<f64> {
        self.middle(match &self.buckets {
            Some(buckets) => buckets.value_at_quantile(((rank as f64 - 0.5) / buckets.len() as f64).min(1.0)),
            None => {
                let place = (rank.max(1) as usize).min(self.few.len()).checked_sub(1)?;
                *self.few.clone().select_nth_unstable(place).1
            }
        })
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
        let many = self.buckets.iter().flat_map(Buckets::iter_recorded);
        let many = many.map(|bucket| (bucket.count_at_value(), bucket.value_iterated_to()));
        let few = self.few.iter().map(|value| self.scale().highest_equivalent(*value)).sorted_unstable();
        let all = many.chain(few.dedup_with_count().map(|(count, value)| (count as u32, value)));
        all.filter_map(|(count, value)| Some((self.middle(value)?, count)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn few_samples_give_what_their_buckets_would(values in proptest::collection::vec(0..1_u32 << 30, 1..150), figures in 2..=4_u8) {
            let mut halves = [(); 2].map(|()| Histogram::with_figures(figures));
            values.iter().enumerate().for_each(|(place, value)| halves[place % 2].add((*value >> (place % 24)).into()));
            let [mut few, other] = halves;
            few.merge(&other);
            let mut spread = few.clone();
            spread.spread_out();
            assert!(few.buckets().eq(spread.buckets()) && few.count() == values.len() as u64);
            assert!((1..=few.count()).step_by(7).all(|rank| few.at_rank(rank) == spread.at_rank(rank)));
        }
    }
}
