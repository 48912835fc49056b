//! How far a candidate lies from its baselines, and how sure that is. One repeat is one sample.
//!
//! Samples are fitted by least squares, with a level for each run and, for runs that took turns, one common slope.

use statrs::distribution::{ContinuousCDF, StudentsT};

use crate::data::verdict::Verdict;

/// The one-sided chance with which a bound may be too low.
pub const BOUND_RISK: f64 = 0.05;
/// From so many baselines on, their spread replaces an assumed noise.
pub const ENOUGH_BASELINES: usize = 3;
const MOST_REPEATS_ADVISED: usize = 200;

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// A logarithm or a share, signed so that more is worse.
    pub value: f64,
    /// Its place in the order of measuring.
    pub at: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub baselines: Vec<Vec<Sample>>,
    pub candidate: Vec<Sample>,
    /// The sides took turns, so that a drift can be told from their difference.
    pub in_turns: bool,
    /// The standard deviation between runs that repeats cannot show.
    pub noise: f64,
    /// The user vouches for `noise`, so it is enough where there are no repeats.
    pub noise_is_stated: bool,
    /// The variance of the shift that counting alone causes.
    pub counting: Option<f64>,
}

#[derive(Clone, Debug)]
pub struct Estimate {
    /// Candidate less baseline.
    pub shift: f64,
    repeats: usize,
    /// Each is an account of the shift's error, and the widest holds. Empty when nothing tells the error.
    errors: Vec<Error>,
}

/// A variance, as the part that more repeats would shrink and the part that they would not.
#[derive(Clone, Copy, Debug)]
struct Error {
    shrinks: Variance,
    stays: Variance,
}

#[derive(Clone, Copy, Debug)]
struct Variance {
    size: f64,
    freedom: f64,
}

impl Variance {
    const NONE: Self = Self::known(0.0);

    const fn known(size: f64) -> Self {
        Self { size, freedom: f64::INFINITY }
    }
}

impl Error {
    /// With `growth` times the repeats. Degrees of freedom combine by Satterthwaite's rule.
    fn margin(self, risk: f64, growth: f64) -> f64 {
        /// Beyond this, t is within 1% of the normal distribution, and its inverse is slow.
        const MOST_FREEDOM: f64 = 300.0;
        let shrunk = self.shrinks.size / growth;
        let size = shrunk + self.stays.size;
        if size <= 0.0 {
            return 0.0;
        }
        let share = shrunk / size;
        let freedom = 1.0
            / (share.powi(2) / (self.shrinks.freedom * growth) + (1.0 - share).powi(2) / self.stays.freedom);
        let t = StudentsT::new(0.0, 1.0, freedom.min(MOST_FREEDOM));
        t.map_or(f64::INFINITY, |t| t.inverse_cdf(1.0 - risk) * size.sqrt())
    }
}

fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    crate::analysis::stats::mean(values).unwrap_or(0.0)
}

fn centre(samples: &[Sample]) -> Sample {
    Sample { value: mean(samples.iter().map(|s| s.value)), at: mean(samples.iter().map(|s| s.at)) }
}

/// The binomial variance of a difference in error rate, were both sides alike. Each side is `(failed, sent)`.
pub fn counting_variance([one, other]: [(f64, f64); 2]) -> Option<f64> {
    let rate = (one.0 + other.0) / (one.1 + other.1);
    Some(rate * (1.0 - rate) * (1.0 / one.1 + 1.0 / other.1)).filter(|variance| variance.is_finite())
}

/// The ratio of two sides' geometric means, with its 95% interval. `None` unless they show their noise.
pub fn ratio_of_samples(over: &[f64], under: &[f64]) -> Option<(f64, [f64; 2])> {
    let samples = |values: &[f64]| -> Option<Vec<Sample>> {
        values.iter().map(|value| (*value > 0.0).then(|| Sample { value: value.ln(), at: 0.0 })).collect()
    };
    let evidence =
        Evidence { baselines: vec![samples(under)?], candidate: samples(over)?, ..Evidence::default() };
    let estimate = evidence.estimate()?;
    let margin = estimate.margin(BOUND_RISK / 2.0)?;
    Some((estimate.shift.exp(), [-margin, margin].map(|margin| (estimate.shift + margin).exp())))
}

