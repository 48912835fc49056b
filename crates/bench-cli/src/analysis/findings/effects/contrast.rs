//! How much longer something takes in one state than in another, and the one decision on that.

use crate::analysis::findings::prelude::*;

/// The ends of an interval, in standard errors. A false alarm costs more than a check that is left open.
pub(super) const BELOW: f64 = 2.0;
pub(super) const ABOVE: f64 = 1.0;
/// So many of a normal sample lie within one standard deviation.
const WITHIN_ONE_DEVIATION: f64 = 0.68;

#[derive(Clone, Copy, Debug)]
pub struct Effect {
    pub usual_ms: f64,
    pub slow_ms: f64,
    /// The interval of their ratio.
    pub(super) bounds: [f64; 2],
}

impl Effect {
    /// Each time is of a moment of its own, such as a step. `noise` is the share by which the machine's speed differs
    /// between moments; the times' own scatter counts where it is larger.
    pub fn contrast(usual: &[f64], slow: &[f64], noise: f64) -> Option<Self> {
        let (usual_ms, slow_ms) = (median(usual)?, median(slow)?);
        let ratios = usual.iter().map(|ms| ms / usual_ms).chain(slow.iter().map(|ms| ms / slow_ms));
        let scatter = quantile(ratios.map(f64::ln).map(f64::abs), WITHIN_ONE_DEVIATION)?.max(noise);
        let error = scatter.max(LEAST_NOISE) * (1.0 / usual.len() as f64 + 1.0 / slow.len() as f64).sqrt();
        let bounds = [-BELOW, ABOVE].map(|errors| slow_ms / usual_ms * (errors * error).exp());
        (usual_ms > 0.0).then_some(Self { usual_ms, slow_ms, bounds })
    }

    pub fn ratio(&self) -> f64 {
        self.slow_ms / self.usual_ms
    }

    pub fn added_ms(&self) -> f64 {
        self.slow_ms - self.usual_ms
    }

    /// The part of the slow time that it accounts for.
    pub fn share(&self) -> f64 {
        1.0 - self.usual_ms / self.slow_ms
    }

    pub fn in_words(&self) -> [String; 2] {
        [self.usual_ms, self.slow_ms].map(milliseconds)
    }

    pub fn exceeds(&self, least: Size) -> bool {
        self.bounds[0] * self.usual_ms >= least.over(self.usual_ms)
    }

    /// Found if the interval lies above the least size that matters, and passed if it lies below.
    pub fn decide(self, least: Size, seen: &str) -> Result<Self, Absent> {
        if self.bounds[1] * self.usual_ms < least.over(self.usual_ms) {
            pass!("{seen}");
        }
        require!(self.exceeds(least), "{seen}, which the noise could make or hide; try on a quieter machine");
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_difference_is_found_or_left_open_by_the_noise_and_the_repeats() {
        let decide = |slow_ms: f64, repeats: usize, noise| {
            let effect = Effect::contrast(&vec![20.0; repeats], &vec![slow_ms; repeats], noise).unwrap();
            effect.decide(Size::SLOWER, "").map(drop).map_err(|absent| matches!(absent, Absent::Passed(_)))
        };
        assert_eq!([decide(26.0, 1, 0.0), decide(26.0, 4, 0.1)], [Ok(()); 2]);
        assert_eq!([decide(26.0, 1, 0.1), decide(20.0, 1, 0.1)], [Err(false); 2]);
        assert_eq!(decide(20.0, 1, 0.0), Err(true));
    }
}
