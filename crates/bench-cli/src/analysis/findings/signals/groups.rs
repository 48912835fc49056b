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
    pub slow_share: f64,
    /// The count of the smaller group.
    pub smaller: usize,
}

impl Groups {
    /// Absent unless two tight groups of `fewest` or more lie that far apart.
    pub fn of(times_ms: &[f64], fewest: usize, apart: Size) -> Option<Self> {
        let sorted = times_ms.those(|ms| ms > 0.0).into_iter().sorted_by(f64::total_cmp).collect_vec();
        let valley = |at: usize| (sorted[at] / sorted[at - 1]).ln();
        let at = highest(fewest.max(1)..=sorted.len().checked_sub(fewest.max(1))?, |at| valley(*at))?;
        let (fast, slow) = sorted.split_at(at);
        let [fast_ms, slow_ms] = [fast, slow].map(|group| group[(group.len() - 1) / 2]);
        let room = VALLEY * (slow_ms / fast_ms).ln();
        let edge = |own: &[f64]| (QUICK * own.len() as f64) as usize;
        let width = |own: &[f64]| (own[own.len() - 1 - edge(own)] / own[edge(own)]).ln();
        let (slow_share, smaller) = (slow.len() as f64 / sorted.len() as f64, fast.len().min(slow.len()));
        let groups = Self { fast_ms, slow_ms, boundary_ms: slow[0], slow_share, smaller };
        let are_apart = slow_ms >= apart.over(fast_ms) && valley(at) >= room;
        (are_apart && width(fast).max(width(slow)) <= room).then_some(groups)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_tight_groups_are_found_and_a_wide_scatter_is_none() {
        let groups = |times: &[f64]| Groups::of(times, 2, Size::factor(NOTABLE));
        let two = groups(&[10.0, 31.0, 10.5, 9.8, 30.0, 10.1]).unwrap();
        assert_eq!((two.smaller, two.boundary_ms), (2, 30.0));
        assert!(groups(&[10.0, 13.0, 17.0, 22.0, 29.0, 38.0]).is_none() && groups(&[10.0]).is_none());
        assert!(groups(&[10., 10., 10., 10., 90.]).is_none() && groups(&[0.06, 0.06, 0.2, 0.2]).is_none());
    }
}
