//! Whether times that should be alike fall into a fast and a slow group.

use crate::analysis::findings::prelude::*;

/// Of the distance between the groups, this much must be empty, and each group's middle may cover no more.
const VALLEY: f64 = 0.4;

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
    /// Absent unless two tight groups of `fewest` or more lie that far apart.
    pub fn of(times_ms: &[f64], fewest: usize, apart: Size) -> Option<Self> {
        let sorted = times_ms.iter().copied().filter(|ms| *ms > 0.0).sorted_by(f64::total_cmp).collect_vec();
        let valley = |at: usize| (sorted[at] / sorted[at - 1]).ln();
        let places = fewest.max(1)..=sorted.len().checked_sub(fewest.max(1))?;
        let at = places.max_by(|a, b| valley(*a).total_cmp(&valley(*b)))?;
        let (fast, slow) = sorted.split_at(at);
        let [fast_ms, slow_ms] = [fast, slow].map(|group| group[(group.len() - 1) / 2]);
        let room = VALLEY * (slow_ms / fast_ms).ln();
        let is_tight = |group: &[f64]| {
            let edge = (QUICK * group.len() as f64) as usize;
            (group[group.len() - 1 - edge] / group[edge]).ln() <= room
        };
        let groups = Self { fast_ms, slow_ms, boundary_ms: slow[0], fast: fast.len(), slow: slow.len() };
        (slow_ms >= apart.over(fast_ms) && valley(at) >= room && is_tight(fast) && is_tight(slow))
            .then_some(groups)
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
        let groups = |times: &[f64]| {
            Groups::of(times, 2, Size::factor(NOTABLE)).map(|own| (own.fast, own.boundary_ms))
        };
        assert_eq!(groups(&[10.0, 31.0, 10.5, 9.8, 30.0, 10.1]), Some((4, 30.0)));
        for times in [
            &[10.0, 13.0, 17.0, 22.0, 29.0, 38.0][..],
            &[10.0, 10.0, 10.0, 10.0, 90.0],
            &[10.0],
            &[0.06, 0.06, 0.2, 0.2],
        ] {
            assert_eq!(groups(times), None, "{times:?}");
        }
    }
}
