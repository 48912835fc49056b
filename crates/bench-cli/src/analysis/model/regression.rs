//! Least squares with Huber's weights, so that a few wild observations move nothing far.

use nalgebra::{DMatrix, DVector};
use rand::Rng;

use crate::analysis::stats::median;

/// Huber's usual bound, in standard deviations. It loses 5% of the precision where nothing is wild.
const HUBER_BOUND: f64 = 1.345;
/// From the median deviation to the standard one.
const MEDIAN_TO_STANDARD: f64 = 1.4826;
/// The weights hardly move after so many passes.
const PASSES: usize = 5;
/// Keeps the equations solvable where two unknowns cannot be told apart.
const RIDGE: f64 = 1e-9;

pub struct Observation {
    /// One for each unknown.
    pub amounts: Vec<f64>,
    pub value: f64,
    /// Its likely error, up to a factor that all observations share.
    pub scale: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Unknown {
    /// A mean and a standard deviation, which decide where the observations do not.
    pub prior: Option<(f64, f64)>,
    pub may_be_negative: bool,
}

#[derive(Clone, Debug)]
pub struct Coefficients {
    pub values: Vec<f64>,
    /// The factor that makes the observations' scales their errors.
    pub noise: f64,
    unknowns: Vec<Unknown>,
    precision: DMatrix<f64>,
    moments: DVector<f64>,
}

impl Observation {
    pub fn fitted(&self, values: &[f64]) -> f64 {
        self.amounts.iter().zip(values).map(|(amount, value)| amount * value).sum()
    }

    /// In units of its scale.
    pub fn residual(&self, values: &[f64]) -> f64 {
        (self.value - self.fitted(values)) / self.scale
    }
}

/// Grows slowly far out, so that it compares models by the bulk of their residuals.
pub fn cauchy_loss(residual: f64) -> f64 {
    (residual * residual).ln_1p()
}

impl Coefficients {
    /// `least_noise` stands for the errors that all observations share, which no residual shows.
    pub fn new(observations: &[Observation], unknowns: &[Unknown], least_noise: f64) -> Option<Self> {
        let mut estimate = Self::weighted(observations, unknowns, least_noise, |_| 1.0)?;
        for _ in 1..PASSES {
            let miss = |observation: &Observation| observation.residual(&estimate.values).abs();
            let noise = (MEDIAN_TO_STANDARD * median(observations.iter().map(miss))?).max(least_noise);
            let weight = |observation: &Observation| (HUBER_BOUND * noise / miss(observation)).min(1.0);
            estimate = Self::weighted(observations, unknowns, noise, weight)?;
        }
        Some(estimate)
    }

    fn weighted(
        observations: &[Observation],
        unknowns: &[Unknown],
        noise: f64,
        weight: impl Fn(&Observation) -> f64,
    ) -> Option<Self> {
        let size = unknowns.len();
        let (mut precision, mut moments) = (vec![0.0; size * size], vec![0.0; size]);
        for observation in observations {
            let weight = weight(observation) / (observation.scale * noise).powi(2);
            for (row, amount) in observation.amounts.iter().enumerate().filter(|(_, amount)| **amount != 0.0)
            {
                moments[row] += weight * amount * observation.value;
                for (cell, other) in precision[row * size..].iter_mut().zip(&observation.amounts) {
                    *cell += weight * amount * other;
                }
            }
        }
        for (place, unknown) in unknowns.iter().enumerate() {
            let (mean, certainty) =
                unknown.prior.map_or((0.0, RIDGE), |(mean, deviation)| (mean, deviation.powi(-2)));
            precision[place * (size + 1)] = precision[place * (size + 1)] * (1.0 + RIDGE) + certainty;
            moments[place] += mean * certainty;
        }
        let (precision, moments) = (DMatrix::from_vec(size, size, precision), DVector::from_vec(moments));
        let values = solve(&precision, &moments, unknowns)?;
        Some(Self { values, noise, unknowns: unknowns.to_vec(), precision, moments })
    }

