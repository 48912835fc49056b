//! Whether a server had stopped answering when the run ended, though it still took connections.

use super::stats::Step;
use crate::data::plan::Mode;
use crate::data::text::milliseconds;
use crate::data::units::{Micros, SECOND, to_ms};

/// A live server is not silent for so many times as long as its slowest request took in all, and at least this long.
const FAR_PAST: f64 = 4.0;
const SHORTEST_SILENCE: Micros = 3 * SECOND;
/// One request that hangs is stuck. It takes more to say that the server is.
const FEWEST_UNANSWERED: u64 = 2;

/// `steps` are those of one target.
pub fn hang(steps: &[&Step]) -> Option<String> {
    let last_output = steps.iter().filter_map(|step| step.last_output_us).max()?;
    let slowest_ms =
        steps.iter().filter_map(|step| Some(step.summary.service_e2e_ms?.max)).reduce(f64::max)?;
    let longest_prompt = steps.iter().filter_map(|step| step.lengths.asked_input.max()).reduce(f64::max);
    let (mut silence, mut unanswered) = (0, 0);
    for step in steps {
        let (summary, end) = (&step.summary, step.ends.first().filter(|end| !end.interrupted)?);
        // A longer prompt than any so far, or a whole answer under a new load, may just take longer.
        let prompt = step.sample.first().and_then(|record| record.asked_input_tokens).map(f64::from);
        let is_comparable =
            summary.requests.ok > 0 || (step.plan.mode == Mode::Stream && prompt <= longest_prompt);
        let timed_out: u64 = ["timeout", "stall"].iter().filter_map(|kind| summary.errors.get(*kind)).sum();
        // Nothing was read after the cut, which a stall of llmbench can put long before the step's end.
        let watched_until = end.cut_at_us.unwrap_or(end.at_us);
        if is_comparable && watched_until > last_output && summary.requests.cut_off + timed_out > 0 {
            silence += watched_until.saturating_sub(end.began_us?.max(last_output));
            unanswered += summary.requests.cut_off + timed_out;
        }
    }
    (unanswered >= FEWEST_UNANSWERED
        && silence >= SHORTEST_SILENCE
        && to_ms(silence) >= FAR_PAST * slowest_ms)
        .then(|| format!("it gave no output for the last {}", milliseconds(to_ms(silence))))
}
