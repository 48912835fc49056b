//! Whether the tokens of a stream arrive in clumps.

use crate::analysis::findings::prelude::*;

/// Chunks this close came in one delivery: no model decodes so fast.
const SAME_DELIVERY: Micros = 150;
/// Speculative decoding yields up to about five tokens at a time.
const FEWEST_IN_A_CLUMP: f64 = 6.0;
const SHORTEST_ANSWER: f64 = 16.0;
/// Held for less, nobody would notice.
pub const SHORTEST_HOLD_MS: f64 = 15.0;

#[derive(Clone, Copy)]
pub struct Clump {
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
pub fn clumps(step: &Step) -> Option<Clump> {
    let long = finished(step).filter(|record| record.streamed && answer_tokens(record) >= SHORTEST_ANSWER);
    let answers: Vec<Option<Clump>> = long.map(clumps_of).collect();
    let typical = |of: fn(&Clump) -> f64| median(answers.iter().flatten().map(of));
    let (tokens, wait_ms) = (typical(|own| own.tokens)?, typical(|own| own.wait_ms)?);
    let is_whole = typical(|own| own.is_whole.into())? > 0.0;
    (NOTABLE * share_of(&answers, Option::is_some) >= 1.0).then_some(Clump { tokens, wait_ms, is_whole })
}

fn clumps_of(record: &Record) -> Option<Clump> {
    let (first_ms, tokens) = (first_output_ms(record)?, answer_tokens(record));
    let deliveries = record.gaps().filter(|gap| *gap > SAME_DELIVERY).count() as f64 + 1.0;
    let span_ms = last_output_ms(record).filter(|_| tokens / deliveries >= FEWEST_IN_A_CLUMP)? - first_ms;
    if span_ms < SHORTEST_HOLD_MS.max(to_ms(SAME_DELIVERY) * tokens).min((SLIGHT - 1.0) * first_ms) {
        return (first_ms >= SHORTEST_HOLD_MS).then_some(Clump { tokens, wait_ms: first_ms, is_whole: true });
    }
    let holds = record.gaps().map(to_ms).filter(|gap| *gap >= SHORTEST_HOLD_MS).collect_vec();
    let clump = Clump { tokens: tokens / (holds.len() + 1) as f64, wait_ms: mean(&holds)?, is_whole: false };
    (NOTABLE * holds.iter().sum::<f64>() > span_ms).then_some(clump)
}

/// Whether the step's answers are tool calls that came in few chunks. A buffer on the way would pass on every chunk
/// late, where a tool parser writes one for many tokens.
pub fn is_held_by_tool_parser(step: &Step) -> bool {
    let is_sparse = |one: &Record| answer_tokens(one) >= FEWEST_IN_A_CLUMP * one.chunks_us.len() as f64;
    2.0 * share_of(finished(step), |one| one.tool_calls > Some(0) && is_sparse(one)) > 1.0
}
