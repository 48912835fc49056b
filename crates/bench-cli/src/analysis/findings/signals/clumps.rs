//! Whether the tokens of a stream arrive in clumps.

use crate::analysis::findings::scope::{finished, first_output_ms, last_output_ms};
use crate::analysis::stats::{Step, median};
use crate::data::plan::TokenSource;
use crate::data::record::Record;
use crate::data::units::{Micros, to_ms};

/// Chunks this close came in one delivery: no model decodes so fast.
const SAME_DELIVERY: Micros = 150;
/// Speculative decoding yields up to about five tokens at a time.
const FEWEST_IN_A_CLUMP: f64 = 6.0;
const SHORTEST_ANSWER: u32 = 16;
/// Held for less, nobody would notice.
pub const SHORTEST_HOLD_MS: f64 = 15.0;

#[derive(Clone, Copy)]
pub struct Clumps {
    pub tokens: f64,
    pub wait_ms: f64,
    pub is_whole: bool,
}

pub fn answer_tokens(record: &Record) -> f64 {
    // Counted by chunks, a whole answer in one chunk would pass for one token.
    const CHARS_A_TOKEN: f64 = 8.0;
    let counted = f64::from(record.output_tokens.unwrap_or(0));
    let at_least = (record.output_chars as f64 / CHARS_A_TOKEN).min(record.asked_output_tokens.into());
    if record.output_source == Some(TokenSource::Chunks) { counted.max(at_least) } else { counted }
}

/// The typical clump, if nearly all of the step's answers came in clumps.
pub fn clumps(step: &Step) -> Option<Clumps> {
    let is_long = |record: &&Record| record.streamed && answer_tokens(record) >= f64::from(SHORTEST_ANSWER);
    let answers: Vec<Option<Clumps>> = finished(step).filter(is_long).map(clumps_of).collect();
    let clumped: Vec<Clumps> = answers.iter().flatten().copied().collect();
    (5 * clumped.len() >= 4 * answers.len()).then_some(Clumps {
        tokens: median(clumped.iter().map(|clumps| clumps.tokens))?,
        wait_ms: median(clumped.iter().map(|clumps| clumps.wait_ms))?,
        is_whole: 2 * clumped.iter().filter(|clumps| clumps.is_whole).count() > clumped.len(),
    })
}

fn clumps_of(record: &Record) -> Option<Clumps> {
    let (first_ms, tokens) = (first_output_ms(record)?, answer_tokens(record));
    let span_ms = last_output_ms(record)? - first_ms;
    let pauses = record.gaps().filter(|gap| *gap > SAME_DELIVERY).count() as f64;
    let each = tokens / (pauses + 1.0);
    let clumps = if span_ms < SHORTEST_HOLD_MS.max(to_ms(SAME_DELIVERY) * tokens) && span_ms < 0.1 * first_ms
    {
        Clumps { tokens, wait_ms: first_ms, is_whole: true }
    } else {
        let holds = record.gaps().map(to_ms).filter(|gap| *gap >= SHORTEST_HOLD_MS);
        let (count, held_ms) = holds.fold((0.0, 0.0), |(count, sum), gap| (count + 1.0, sum + gap));
        (count > 0.0 && held_ms > 0.8 * span_ms).then_some(())?;
        Clumps { tokens: tokens / (count + 1.0), wait_ms: held_ms / count, is_whole: false }
    };
    (each >= FEWEST_IN_A_CLUMP && clumps.wait_ms >= SHORTEST_HOLD_MS).then_some(clumps)
}

/// Whether the step's answers are tool calls that came in few chunks. A buffer on the way would pass on every chunk
/// late, where a tool parser writes one for many tokens.
pub fn is_held_by_tool_parser(step: &Step) -> bool {
    let is_held = |record: &&Record| {
        record.tool_calls > Some(0)
            && answer_tokens(record) >= FEWEST_IN_A_CLUMP * record.chunks_us.len() as f64
    };
    2 * finished(step).filter(is_held).count() > finished(step).count()
}
