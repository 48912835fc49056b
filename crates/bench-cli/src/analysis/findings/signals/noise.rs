//! How much the server's speed changes from one moment to the next under one load, as beside a busy neighbour.

use super::clumps::clumps;
use super::stream::{ALWAYS, Interval, Stream, length_ms};
use crate::analysis::findings::prelude::*;

/// Long enough to average out single steps, and shorter than a neighbour's spell of work.
const WINDOW_MS: f64 = 1500.0;
const FEWEST_WINDOWS: usize = 8;
/// That of a machine in ordinary use, which is assumed where no long answer shows it.
const USUAL_NOISE: f64 = 0.04;

/// As a share, from the pace of the longest answer.
pub fn noise(scope: &Scope) -> f64 {
    let steps = scope.only(&[LongAnswers]).into_iter().filter(|step| clumps(step).is_none());
    let streams = steps.map(Stream::all).next_back().unwrap_or_default();
    let one_batch = streams.last().map(Stream::begins).zip(streams.iter().map(Stream::ends).min());
    let longest = streams.iter().max_by_key(|stream| stream.ends() - stream.begins());
    one_batch.into_iter().chain([ALWAYS]).find_map(|during| noise_of(longest?, during)).unwrap_or(USUAL_NOISE)
}

fn noise_of(stream: &Stream, (from, to): Interval) -> Option<f64> {
    /// One change may be a fault that sets in, so the largest are left out. The rest are about two deviations.
    const SHARE_OF_JUMPS: f64 = 0.85;
    let (mut paces, mut ms, mut count) = (Vec::new(), 0.0, 0.0);
    for gap in stream.gaps().filter(|gap| gap.0 >= from && gap.1 <= to) {
        (ms, count) = (ms + length_ms(gap), count + 1.0);
        if ms >= WINDOW_MS {
            paces.push(ms / count);
            (ms, count) = (0.0, 0.0);
        }
    }
    // A window may hold a change itself, so its neighbours are compared.
    let jumps = paces.array_windows().map(|[before, _, after]| (after / before).ln().abs() / 2.0);
    // Each change makes two of those jumps.
    let but_one_change = 1.0 - 2.0 / jumps.len() as f64;
    quantile(jumps, SHARE_OF_JUMPS.min(but_one_change)).filter(|_| paces.len() >= FEWEST_WINDOWS)
}
