//! Whether times that should be alike fall into a fast and a slow group.

use crate::analysis::stats::{median, quantile};

/// Of the distance between the groups, so much must be empty, and each group's middle half may cover so much.
const LEAST_VALLEY: f64 = 0.4;
const MOST_SPREAD: f64 = 0.35;

#[derive(Clone, Copy, Debug)]
pub struct Groups {
    /// Each group's median.
    pub fast_ms: f64,
    pub slow_ms: f64,
    /// The quickest of the slow group.
    pub boundary_ms: f64,
    pub fast: usize,
    pub slow: usize,
}

impl Groups {
    /// Absent unless two tight groups of `fewest` or more lie `least_ratio` apart.
    pub fn of(times_ms: &[f64], fewest: usize, least_ratio: f64) -> Option<Self> {
        let mut sorted: Vec<f64> = times_ms.iter().copied().filter(|ms| *ms > 0.0).collect();
        sorted.sort_by(f64::total_cmp);
        let valley = |at: usize| (sorted[at] / sorted[at - 1]).ln();
        let places = fewest.max(1)..=sorted.len().checked_sub(fewest.max(1))?;
        let at = places.max_by(|a, b| valley(*a).total_cmp(&valley(*b)))?;
        let (fast, slow) = sorted.split_at(at);
        let (fast_ms, slow_ms) = (median(fast.iter().copied())?, median(slow.iter().copied())?);
        let distance = (slow_ms / fast_ms).ln();
        let is_tight = |group: &[f64]| {
            let [low, high] = [0.25, 0.75].map(|share| quantile(group.iter().copied(), share).unwrap_or(1.0));
            (high / low).ln() <= MOST_SPREAD * distance
        };
        (distance >= least_ratio.ln()
            && valley(at) >= LEAST_VALLEY * distance
            && is_tight(fast)
            && is_tight(slow))
        .then_some(Self { fast_ms, slow_ms, boundary_ms: slow[0], fast: fast.len(), slow: slow.len() })
    }

    pub fn ratio(&self) -> f64 {
        self.slow_ms / self.fast_ms
    }

    pub fn slow_share(&self) -> f64 {
        self.slow as f64 / (self.fast + self.slow) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_tight_groups_are_found_and_a_wide_scatter_is_none() {
        let groups = Groups::of(&[10.0, 31.0, 10.5, 9.8, 30.0, 10.1], 2, 1.3).unwrap();
        assert_eq!((groups.fast, groups.slow, groups.boundary_ms), (4, 2, 30.0));
        assert!(Groups::of(&[10.0, 13.0, 17.0, 22.0, 29.0, 38.0], 2, 1.3).is_none());
        assert!(Groups::of(&[10.0, 10.0, 10.0, 10.0, 10.0, 90.0], 2, 1.3).is_none());
        assert!(Groups::of(&[10.0], 2, 1.3).is_none());
    }
}
