//! The server of the calm: its costs, and how many workers stand behind each that the source names.

use itertools::Itertools;

use super::source::WorkerState;
use crate::analysis::model::TimedCosts;
use crate::data::observed::Timing;

/// More change no cost by a percent.
const MOST_TIMINGS: usize = 4000;
/// A prompt delays only the streams of its own worker, and so shows how many share the load.
const HIDDEN_WORKERS: [usize; 11] = [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64];
/// More than one must fit so much better.
const BETTER: f64 = 0.8;

pub fn thinned(timings: impl Iterator<Item = Timing>) -> Vec<Timing> {
    let all = timings.collect_vec();
    // An odd stride, so that both kinds of timing stay.
    all.iter().copied().step_by(all.len().div_ceil(MOST_TIMINGS) | 1).collect()
}

pub fn timings(samples: &[WorkerState]) -> Vec<Timing> {
    thinned(samples.iter().flat_map(WorkerState::timings))
}

pub fn hidden_workers(calm: &[WorkerState]) -> usize {
    let all = timings(calm);
    let loss = |workers: usize| {
        let own = all.iter().map(|timing| timing.on_one_of(workers)).collect_vec();
        Some((TimedCosts::new(&own)?.loss(&own), workers))
    };
    let best = HIDDEN_WORKERS.into_iter().filter_map(loss).min_by(|a, b| a.0.total_cmp(&b.0));
    best.zip(loss(1)).filter(|(best, alone)| best.0 < BETTER * alone.0).map_or(1, |(best, _)| best.1)
}
