//! How much the server's speed changes from one moment to the next under one load, as beside a busy neighbour.

use super::clumps::clumps;
use super::stream::{Stream, length_ms};
use crate::analysis::findings::scope::Scope;
use crate::analysis::stats::quantile;
use crate::data::experiment::Experiment;

/// Long enough to average out single steps, and shorter than a neighbour's spell of work.
const WINDOW_MS: f64 = 1500.0;
const FEWEST_WINDOWS: usize = 8;
/// One change of speed may be a fault that sets in, so the very largest jumps are left out.
const SHARE_OF_JUMPS: f64 = 0.85;

/// The factor by which the pace of the longest answer jumped, again and again.
pub fn wander(scope: &Scope) -> Option<f64> {
    let steps = scope.of(Experiment::LongAnswers).into_iter().filter(|step| clumps(step).is_none());
    let stream =
        steps.flat_map(Stream::all).max_by_key(|stream| stream.ends().saturating_sub(stream.begins()))?;
    let (mut paces, mut ms, mut count) = (Vec::new(), 0.0, 0.0);
    for gap in stream.gaps() {
        (ms, count) = (ms + length_ms(gap), count + 1.0);
        if ms >= WINDOW_MS {
            paces.push(ms / count);
            (ms, count) = (0.0, 0.0);
        }
    }
    // The window between the two may hold the change itself.
    let jumps = paces.windows(3).map(|three| three[0].max(three[2]) / three[0].min(three[2]));
    quantile(jumps, SHARE_OF_JUMPS).filter(|_| paces.len() >= FEWEST_WINDOWS)
}