impl Evidence {
    /// `None` if a side has no sample.
    pub fn estimate(&self) -> Option<Estimate> {
        let baselines: Vec<&Vec<Sample>> = self.baselines.iter().filter(|run| !run.is_empty()).collect();
        if baselines.is_empty() || self.candidate.is_empty() {
            return None;
        }
        let runs = || baselines.iter().copied().chain([&self.candidate]);
        let (mut xx, mut xy, mut yy) = (0.0, 0.0, 0.0);
        for run in runs() {
            let centre = centre(run);
            for (x, y) in run.iter().map(|sample| (sample.at - centre.at, sample.value - centre.value)) {
                (xx, xy, yy) = (xx + x * x, xy + x * y, yy + y * y);
            }
        }
        let spare: usize = runs().map(|run| run.len() - 1).sum();
        let fits_drift = self.in_turns && spare > 2 && xx > 0.0;
        let slope = if fits_drift { xy / xx } else { 0.0 };
        let freedom = (spare - usize::from(fits_drift)) as f64;

        let centres: Vec<Sample> = baselines.iter().map(|run| centre(run)).collect();
        let (before, after, count) = (centre(&centres), centre(&self.candidate), centres.len() as f64);
        let apart = after.at - before.at;
        let leverage = 1.0 / self.candidate.len() as f64
            + mean(baselines.iter().map(|run| 1.0 / run.len() as f64)) / count
            + if fits_drift { apart * apart / xx } else { 0.0 };
        let within = (freedom > 0.0)
            .then(|| Variance { size: (yy - slope * xy).max(0.0) / freedom * leverage, freedom });

        let spread = centres.iter().map(|run| (run.value - before.value).powi(2)).sum::<f64>()
            / (count - 1.0).max(1.0);
        let one_more_run = 1.0 + 1.0 / count;
        let mut errors = Vec::new();
        let mut between = self.noise.powi(2);
        if centres.len() >= ENOUGH_BASELINES {
            let stays = Variance { size: spread * one_more_run, freedom: count - 1.0 };
            errors.push(Error { shrinks: Variance::NONE, stays });
        } else {
            // Two baselines cannot show that the noise is small, only that it is large.
            between = between.max(spread);
        }
        if let Some(shrinks) = within.or(self.noise_is_stated.then_some(Variance::NONE)) {
            errors.push(Error { shrinks, stays: Variance::known(between * one_more_run) });
        }
        errors.extend(
            self.counting.map(|size| Error { shrinks: Variance::known(size), stays: Variance::NONE }),
        );
        let repeats = runs().map(Vec::len).min().unwrap_or(1);
        Some(Estimate { shift: after.value - before.value - slope * apart, repeats, errors })
    }
}

impl Estimate {
    pub fn moved_by(&self, change: f64) -> Self {
        Self { shift: self.shift + change, ..self.clone() }
    }

    /// What the shift exceeds its true value by with a chance of `risk`. `None` when nothing tells.
    pub fn margin(&self, risk: f64) -> Option<f64> {
        self.margin_with(risk, 1.0)
    }

    fn margin_with(&self, risk: f64, growth: f64) -> Option<f64> {
        self.errors.iter().map(|error| error.margin(risk, growth)).reduce(f64::max)
    }

    /// `alarm_risk` is this check's part of the chance of a false failure.
    pub fn verdict(&self, limit: f64, alarm_risk: f64) -> Verdict {
        self.verdict_with(limit, alarm_risk, 1.0)
    }

    fn verdict_with(&self, limit: f64, alarm_risk: f64, growth: f64) -> Verdict {
        let margin = |risk| self.margin_with(risk, growth).unwrap_or(f64::INFINITY);
        if self.shift > limit && self.shift > margin(alarm_risk) {
            Verdict::Fail
        } else if self.shift + margin(BOUND_RISK) <= limit {
            Verdict::Pass
        } else {
            Verdict::Inconclusive
        }
    }

