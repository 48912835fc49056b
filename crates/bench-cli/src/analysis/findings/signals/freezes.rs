//! Streams that stop in mid-answer while others run on, and resume when one of those ends: the mark of preemption.

use super::stream::{Interval, Stream, length_ms, spread, usual_gap_ms};
use crate::analysis::stats::Step;
use crate::data::units::Micros;

/// A preempted request waits for another's end and is then computed again, which no mere hiccup lasts as long as.
const SHORTEST_MS: f64 = 300.0;
const FEWEST_GAPS: f64 = 12.0;
/// Others ran on if one of them had this many deliveries meanwhile.
const FLOWING: usize = 8;
/// When more of the streams stop at one instant, their replica has paused.
const MOST_STOPPED_TOGETHER: f64 = 0.34;
/// Bounds the work.
const MOST_EXAMINED: usize = 64;

pub fn freezes(step: &Step) -> Vec<Interval> {
    let streams = Stream::all(step);
    let Some(usual_ms) = usual_gap_ms(&streams) else { return Vec::new() };
    let is_long = |gap: &Interval| length_ms(*gap) >= SHORTEST_MS.max(FEWEST_GAPS * usual_ms);
    let long: Vec<Interval> = streams.iter().flat_map(|stream| stream.gaps().filter(is_long)).collect();
    let half_a_gap = (500.0 * usual_ms) as Micros;
    let is_freeze = |&(from, to): &Interval| {
        let together = long.iter().filter(|(other, _)| other.abs_diff(from) <= half_a_gap).count();
        let open = streams.iter().filter(|stream| stream.spans((from, from))).count();
        (together == 1 || together as f64 <= MOST_STOPPED_TOGETHER * open as f64)
            && streams
                .iter()
                .any(|other| other.deliveries_in((from + half_a_gap, to - half_a_gap)) >= FLOWING)
            && streams.iter().any(|other| (from + half_a_gap..to).contains(&other.ends()))
    };
    spread(&long, MOST_EXAMINED).copied().filter(is_freeze).collect()
}

/// By the server's own count, where it publishes one.
pub fn preemptions(step: &Step) -> Option<f64> {
    step.summary.server?.preemptions
}

/// Whether the KV cache filled up; absent unless the server's metrics say so clearly, either way.
pub fn cache_was_full(step: &Step) -> Option<bool> {
    /// The next request did not fit, and one may need a fifth of a small pool.
    const FULL: f64 = 0.8;
    const ROOMY: f64 = 0.5;
    /// Fewer readings may have missed the peak.
    const FEWEST_READINGS: usize = 3;
    let server = step.summary.server?;
    match server.kv_use?.max {
        peak if peak >= FULL => Some(true),
        peak if peak > 0.0 && peak <= ROOMY && server.samples >= FEWEST_READINGS => Some(false),
        _ => None,
    }
}
