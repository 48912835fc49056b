//! Whether the tokens of a stream arrive in clumps.

use crate::analysis::findings::prelude::*;
use crate::data::plan::TokenSource;

/// Chunks this close came in one delivery: no model decodes so fast.
const SAME_DELIVERY: Micros = 150;
/// Speculative decoding yields up to about five tokens at a time.
const FEWEST_IN_A_CLUMP: f64 = 6.0;
const SHORTEST_ANSWER: f64 = 16.0;
/// Held for less, nobody would notice.
pub const SHORTEST_HOLD_MS: f64 = 15.0;

#[derive(Clone, Copy)]
pub struct ChunkBursts {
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
pub fn clumps(step: &Step) -> Option<ChunkBursts> {
    let long = finished(step).filter(|record| record.streamed && answer_tokens(record) >= SHORTEST_ANSWER);
    let answers: Vec<Option<ChunkBursts>> = long.map(clumps_of).collect();
    let typical = |of: fn(&ChunkBursts) -> f64| median(answers.iter().flatten().map(of));
    (NOTABLE * share_of(&answers, Option::is_some) >= 1.0).then_some(ChunkBursts {
        tokens: typical(|clumps| clumps.tokens)?,
        wait_ms: typical(|clumps| clumps.wait_ms)?,
        is_whole: typical(|clumps| clumps.is_whole.into())? > 0.0,
    })
}

fn clumps_of(record: &Record) -> Option<ChunkBursts> {
    let (first_ms, tokens) = (first_output_ms(record)?, answer_tokens(record));
    let span_ms = last_output_ms(record)? - first_ms;
    let deliveries = record.gaps().filter(|gap| *gap > SAME_DELIVERY).count() as f64 + 1.0;
    let is_whole = span_ms < SHORTEST_HOLD_MS.max(to_ms(SAME_DELIVERY) * tokens)
        && first_ms + span_ms < SLIGHT * first_ms;
    let holds = record.gaps().map(to_ms).filter(|gap| *gap >= SHORTEST_HOLD_MS);
    let (count, held_ms) = holds.fold((0.0, 0.0), |(count, sum), gap| (count + 1.0, sum + gap));
    let clumps = match is_whole {
        true => ChunkBursts { tokens, wait_ms: first_ms, is_whole },
        false if NOTABLE * held_ms > span_ms => {
            ChunkBursts { tokens: tokens / (count + 1.0), wait_ms: held_ms / count, is_whole }
        }
        false => return None,
    };
    (tokens / deliveries >= FEWEST_IN_A_CLUMP && clumps.wait_ms >= SHORTEST_HOLD_MS).then_some(clumps)
}

/// Whether the step's answers are tool calls that came in few chunks. A buffer on the way would pass on every chunk
/// late, where a tool parser writes one for many tokens.
pub fn is_held_by_tool_parser(step: &Step) -> bool {
    let is_held = |one: &Record| {
        one.tool_calls > Some(0) && answer_tokens(one) >= FEWEST_IN_A_CLUMP * one.chunks_us.len() as f64
    };
    2.0 * share_of(finished(step), is_held) > 1.0
}