    /// The repeats a side that would give a verdict if shift and noise stayed as they are; `None` if no
    /// reasonable number would.
    pub fn repeats_to_settle(&self, limit: f64, alarm_risk: f64) -> Option<usize> {
        (self.repeats + 1..=MOST_REPEATS_ADVISED).find(|repeats| {
            self.verdict_with(limit, alarm_risk, *repeats as f64 / self.repeats as f64)
                != Verdict::Inconclusive
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(values: &[f64], places: &[u8]) -> Vec<Sample> {
        values.iter().zip(places).map(|(value, at)| Sample { value: *value, at: f64::from(*at) }).collect()
    }

    fn two_runs(baseline: &[f64], candidate: &[f64]) -> Evidence {
        let (baseline, candidate) =
            (samples(baseline, &[1, 2, 5, 6, 9]), samples(candidate, &[0, 3, 4, 7, 8]));
        Evidence { baselines: vec![baseline], candidate, ..Evidence::default() }
    }

    #[test]
    fn without_drift_or_noise_it_is_students_interval() {
        let estimate = two_runs(&[1., 2., 3., 4., 5.], &[3., 4., 5., 6., 7.]).estimate().unwrap();
        // The standard error is 1, and tables give 1.860 and 3.833 for eight degrees of freedom.
        assert_eq!(estimate.shift, 2.0);
        assert!((estimate.margin(0.05).unwrap() - 1.860).abs() < 1e-3);
        assert!((estimate.margin(0.0025).unwrap() - 3.833).abs() < 1e-3);
    }

    #[test]
    fn a_steady_drift_is_taken_out_exactly() {
        let drifting = two_runs(&[1., 2., 5., 6., 9.], &[0.5, 3.5, 4.5, 7.5, 8.5]);
        let estimate = Evidence { in_turns: true, ..drifting }.estimate().unwrap();
        assert!((estimate.shift - 0.5).abs() < 1e-9 && estimate.margin(0.05).unwrap() < 1e-6);
    }

    #[test]
    fn one_repeat_decides_nothing_unless_the_noise_is_stated() {
        let single = Evidence { noise: 0.01, ..two_runs(&[0.0], &[0.5]) };
        assert_eq!(single.estimate().unwrap().verdict(0.05, 0.01), Verdict::Inconclusive);
        let stated = Evidence { noise_is_stated: true, ..single };
        assert_eq!(stated.estimate().unwrap().verdict(0.05, 0.01), Verdict::Fail);
    }

    #[test]
    fn a_shift_within_the_spread_of_the_baselines_does_not_fail() {
        let steady = |level: f64| samples(&[level; 5], &[0, 1, 2, 3, 4]);
        let verdict = |levels: &[f64]| {
            let baselines = levels.iter().copied().map(steady).collect();
            let evidence = Evidence { baselines, candidate: steady(0.1), ..Evidence::default() };
            evidence.estimate().unwrap().verdict(0.05, 0.0025)
        };
        assert_eq!(verdict(&[-0.002, 0.0, 0.002]), Verdict::Fail);
        assert_eq!(verdict(&[-0.08, 0.0, 0.08]), Verdict::Inconclusive);
        assert_eq!(verdict(&[-0.08, 0.08]), Verdict::Inconclusive);
    }

    #[test]
    fn repeats_are_advised_only_where_they_can_help() {
        let noisy = two_runs(&[-0.1, -0.05, 0.0, 0.05, 0.1], &[0.1, 0.05, 0.0, -0.05, -0.1]);
        assert_eq!(noisy.estimate().unwrap().repeats_to_settle(0.05, 0.0025), Some(15));
        assert_eq!(
            Evidence { noise: 0.03, ..noisy }.estimate().unwrap().repeats_to_settle(0.05, 0.0025),
            None
        );
    }
}
