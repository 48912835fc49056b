//! Whether rounds of equal times climb, and where they level off.
//!
//! Neighbouring requests meet nearly the same machine, so the fit is to their ratios. One large jump counts little
//! more than a small one, which keeps a load that sets in from passing for a climb.

use super::contrast::{ABOVE, BELOW};
use crate::analysis::findings::prelude::*;

const FARTHEST_NEIGHBOUR: usize = 3;
/// Fewer times have no shape.
const FEWEST: usize = 5;
/// The grid that is searched, and the times that are looked at.
const SLOWDOWN_STEP: f64 = 1.035;
const MOST_SLOWDOWNS: i32 = 72;
const KNEES_A_TIME: usize = 4;
const MOST_KNEES: usize = 96;
const LONGEST: usize = 200;

/// A straight rise from `effect.usual_ms` to `effect.slow_ms`, flat from the knee on.
#[derive(Clone, Copy, Debug)]
pub struct Trend {
    pub effect: Effect,
    pub middle_ms: f64,
    knee: f64,
    length: usize,
}

impl Trend {
    /// The rounds share one shape, each at its own scale.
    pub fn fit(rounds: &[Vec<f64>]) -> Option<Self> {
        let logs = |all: &Vec<f64>| all.iter().take(LONGEST).map(|ms| ms.max(f64::EPSILON).ln()).collect();
        let logs: Vec<Vec<f64>> = rounds.iter().map(logs).collect();
        let length = logs.iter().map(Vec::len).max().filter(|length| *length >= FEWEST)?;
        // The median bend of three times is about as large as the deviation of a difference of two.
        let bends = logs.iter().flat_map(|own| own.array_windows()).map(|[a, b, c]| (a + c - 2.0 * b).abs());
        let scatter = median(bends)?.max(LEAST_NOISE);
        let rest = |logs: &[f64], knee: f64, slowdown: f64| -> Vec<f64> {
            let shape = |place: usize| ((slowdown - 1.0) * (place as f64 / knee).min(1.0)).ln_1p();
            logs.iter().enumerate().map(|(place, log)| log - shape(place)).collect()
        };
        let misfit = |knee, by| logs.iter().map(|logs| roughness(&rest(logs, knee, by), scatter)).sum();
        let count = MOST_KNEES.min(KNEES_A_TIME * length);
        let knees = (0..count).map(|step| ((length - 1) as f64).powf(1.0 - step as f64 / (count - 1) as f64));
        // A climb is hardly larger than the times' range.
        let range = most(logs.iter().flatten())? - least(logs.iter().flatten())? + scatter;
        let steps = MOST_SLOWDOWNS.min((range / SLOWDOWN_STEP.ln()) as i32 + 2);
        let grid = knees.flat_map(|knee| (0..steps).map(move |step| (knee, SLOWDOWN_STEP.powi(step))));
        let fits: Vec<(f64, f64, f64)> = grid.map(|(knee, by)| (misfit(knee, by), knee, by)).collect();
        let &(best, knee, slowdown) = lowest(&fits, |fit| fit.0)?;
        let likely = |errors: f64| fits.iter().filter(move |fit| fit.0 <= best + errors * errors / 2.0);
        let low = likely(BELOW).map(|fit| fit.2).reduce(f64::min)?;
        let high = likely(ABOVE).filter(|fit| fit.1 == knee).map(|fit| fit.2).reduce(f64::max)?;
        let usual_ms = median(logs.iter().flat_map(|logs| rest(logs, knee, slowdown)))?.exp();
        let effect = Effect { usual_ms, slow_ms: usual_ms * slowdown, bounds: [low, high] };
        Some(Self { effect, middle_ms: usual_ms.midpoint(effect.slow_ms), knee, length })
    }

    /// The number of the first request at the level, if enough followed it to call it one.
    pub fn levels_off_at(&self) -> Option<usize> {
        // A request into the last free slot meets a little less than the ones after it.
        let requests = (self.knee + 1.3) as usize;
        let fewest = if self.effect.ratio() >= GROSS { 2 } else { FEWEST - 1 };
        (self.length >= requests + fewest).then_some(requests)
    }
}

/// How unlikely the differences between neighbours are, as a Cauchy likelihood in which each time counts once.
fn roughness(values: &[f64], scatter: f64) -> f64 {
    let pairs = (1..=FARTHEST_NEIGHBOUR).flat_map(|distance| values.iter().zip(values.iter().skip(distance)));
    pairs.map(|(a, b)| ((b - a) / scatter).powi(2).ln_1p()).sum::<f64>() / FARTHEST_NEIGHBOUR as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ramp_levels_off_despite_a_spike_and_neither_a_jump_nor_a_line_does() {
        let fit = |times: &[f64]| Trend::fit(&[times.to_vec()]).unwrap();
        let ramp = fit(&[110., 150., 180., 220., 221., 400., 219., 222., 220., 218.]);
        assert!(ramp.effect.exceeds(Size::factor(1.5)) && ramp.levels_off_at() == Some(4), "{ramp:?}");
        assert!(!fit(&[10., 10., 10., 10., 20., 20., 20., 20., 20.]).effect.exceeds(Size::SLOWER));
        assert_eq!(fit(&Vec::from_iter((10..30).map(f64::from))).levels_off_at(), None);
    }
}
