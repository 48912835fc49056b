//! Works out when a reply's tokens were made, where its chunks do not show that: a chunk may hold several, and
//! reasoning or the end of an answer may be counted without any text.

use crate::data::record::Record;
use crate::data::units::{MILLISECOND, Micros};

/// Of English text. It sizes streamed reasoning, whose chunks may hold several tokens.
const BYTES_A_TOKEN: usize = 4;
/// How far an estimate from text or from times may be off.
const TOLERANCE: f64 = 1.5;
/// A single token after the last text is only the end token.
const SHORTEST_TAIL: u32 = 2;
/// Where only times show a tail, a smaller one could as well be a late finish reason.
const SMALLEST_TAIL_SHARE: f64 = 0.02;
const SHORTEST_TAIL_TIME: Micros = 5 * MILLISECOND;
/// The most tokens that a tool parser swallows before it tells a call's name: a tag, a key, and the name itself.
const LONGEST_MARKUP: f64 = 24.0;
/// With fewer chunks a parser has held a call back, for any number of tokens.
const FEWEST_CHUNKS_OF_A_STREAMED_CALL: usize = 8;
/// A TPOT that the markup could move by more than this share is not given.
const LARGEST_DOUBT: f64 = 0.1;

#[derive(Clone, Copy, Debug)]
pub struct Chunk {
    pub choice: u32,
    /// The count of output that came with it; 0 if none did.
    pub counted: u32,
    pub text_bytes: u32,
    /// The part of those, at their end, that is of tool calls.
    pub call_bytes: u32,
    pub reasoning_bytes: u32,
}

/// The visible output of one choice.
pub struct Output<'a> {
    pub chunks: &'a [Chunk],
    pub text: &'a str,
    pub reasoning: &'a str,
}

