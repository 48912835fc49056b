//! How far a candidate lies from its baselines, and how sure that is. One repeat is one sample.
//!
//! Samples are fitted by least squares, with a level for each run and, for runs that took turns, one common slope.

use statrs::distribution::{ChiSquared, ContinuousCDF, StudentsT};

use crate::data::verdict::Verdict;

/// The one-sided chance with which a bound may be too low.
pub const BOUND_RISK: f64 = 0.05;
/// The noise between restarts of one server on one machine. `--noise` replaces it.
pub const USUAL_NOISE: f64 = 0.01;
/// The same on a shared machine. A gate that cannot know which it is on must not fail an equal build there.
pub const SHARED_MACHINE_NOISE: f64 = 0.03;
/// The chance that it does, over all figures. With that of the repeats' noise it stays under one in twenty.
const SHARED_MACHINE_ALARMS: f64 = 0.045;
/// An assumed noise weighs as much as so many baselines. With less, a second baseline would catch fewer regressions.
const ASSUMPTION_WEIGHT: f64 = 4.0;
/// Baselines that spread more than an assumption allows with this chance overrule it.
const OVERRULING_CHANCE: f64 = 0.01;
/// From so many baselines on, their spread shows the noise without any repeats.
const ENOUGH_BASELINES: usize = 3;
const MOST_REPEATS_ADVISED: usize = 200;

#[derive(Clone, Copy, Debug)]
pub struct Repeat {
    /// A logarithm or a share, signed so that more is worse.
    pub value: f64,
    /// Its place in the order of measuring.
    pub at: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub baselines: Vec<Vec<Repeat>>,
    pub candidate: Vec<Repeat>,
    /// The sides took turns, so that a drift can be told from their difference.
    pub in_turns: bool,
    pub noise: Noise,
    /// The variance of the shift that counting alone causes.
    pub counting: Option<f64>,
}

/// What is taken for the standard deviation between runs, which repeats cannot show.
#[derive(Clone, Copy, Debug)]
pub enum Noise {
    /// The user vouches for it, so it is enough where there are no repeats.
    Stated(f64),
    Unstated(f64),
    /// The usual one, but a failure must stand on a shared machine too. A run's noise strikes all its loads
    /// alike, so the false alarms are split among so many figures, and not among all checks.
    Unknown {
        figures: usize,
    },
}

impl Default for Noise {
    fn default() -> Self {
        Self::Unstated(0.0)
    }
}

