//! The shape of a series of times: does it climb, and where does it level off?

use super::knee;
use crate::analysis::stats::median;

/// A straight rise from `start` to `level`, flat from there on, as fitted to a series.
#[derive(Clone, Copy, Debug)]
pub struct Climb {
    pub start: f64,
    pub level: f64,
    /// Where the level is reached, counted from 0.
    knee: f64,
    length: usize,
    /// The slope in standard errors.
    pub t_score: f64,
    /// The rise fits far better than one sudden jump, which is what a neighbour's load looks like.
    pub is_gradual: bool,
}

impl Climb {
    const FEWEST: usize = 5;
    const LONGEST: usize = 320;

    pub fn fit(series: &[f64]) -> Option<Self> {
        let raw = &series[..series.len().min(Self::LONGEST)];
        if raw.len() < Self::FEWEST {
            return None;
        }
        let smooth = without_spikes(raw);
        let best = |fits: &mut dyn Iterator<Item = Line>| fits.min_by(|a, b| a.error.total_cmp(&b.error));
        let knees = (4..=4 * (raw.len() - 1)).map(|quarters| quarters as f64 / 4.0);
        let ramp = best(&mut knees.map(|knee| Line::fit(&smooth, knee, f64::min)))?;
        let jumps =
            (1..raw.len()).map(|at| Line::fit(&smooth, at as f64, |place, at| f64::from(place >= at)));
        let jump = best(&mut { jumps })?;
        let fitted = |place: usize| ramp.intercept + ramp.slope * ramp.knee.min(place as f64);
        let level = fitted(raw.len());
        let deviation = median(raw.iter().enumerate().map(|(place, value)| (value - fitted(place)).abs()))?;
        let noise = (1.48 * deviation).max(0.005 * level.abs()).max(1e-9);
        // A noisy level drowns the difference between the two fits, but not the points along a steep ramp.
        let along = raw.get(1..ramp.knee.round() as usize).unwrap_or_default();
        let is_midway = |time: &&f64| (0.15..0.85).contains(&((**time - smooth[0]) / (level - smooth[0])));
        let is_steep_ramp =
            level >= 2.0 * smooth[0] && 2 * along.iter().filter(is_midway).count() >= along.len().max(1);
        Some(Self {
            start: ramp.intercept,
            level,
            knee: ramp.knee,
            length: raw.len(),
            t_score: ramp.slope * ramp.spread.sqrt() / noise,
            is_gradual: is_steep_ramp || ramp.error < 0.6 * jump.error,
        })
    }

    /// Whether it rises by `factor`, by more than a timer's jitter, and by so many standard errors.
    pub fn rises(&self, factor: f64, t_score: f64) -> bool {
        const LEAST_RISE_MS: f64 = 2.0;
        self.start > 0.0
            && self.level >= factor * self.start
            && self.level - self.start >= LEAST_RISE_MS
            && self.t_score >= t_score
    }

    /// The number of the first request at the level, if enough followed it to call it one.
    pub fn levels_off_at(&self) -> Option<usize> {
        // A request into the last free slot meets a little less than the ones after it.
        let requests = (self.knee + 1.3) as usize;
        let fewest = if self.is_steep() { 2 } else { 4 };
        (self.length >= requests + (requests / 4).max(fewest)).then_some(requests)
    }

    /// Beyond what a neighbour's load does to a server, so that few requests show it.
    pub fn is_steep(&self) -> bool {
        const LEAST_FACTOR: f64 = 1.8;
        self.level >= LEAST_FACTOR * self.start
    }

    /// With the knee that the rounds behind this climb give, if they are enough to give a better one.
    pub fn with_knee_of(self, rounds: &[Vec<f64>], scatter: f64) -> Self {
        Self { knee: knee::of_rounds(rounds, self.length, scatter).unwrap_or(self.knee), ..self }
    }

    /// How closely series follow this shape, each at its own scale: their common slope in standard errors.
    pub fn t_score_in(&self, all: &[Vec<f64>], scatter: f64) -> f64 {
        let (mut covariance, mut spread) = (0.0, 0.0);
        for series in all.iter().filter(|series| series.len() >= Self::FEWEST) {
            let logs: Vec<f64> = series.iter().map(|time| time.max(1e-3).ln()).collect();
            let line = Line::fit(&logs, self.knee, f64::min);
            (covariance, spread) = (covariance + line.slope * line.spread, spread + line.spread);
        }
        covariance / spread.max(1e-9).sqrt() / scatter
    }

    pub fn midpoint(&self) -> f64 {
        (self.start + self.level) / 2.0
    }
}

/// A running median of three, which keeps a ramp as it is. Noise only ever adds time, so the ends take the lesser.
fn without_spikes(series: &[f64]) -> Vec<f64> {
    let middle = |w: &[f64]| w[0].max(w[1]).min(w[0].min(w[1]).max(w[2]));
    let [before, previous, last] = [3, 2, 1].map(|back| series[series.len() - back]);
    let end = last.min(previous + (previous - before).max(0.0));
    [series[0].min(series[1])].into_iter().chain(series.windows(3).map(middle)).chain([end]).collect()
}

/// Least squares of a series against `shape(place, knee)`.
struct Line {
    knee: f64,
    intercept: f64,
    slope: f64,
    spread: f64,
    error: f64,
}

impl Line {
    fn fit(series: &[f64], knee: f64, shape: fn(f64, f64) -> f64) -> Self {
        let (mut x, mut y, mut xx, mut xy, mut yy) = (0.0, 0.0, 0.0, 0.0, 0.0);
        for (place, value) in series.iter().enumerate() {
            let at = shape(place as f64, knee);
            (x, y, xx, xy, yy) = (x + at, y + value, xx + at * at, xy + at * value, yy + value * value);
        }
        let count = series.len() as f64;
        let (spread, covariance) = (xx - x * x / count, xy - x * y / count);
        let slope = covariance / spread;
        let error = yy - y * y / count - slope * covariance;
        Self { knee, intercept: (y - slope * x) / count, slope, spread, error }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ramp_levels_off_at_its_knee_despite_a_spike() {
        let climb = Climb::fit(&[110., 150., 180., 220., 221., 400., 219., 222., 220., 218.]).unwrap();
        assert!(climb.rises(1.9, 5.0) && climb.is_gradual, "{climb:?}");
        assert_eq!(climb.levels_off_at(), Some(4));
    }

    #[test]
    fn a_jump_is_not_gradual_and_a_line_never_levels_off() {
        assert!(!Climb::fit(&[10., 10., 10., 10., 20., 20., 20., 20., 20.]).unwrap().is_gradual);
        let line: Vec<f64> = (10..30).map(f64::from).collect();
        assert_eq!(Climb::fit(&line).unwrap().levels_off_at(), None);
    }
}
