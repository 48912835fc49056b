//! Whether the longest of some pauses come like clockwork, whatever shorter ones lie between them.

use statrs::function::factorial::binomial;

use crate::analysis::findings::prelude::*;

/// Pauses at random times keep time this well once in two hundred runs.
const MOST_CHANCE: f64 = 0.005;
/// Bounds the work.
const MOST_PAUSES: usize = 128;

#[derive(Clone, Copy)]
pub struct Rhythm {
    pub count: usize,
    pub period_ms: f64,
    pub pause_ms: f64,
}

impl Rhythm {
    /// Each pause has its time and its length, in milliseconds.
    pub fn of(pauses: impl Iterator<Item = (f64, f64)>) -> Option<Self> {
        let by_length = pauses.take(MOST_PAUSES).sorted_by(|a, b| b.1.total_cmp(&a.1)).collect_vec();
        let tries = (2..=by_length.len()).filter_map(|count| Self::with_chance(&by_length[..count]));
        let (chance, rhythm) = lowest(tries, |(chance, _)| *chance)?;
        (chance * by_length.len() as f64 <= MOST_CHANCE).then_some(rhythm)
    }

    fn with_chance(pauses: &[(f64, f64)]) -> Option<(f64, Self)> {
        let times = pauses.iter().map(|pause| pause.0).sorted_by(f64::total_cmp);
        let intervals = times.tuple_windows().map(|(earlier, later)| later - earlier).collect_vec();
        let (period_ms, pause_ms) = (median(&intervals)?, median(pauses.iter().map(|one| one.1))?);
        // A random interval lies within some share of the median about that share of the time.
        let misses = intervals.iter().map(|ms| (ms / period_ms - 1.0).abs().max(LEAST_NOISE));
        let ranked = misses.sorted_by(f64::total_cmp).zip(0_u64..).skip(intervals.len() / 2);
        let chances = ranked.map(|(miss, n)| binomial(pauses.len() as u64 - 2, n) * miss.powf(n as f64));
        // Pauses that follow each other at once are the slow steps of one long prefill.
        let chance = chances.reduce(f64::min).filter(|_| period_ms >= GROSS * pause_ms)?;
        Some((chance, Self { count: pauses.len(), period_ms, pause_ms }))
    }
}