    /// The standard error of each unknown without its own prior: what the observations say of it.
    pub fn errors(&self) -> Vec<f64> {
        let covariance = self.precision.clone().cholesky().map(|factors| factors.inverse());
        let error = |(place, unknown): (usize, &Unknown)| {
            let known = covariance.as_ref().map_or(0.0, |covariance| 1.0 / covariance[(place, place)]);
            (known - unknown.prior.map_or(0.0, |(_, deviation)| deviation.powi(-2))).max(0.0).powf(-0.5)
        };
        self.unknowns.iter().enumerate().map(error).collect()
    }

    /// Values that fit about as well: the solution for observations and priors that are shaken by their errors.
    pub fn draw(&self, rng: &mut impl Rng) -> Vec<f64> {
        let shake =
            DVector::from_fn(self.values.len(), |_, _| rng.sample::<f64, _>(rand_distr::StandardNormal));
        let moments = self.precision.clone().cholesky().map(|factors| &self.moments + factors.l() * shake);
        moments
            .and_then(|moments| solve(&self.precision, &moments, &self.unknowns))
            .unwrap_or_else(|| self.values.clone())
    }
}

/// An unknown that would be negative is held at zero, the worst one first.
fn solve(precision: &DMatrix<f64>, moments: &DVector<f64>, unknowns: &[Unknown]) -> Option<Vec<f64>> {
    let mut free: Vec<usize> = (0..unknowns.len()).collect();
    let mut values = vec![0.0; unknowns.len()];
    while !free.is_empty() {
        let own = precision.select_rows(&free).select_columns(&free);
        let solved = own.cholesky()?.solve(&moments.select_rows(&free));
        let weight = |place: usize| solved[place] * precision[(free[place], free[place])].sqrt();
        let negative =
            (0..free.len()).filter(|place| solved[*place] < 0.0 && !unknowns[free[*place]].may_be_negative);
        let Some(worst) = negative.min_by(|a, b| weight(*a).total_cmp(&weight(*b))) else {
            free.iter().zip(solved.iter()).for_each(|(unknown, value)| values[*unknown] = *value);
            break;
        };
        free.remove(worst);
    }
    values.iter().all(|value| value.is_finite()).then_some(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(value: impl Fn(f64) -> f64) -> Vec<Observation> {
        (0..40)
            .map(f64::from)
            .map(|x| Observation { amounts: vec![1.0, x], value: value(x), scale: 1.0 })
            .collect()
    }

    #[test]
    fn a_tenth_of_wild_values_hardly_move_a_line() {
        let observations =
            line(|x| 5.0 + 2.0 * x + if x % 10.0 == 9.0 { 300.0 } else { (x * 7.0).sin() * 0.1 });
        let values = Coefficients::new(&observations, &[Unknown::default(); 2], 0.01).unwrap().values;
        assert!((values[0] - 5.0).abs() < 0.5 && (values[1] - 2.0).abs() < 0.04, "{values:?}");
    }

    #[test]
    fn no_cost_is_negative() {
        let values = Coefficients::new(&line(|x| 50.0 - x), &[Unknown::default(); 2], 0.01).unwrap().values;
        assert!(values[1] == 0.0 && (values[0] - 30.5).abs() < 0.1, "{values:?}");
    }

    #[test]
    fn a_prior_decides_what_the_observations_cannot_and_is_not_taken_for_knowledge() {
        let same: Vec<Observation> =
            (0..9).map(|_| Observation { amounts: vec![1.0, 1.0], value: 10.0, scale: 1.0 }).collect();
        let unknowns = [Unknown::default(), Unknown { prior: Some((1.0, 0.5)), ..Unknown::default() }];
        let estimate = Coefficients::new(&same, &unknowns, 0.1).unwrap();
        assert!((estimate.values[0] - 9.0).abs() < 1e-3, "{estimate:?}");
        assert!(estimate.errors()[0] < 0.6 && estimate.errors()[1] > 100.0, "{:?}", estimate.errors());
    }
}
