//! Splits a noisy series into stretches of one level.
//!
//! Splits are added one at a time while Student's t is significant, after Bonferroni's correction for every place that
//! was tried. A stretch that leaves a level and comes back is tried too, since it would hide from a single split.

use std::ops::Range;

use statrs::distribution::{ContinuousCDF, StudentsT};

/// The part of the risk that goes to single splits; the rest is for stretches.
const SPLIT_SHARE: f64 = 0.8;
const MOST_CHANGES: usize = 50;
/// A series of this length shows its own noise well enough.
const LONG_ENOUGH: usize = 10;

pub struct Terms {
    /// The chance of any change in a series that has none.
    pub risk: f64,
    /// A smaller shift is no change, however sure.
    pub least_shift: f64,
    /// The noise of a value is never taken to have less variance.
    pub least_variance: f64,
    /// What helps out in a short series.
    pub assumed_variance: Option<f64>,
}

#[derive(Debug, Default)]
pub struct Levels {
    pub shifts: Vec<Shift>,
    /// Single values that stand out from both neighbours, and are left out.
    pub outliers: Vec<usize>,
    /// The shift in the middle of the series that would just be found. Absent where the series cannot show its noise.
    pub detectable: Option<f64>,
}

#[derive(Debug)]
pub struct Shift {
    /// The first value of the new level.
    pub at: usize,
    pub before: f64,
    pub after: f64,
    /// Half of the 95% interval of the difference.
    pub margin: f64,
    pub values_since: usize,
}

struct Search<'a> {
    terms: &'a Terms,
    /// Of the values up to each place, and of all their squares.
    sums: Vec<f64>,
    squares: f64,
    /// Where each level begins, and last the series' length.
    edges: Vec<usize>,
}

pub fn find(values: &[f64], terms: &Terms) -> Levels {
    let mut places: Vec<usize> = (0..values.len()).collect();
    let mut outliers = Vec::new();
    while places.len() >= 2 {
        let mut search = Search::new(places.iter().map(|place| values[*place] - values[0]), terms);
        search.split();
        let Some(spike) = search.spike() else {
            let mut shifts = search.shifts();
            for shift in &mut shifts {
                (shift.at, shift.before, shift.after) =
                    (places[shift.at], shift.before + values[0], shift.after + values[0]);
            }
            outliers.sort_unstable();
            return Levels { shifts, outliers, detectable: search.detectable() };
        };
        outliers.push(places.remove(spike));
    }
    Levels::default()
}

impl<'a> Search<'a> {
    fn new(values: impl Iterator<Item = f64>, terms: &'a Terms) -> Self {
        let (mut sums, mut squares) = (vec![0.0], 0.0);
        for value in values {
            sums.push(sums[sums.len() - 1] + value);
            squares += value * value;
        }
        Self { terms, edges: vec![0, sums.len() - 1], sums, squares }
    }

    fn len(&self) -> usize {
        self.sums.len() - 1
    }

    fn sum(&self, part: &Range<usize>) -> f64 {
        self.sums[part.end] - self.sums[part.start]
    }

    fn mean(&self, part: Range<usize>) -> f64 {
        self.sum(&part) / part.len() as f64
    }

    /// How much of the squared error goes if `part` of `whole` gets a level of its own.
    fn gain(&self, whole: Range<usize>, part: Range<usize>) -> f64 {
        let (all, inside) = (whole.len() as f64, part.len() as f64);
        (self.sum(&part) - self.sum(&whole) * inside / all).powi(2) * all / (inside * (all - inside))
    }

    /// The variance of a value and its distribution of t, after `more` levels that bring `gain`.
    fn noise(&self, more: usize, gain: f64) -> Option<(f64, StudentsT)> {
        let explained: f64 =
            self.edges.array_windows().map(|&[a, b]| self.sum(&(a..b)).powi(2) / (b - a) as f64).sum();
        let own = self.len().checked_sub(self.edges.len() - 1 + more)?;
        let lent = self.terms.assumed_variance.map_or(0, |_| LONG_ENOUGH.saturating_sub(self.len()));
        let error = (self.squares - explained - gain).max(0.0)
            + self.terms.assumed_variance.unwrap_or(0.0) * lent as f64;
        let freedom = (own + lent) as f64;
        Some(((error / freedom).max(self.terms.least_variance), StudentsT::new(0.0, 1.0, freedom).ok()?))
    }

    fn split_risk(&self) -> f64 {
        self.terms.risk * SPLIT_SHARE / (self.len() - 1) as f64
    }

    fn is_significant(gain: f64, noise: Option<(f64, StudentsT)>, risk: f64) -> bool {
        noise.is_some_and(|(variance, t)| gain.is_finite() && 2.0 * t.sf((gain / variance).sqrt()) < risk)
    }

    fn best_split(&self, from: usize, to: usize) -> Option<(f64, usize)> {
        (from + 1..to).map(|at| (self.gain(from..to, at..to), at)).max_by(|a, b| a.0.total_cmp(&b.0))
    }