impl Noise {
    pub fn size(self) -> f64 {
        match self {
            Self::Stated(size) | Self::Unstated(size) => size,
            Self::Unknown { .. } => USUAL_NOISE,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Estimate {
    /// Candidate less baseline.
    pub shift: f64,
    repeats: usize,
    /// Each is an account of the shift's error, and the widest holds. Empty when nothing tells the error.
    errors: Vec<Error>,
    /// Where the noise is unknown: how far a shared machine could set equal runs apart, and the repeats' own error.
    on_shared_machine: Option<(f64, Error)>,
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

/// How the baselines' means scatter.
struct Spread {
    variance: f64,
    freedom: f64,
    /// The part of the variance that the repeats within each run account for.
    of_repeats: f64,
}

impl Spread {
    /// The variance between runs, as an assumed noise and the baselines tell it together. `None` if they overrule it.
    fn pooled_with(&self, noise: f64) -> Option<Variance> {
        let Ok(chance) = ChiSquared::new(self.freedom) else { return Some(Variance::known(noise * noise)) };
        let is_overruled = self.variance > 0.0
            && chance.sf(self.freedom * self.variance / (noise * noise + self.of_repeats))
                < OVERRULING_CHANCE;
        let (measured, weight) =
            ((self.variance - self.of_repeats).max(0.0), ASSUMPTION_WEIGHT + self.freedom);
        (!is_overruled).then_some(Variance {
            size: (ASSUMPTION_WEIGHT * noise * noise + self.freedom * measured) / weight,
            // Only the measured part is uncertain.
            freedom: weight * weight / self.freedom,
        })
    }

    /// Two baselines tell too little of their own error, and are taken at their word.
    fn alone(&self) -> Variance {
        let has_enough = self.freedom + 1.0 >= ENOUGH_BASELINES as f64;
        Variance { size: self.variance, freedom: if has_enough { self.freedom } else { f64::INFINITY } }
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

fn centre(samples: &[Repeat]) -> Repeat {
    Repeat { value: mean(samples.iter().map(|s| s.value)), at: mean(samples.iter().map(|s| s.at)) }
}

/// The binomial variance of a difference in error rate, were both sides alike. Each side is `(failed, sent)`.
pub fn counting_variance([one, other]: [(f64, f64); 2]) -> Option<f64> {
    let rate = (one.0 + other.0) / (one.1 + other.1);
    Some(rate * (1.0 - rate) * (1.0 / one.1 + 1.0 / other.1)).filter(|variance| variance.is_finite())
}

/// The ratio of two sides' geometric means, with its 95% interval. `None` unless they show their noise.
pub fn ratio_of_samples(over: &[f64], under: &[f64]) -> Option<(f64, [f64; 2])> {
    let samples = |values: &[f64]| -> Option<Vec<Repeat>> {
        values.iter().map(|value| (*value > 0.0).then(|| Repeat { value: value.ln(), at: 0.0 })).collect()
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
        let baselines: Vec<&Vec<Repeat>> = self.baselines.iter().filter(|run| !run.is_empty()).collect();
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

        let centres: Vec<Repeat> = baselines.iter().map(|run| centre(run)).collect();
        let (before, after, count) = (centre(&centres), centre(&self.candidate), centres.len() as f64);
        let apart = after.at - before.at;
        let leverage = 1.0 / self.candidate.len() as f64
            + mean(baselines.iter().map(|run| 1.0 / run.len() as f64)) / count
            + if fits_drift { apart * apart / xx } else { 0.0 };
        let within = (freedom > 0.0)
            .then(|| Variance { size: (yy - slope * xy).max(0.0) / freedom * leverage, freedom });

        let one_more_run = 1.0 + 1.0 / count;
        let spread = Spread {
            variance: centres.iter().map(|run| (run.value - before.value).powi(2)).sum::<f64>()
                / (count - 1.0).max(1.0),
            freedom: count - 1.0,
            of_repeats: within.map_or(0.0, |within| within.size).max(self.counting.unwrap_or(0.0))
                / one_more_run,
        };
        let of_shift = |between: Variance| Variance { size: between.size * one_more_run, ..between };
        let stays = of_shift(spread.pooled_with(self.noise.size()).unwrap_or_else(|| spread.alone()));
        let needs_no_repeats = matches!(self.noise, Noise::Stated(_)) || centres.len() >= ENOUGH_BASELINES;
        let shrinks = within.or(needs_no_repeats.then_some(Variance::NONE));
        let counting =
            self.counting.map(|size| Error { shrinks: Variance::known(size), stays: Variance::NONE });
        let errors = shrinks.map(|shrinks| Error { shrinks, stays }).into_iter().chain(counting).collect();
        let on_shared_machine = match (self.noise, shrinks, spread.pooled_with(SHARED_MACHINE_NOISE)) {
            (Noise::Unknown { figures }, Some(shrinks), Some(between)) => {
                let risk = SHARED_MACHINE_ALARMS / figures.max(1) as f64;
                let between = Error { shrinks: Variance::NONE, stays: of_shift(between) };
                Some((between.margin(risk, 1.0), Error { shrinks, stays: Variance::NONE }))
            }
            _ => None,
        };
        let repeats = runs().map(Vec::len).min().unwrap_or(1);
        Some(Estimate {
            shift: after.value - before.value - slope * apart,
            repeats,
            errors,
            on_shared_machine,
        })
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
        let by_chance = || match self.on_shared_machine {
            Some((between_runs, repeats)) => between_runs.hypot(repeats.margin(alarm_risk, growth)),
            None => margin(alarm_risk),
        };
        if self.shift > limit && self.shift > by_chance() {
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

    fn samples(values: &[f64], places: &[u8]) -> Vec<Repeat> {
        values.iter().zip(places).map(|(value, at)| Repeat { value: *value, at: f64::from(*at) }).collect()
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
        let single = Evidence { noise: Noise::Unstated(0.01), ..two_runs(&[0.0], &[0.5]) };
        assert_eq!(single.estimate().unwrap().verdict(0.05, 0.01), Verdict::Inconclusive);
        let stated = Evidence { noise: Noise::Stated(0.01), ..single };
        assert_eq!(stated.estimate().unwrap().verdict(0.05, 0.01), Verdict::Fail);
    }

    #[test]
    fn a_shift_within_the_spread_of_the_baselines_does_not_fail() {
        let steady = |level: f64| samples(&[level; 5], &[0, 1, 2, 3, 4]);
        let verdict = |levels: &[f64]| {
            let baselines = levels.iter().copied().map(steady).collect();
            let noise = Noise::Unknown { figures: 3 };
            let evidence = Evidence { baselines, candidate: steady(0.1), noise, ..Evidence::default() };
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
            Evidence { noise: Noise::Stated(0.03), ..noisy }
                .estimate()
                .unwrap()
                .repeats_to_settle(0.05, 0.0025),
            None
        );
    }
}