impl Output<'_> {
    /// `counted_us` is when the final count came, if the reply ended well.
    pub fn place_tokens(&self, record: &mut Record, finish_us: Option<Micros>, counted_us: Option<Micros>) {
        let sizes = self.chunk_sizes(record);
        let hidden = self.hidden_reasoning(record);
        record.hidden_reasoning = hidden > 0;
        record.first_chunk_tokens = self.first_timed_tokens(record, sizes.as_deref());
        let tail = counted_us.filter(|_| record.streamed).and_then(|counted_us| match &sizes {
            Some(sizes) => {
                let with_text = sizes.iter().copied().fold(0, u32::saturating_add);
                Some((record.output_tokens?.checked_sub(with_text)?, finish_us.unwrap_or(counted_us)))
            }
            None => Some((self.tail_by_time(record, finish_us?)?, finish_us?)),
        });
        let tail = tail.filter(|(tokens, at)| *tokens >= SHORTEST_TAIL && Some(at) > record.chunks_us.last());
        record.last_token_us = tail.map(|(_, at)| at);
        if record.first_chunk_tokens.is_none() {
            record.estimated_first_chunk_tokens =
                self.first_share(record, tail.map_or(0, |(tokens, _)| tokens));
            record.first_chunk_unsized = record.streamed && self.begins_with_held_call(record);
        }
        let tails = tail.map_or(0, |(tokens, _)| tokens.saturating_mul(record.choices.unwrap_or(1)));
        record.textless_tokens = Some(hidden.saturating_add(tails)).filter(|tokens| *tokens > 0);
        record.chunk_tokens =
            sizes.filter(|sizes| record.streamed && sizes.iter().any(|size| *size != 1)).unwrap_or_default();
    }

    /// The tokens in each chunk, if every chunk came with a count. Most servers send running totals, some each
    /// chunk's own count, and some repeat the final total.
    fn chunk_sizes(&self, record: &mut Record) -> Option<Vec<u32>> {
        let counts = || self.chunks.iter().map(|chunk| chunk.counted);
        let last = counts().next_back().filter(|_| counts().all(|count| count > 0))?;
        let pairs = || counts().zip(counts().skip(1));
        // A parser may split one token's text over two chunks, so not every running total rises.
        let mostly_rises =
            2 * pairs().filter(|(earlier, later)| earlier < later).count() + 1 >= self.chunks.len();
        let never_falls = pairs().all(|(earlier, later)| earlier <= later);
        if never_falls && mostly_rises {
            return Some(
                counts().scan(0, |before, count| Some(count - std::mem::replace(before, count))).collect(),
            );
        }
        let (sum, total) = (counts().fold(0, u32::saturating_add), record.output_tokens?);
        let is_no_total = total == last && (!never_falls || (total as usize) < self.chunks.len());
        (total == sum || is_no_total).then(|| {
            record.output_tokens = Some(sum);
            counts().collect()
        })
    }

    /// The reasoning tokens that were counted and not streamed. Hosted models stream none, or a summary.
    fn hidden_reasoning(&self, record: &Record) -> u32 {
        let Some((reasoning, output)) = record.reasoning_tokens.zip(record.output_tokens) else { return 0 };
        let choices = f64::from(record.choices.unwrap_or(1));
        let chunks = self.chunks.iter().filter(|chunk| chunk.reasoning_bytes > 0).count();
        let streamed = choices * chunks.max(self.reasoning.len() / BYTES_A_TOKEN) as f64;
        // A server without a parser for it streams its reasoning as part of the answer.
        let is_in_answer = choices * self.fewest_answer_tokens() as f64
            > f64::from(output.saturating_sub(reasoning)) + f64::from(reasoning) / 2.0;
        if is_in_answer || f64::from(reasoning) <= TOLERANCE * streamed {
            return 0;
        }
        reasoning.min(output).saturating_sub(streamed as u32)
    }

    /// No token spans two chunks, and hardly any two words.
    fn fewest_answer_tokens(&self) -> usize {
        let chunks = self.chunks.iter().filter(|chunk| chunk.text_bytes > 0).count();
        chunks.max(self.text.split_whitespace().count())
    }

    /// The tokens in the first chunk that TPOT covers.
    fn first_timed_tokens(&self, record: &Record, sizes: Option<&[u32]>) -> Option<u32> {
        let Some(sizes) = sizes else {
            // A count on only some chunks is still a running total, unless it is already the final one.
            let first = self.chunks.first()?.counted;
            let is_running = first > 0 && Some(first) < record.output_tokens && !record.hidden_reasoning;
            return is_running.then_some(first);
        };
        if !record.hidden_reasoning {
            return sizes.first().copied();
        }
        let first_answer = self.chunks.iter().position(|chunk| chunk.text_bytes > 0)?;
        let by_then = sizes.iter().take(first_answer + 1).copied().fold(0, u32::saturating_add);
        by_then.checked_sub(record.reasoning_tokens?).filter(|tokens| *tokens > 0)
    }

    /// The chunks that TPOT covers.
    fn timed(&self, record: &Record) -> Option<&[Chunk]> {
        self.chunks.get(self.chunks.len().checked_sub(record.timed_chunks().len())?..)
    }

    /// Whether the first of those is of a tool call, behind too many tokens that no text shows.
    fn begins_with_held_call(&self, record: &Record) -> bool {
        let Some((timed, tokens)) = self.timed(record).zip(record.timed_tokens()) else { return false };
        // The end token has no chunk in any answer.
        let unseen = f64::from(tokens) - timed.len() as f64 - 1.0;
        let is_streamed = timed.len() >= FEWEST_CHUNKS_OF_A_STREAMED_CALL;
        let doubt = if is_streamed { unseen.min(LONGEST_MARKUP) } else { unseen };
        timed.first().is_some_and(|first| first.call_bytes > 0) && doubt > LARGEST_DOUBT * f64::from(tokens)
    }

    /// The tokens in the first chunk by its share of the text, where chunks clearly hold several tokens.
    fn first_share(&self, record: &Record, tail: u32) -> Option<u32> {
        let timed = self.timed(record)?;
        let tokens = f64::from(record.timed_tokens()?.saturating_sub(tail));
        if timed.len() < 2 || tokens < TOLERANCE * timed.len() as f64 {
            return None;
        }
        let bytes = |chunk: &Chunk| f64::from(chunk.text_bytes) + f64::from(chunk.reasoning_bytes);
        let share = bytes(&timed[0]) / timed.iter().map(bytes).sum::<f64>();
        // Each later chunk holds a token at least.
        let most = tokens - (timed.len() - 1) as f64;
        Some((share * tokens).round().min(most) as u32).filter(|tokens| *tokens > 1)
    }

    /// The tokens after the last chunk, where only the total is known. Two witnesses must agree: the total
    /// exceeds what the text is sure to hold, and the finish reason came about as late as that surplus would take.
    fn tail_by_time(&self, record: &Record, finish_us: Micros) -> Option<u32> {
        let (first, last) = (*record.timed_chunks().first()?, record.last_output_us()?);
        let (silence, tokens) = (finish_us.checked_sub(last)?, record.timed_tokens()?);
        let usual_gap = last.saturating_sub(first) / (record.timed_chunks().len() as u64 - 1).max(1);
        if silence < SHORTEST_TAIL_TIME || (silence as f64) < TOLERANCE * usual_gap as f64 {
            return None;
        }
        let reasoning = if record.hidden_reasoning { "" } else { self.reasoning };
        let words = self.text.split_whitespace().chain(reasoning.split_whitespace()).count();
        let surplus = f64::from(tokens) - words.max(record.timed_chunks().len()) as f64;
        let by_time = (f64::from(tokens) - 1.0) * silence as f64 / finish_us.saturating_sub(first) as f64;
        if by_time > TOLERANCE * surplus || by_time < SMALLEST_TAIL_SHARE * f64::from(tokens) {
            return None;
        }
        // Where the two about agree, the surplus is exact. Otherwise chunks held several tokens.
        Some(if TOLERANCE * by_time >= surplus { surplus } else { by_time.round() } as u32)
    }
}