    fn best_stretch(&self, from: usize, to: usize) -> Option<(f64, [usize; 2])> {
        let stretches = (from + 1..to).flat_map(|start| (start + 1..to).map(move |end| [start, end]));
        stretches
            .map(|[start, end]| (self.gain(from..to, start..end), [start, end]))
            .max_by(|a, b| a.0.total_cmp(&b.0))
    }

    fn split(&mut self) {
        let stretch_risk = self.terms.risk * (1.0 - SPLIT_SHARE) * 2.0 / (self.len() as f64).powi(2);
        while self.edges.len() < MOST_CHANGES {
            let levels = || self.edges.array_windows().copied();
            let split =
                levels().filter_map(|[a, b]| self.best_split(a, b)).max_by(|a, b| a.0.total_cmp(&b.0));
            let split = split
                .filter(|(gain, _)| Self::is_significant(*gain, self.noise(1, *gain), self.split_risk()));
            let added = split.map(|(_, at)| vec![at]).or_else(|| {
                let (gain, ends) = levels()
                    .filter_map(|[a, b]| self.best_stretch(a, b))
                    .max_by(|a, b| a.0.total_cmp(&b.0))?;
                Self::is_significant(gain, self.noise(1, gain), stretch_risk).then(|| ends.to_vec())
            });
            let Some(added) = added else { break };
            self.edges.extend(added);
            self.edges.sort_unstable();
        }
        // An early split was placed without knowing the later ones, which may also have made it needless.
        loop {
            for place in 1..self.edges.len() - 1 {
                let best = self.best_split(self.edges[place - 1], self.edges[place + 1]);
                self.edges[place] = best.map_or(self.edges[place], |(_, at)| at);
            }
            let gains = self.edges.array_windows().zip(1..).filter_map(|(&[from, at, to], place)| {
                let gain = self.gain(from..to, at..to);
                let is_large = (self.mean(at..to) - self.mean(from..at)).abs() >= self.terms.least_shift;
                let stands = is_large && Self::is_significant(gain, self.noise(0, 0.0), self.split_risk());
                (!stands).then_some((gain, place))
            });
            let Some((_, weakest)) = gains.min_by(|a, b| a.0.total_cmp(&b.0)) else { return };
            self.edges.remove(weakest);
        }
    }

    /// A level of one value that lies above both its neighbours, or below.
    fn spike(&self) -> Option<usize> {
        self.edges.array_windows().find_map(|&[from, at, next, to]| {
            let own = self.mean(at..next);
            (next == at + 1 && (own - self.mean(from..at)) * (own - self.mean(next..to)) > 0.0).then_some(at)
        })
    }

    fn shifts(&self) -> Vec<Shift> {
        let deviation =
            self.noise(0, 0.0).map_or(0.0, |(variance, t)| t.inverse_cdf(0.975) * variance.sqrt());
        let shift = |&[from, at, to]: &[usize; 3]| Shift {
            at,
            before: self.mean(from..at),
            after: self.mean(at..to),
            margin: deviation * (1.0 / (at - from) as f64 + 1.0 / (to - at) as f64).sqrt(),
            values_since: to - at,
        };
        self.edges.array_windows().map(shift).collect()
    }

    fn detectable(&self) -> Option<f64> {
        let ((variance, _), (_, t)) = (self.noise(0, 0.0)?, self.noise(1, 0.0)?);
        let shift =
            t.inverse_cdf(1.0 - self.split_risk() / 2.0) * (variance * 4.0 / self.len() as f64).sqrt();
        Some(shift.max(self.terms.least_shift))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(levels: &[(usize, f64)]) -> (Vec<usize>, Vec<usize>) {
        let levels = levels.iter().flat_map(|(count, level)| std::iter::repeat_n(*level, *count));
        let values: Vec<f64> =
            levels.zip(0..).map(|(level, at)| level + 0.01 * f64::from(at * at).sin()).collect();
        let terms = Terms { risk: 0.003, least_shift: 0.02, least_variance: 1e-5, assumed_variance: None };
        let levels = find(&values, &terms);
        (levels.shifts.iter().map(|shift| shift.at).collect(), levels.outliers)
    }

    #[test]
    fn stairs_a_reverted_change_and_one_odd_build_are_told_apart() {
        assert_eq!(found(&[(8, 0.0), (8, 0.1), (8, 0.2), (6, -0.1)]), (vec![8, 16, 24], vec![]));
        assert_eq!(found(&[(13, 0.0), (4, 0.1), (13, 0.0)]), (vec![13, 17], vec![]));
        assert_eq!(found(&[(9, 0.0), (1, 0.5), (10, 0.0), (10, 0.1)]), (vec![20], vec![9]));
        assert_eq!(found(&[(29, 0.0), (1, 0.1)]), (vec![29], vec![]));
    }

    #[test]
    fn a_series_too_short_to_show_its_noise_has_no_change() {
        for levels in [&[][..], &[(1, 0.0)], &[(1, 0.0), (1, 0.5)]] {
            assert_eq!(found(levels), (vec![], vec![]));
        }
    }
}
