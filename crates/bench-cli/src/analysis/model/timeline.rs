//! Finds the steps of one worker in the times of its streams' chunks.

use std::ops::Range;

use super::stretch::{Request, Stretch};
use crate::analysis::stats::{median, quantile};
use crate::data::costs::Extras;
use crate::data::record::Record;
use crate::data::units::{Micros, to_ms};

/// The chunks of one step follow each other closely. A gap of this part of a short step lies between two.
const GAP_BETWEEN_STEPS: f64 = 0.5;
/// A stream that misses so many steps, and as many again as its next chunk holds, was taken out of the batch.
const MISSED_STEPS: f64 = 6.0;
/// Rounds in which no request comes or goes are joined up to so many steps, which evens out the chunks' jitter.
const JOINED_STEPS: f64 = 16.0;
/// From so many tokens a chunk on, the chunks no longer mark every step.
pub const SEVERAL_TOKENS: f64 = 1.5;

/// The time between two bursts of chunks. It is one step where each chunk is one token and comes at once.
#[derive(Clone, Copy, Debug, Default)]
pub struct Round {
    pub begin_ms: f64,
    pub end_ms: f64,
    /// The tokens that came, for each stream.
    pub steps: f64,
    /// The requests that were decoding, and the tokens of their contexts.
    pub streams: f64,
    pub kv_tokens: f64,
    /// Accepted drafts ended an answer, so an engine that plans ahead has one more step under way for it.
    pub ends_by_drafts: bool,
}

/// A request's time in the batch. One that was preempted has several.
#[derive(Clone, Copy, Debug)]
pub struct Stint<'a> {
    pub record: &'a Request<'a>,
    pub arrived_ms: f64,
    /// What had to be in the KV cache before its first token.
    pub prompt_tokens: f64,
    pub first_round: usize,
    pub last_round: usize,
    pub is_resumed: bool,
}

pub struct Timeline<'a> {
    pub rounds: Vec<Round>,
    /// By their first tokens.
    pub stints: Vec<Stint<'a>>,
    /// The requests that got no token.
    pub unanswered: Vec<&'a Request<'a>>,
    /// The rounds in which all of the load is known.
    pub known: Range<usize>,
    /// With drafts, a chunk is one step whatever it holds, and this is 1.
    pub tokens_per_chunk: f64,
    pub extras: Extras,
}

#[derive(Clone, Copy)]
struct Chunk {
    at: Micros,
    stream: usize,
    tokens: f64,
    steps: f64,
    round: usize,
    /// It is the first of a stint.
    begins: bool,
}

impl Stretch<'_> {
    /// One for each worker that answered.
    pub fn timelines(&self, has_drafts: bool) -> Vec<Timeline<'_>> {
        let timeline = |requests| Timeline::new(requests, self.whole.clone(), self.extras, has_drafts);
        self.by_worker().filter_map(timeline).collect()
    }
}

impl<'a> Timeline<'a> {
    /// `requests` are all that the worker served within `whole`.
    pub fn new(
        requests: Vec<&'a Request<'a>>,
        whole: Range<Micros>,
        extras: Extras,
        has_drafts: bool,
    ) -> Option<Self> {
        let (streams, unanswered): (Vec<&Request>, Vec<&Request>) =
            requests.into_iter().partition(|record| !record.chunks_us.is_empty());
        let usual_tokens =
            median(streams.iter().filter_map(|record| usual_chunk(record))).unwrap_or(1.0).max(1.0);
        let tokens_per_chunk = if has_drafts { 1.0 } else { usual_tokens };
        let mut chunks: Vec<Chunk> = streams
            .iter()
            .enumerate()
            .flat_map(|(stream, record)| chunks_of(record, stream, usual_tokens, has_drafts))
            .collect();
        chunks.sort_by_cached_key(|chunk| chunk.at);
        let token_gaps = streams.iter().filter_map(|record| {
            let gaps = record.chunks_us.windows(2).map(|pair| pair[1].saturating_sub(pair[0]) as f64);
            Some(median(gaps.take(JOINED_STEPS as usize))? / tokens_per_chunk)
        });
        // A worker that only prefills has no gaps. Its shortest answers took a step, and the way there.
        let half_answers = streams.iter().filter_map(|record| Some(record.ttft()? as f64 / 2.0));
        let short_step = quantile(token_gaps, 0.1).or_else(|| quantile(half_answers, 0.0)).unwrap_or(0.0);
        number_rounds(&mut chunks, streams.len(), (short_step * GAP_BETWEEN_STEPS).max(1e3) as Micros);
        let first_start = to_ms(streams.iter().map(|record| record.start_us).min()?);
        let (mut rounds, mut stints) = tally(&chunks, &streams, first_start);
        if mark_resumptions(&mut chunks, &rounds, streams.len()) {
            (rounds, stints) = tally(&chunks, &streams, first_start);
        }
        if tokens_per_chunk >= SEVERAL_TOKENS {
            spread_steps(&chunks, &mut rounds, streams.len(), to_ms(short_step as Micros));
        }
        let mut timeline = Self { rounds, stints, unanswered, known: 0..0, tokens_per_chunk, extras };
        timeline.join_quiet_rounds();
        timeline.known = timeline.known_rounds(whole);
        Some(timeline)
    }

    /// The round that was under way at that time, or one past the last.
    pub fn round_at(&self, ms: f64) -> usize {
        self.rounds.partition_point(|round| round.end_ms <= ms)
    }

    fn known_rounds(&self, whole: Range<Micros>) -> Range<usize> {
        let from = self.rounds.partition_point(|round| round.end_ms <= to_ms(whole.start));
        let mut to = self.round_at(to_ms(whole.end));
        // After the last first token, the engine may have worked on a prompt that the deadline then cut off.
        let last_first = self.stints.last().map_or(0, |stint| stint.first_round);
        let waited_on =
            |record: &&&Request| !record.is_failed() && self.round_at(to_ms(record.end_us)) > last_first;
        for record in self.unanswered.iter().filter(waited_on) {
            to = to.min(self.round_at(to_ms(record.start_us)).max(last_first + 1));
        }
        from.min(to)..to
    }

    fn join_quiet_rounds(&mut self) {
        let mut open = vec![0_i64; self.rounds.len() + 2];
        let mut keep_apart = |first: usize, last: usize| {
            open[first.min(last)] += 1;
            open[last + 1] -= 1;
        };
        for stint in &self.stints {
            keep_apart(self.round_at(stint.arrived_ms), stint.first_round);
            keep_apart(stint.last_round, stint.last_round);
        }
        let (mut joined, mut places) = (Vec::<Round>::new(), Vec::new());
        let (mut events, mut last_was_quiet) = (0, false);
        for (round, change) in self.rounds.iter().zip(open) {
            events += change;
            match joined.last_mut() {
                Some(last)
                    if last_was_quiet && events == 0 && last.steps < JOINED_STEPS && round.steps > 0.0 =>
                {
                    last.steps += round.steps;
                    last.kv_tokens += (round.kv_tokens - last.kv_tokens) * round.steps / last.steps;
                    last.end_ms = round.end_ms;
                }
                _ => joined.push(*round),
            }
            last_was_quiet = events == 0;
            places.push(joined.len() - 1);
        }
        self.rounds = joined;
        for stint in &mut self.stints {
            (stint.first_round, stint.last_round) = (places[stint.first_round], places[stint.last_round]);
        }
    }
}

/// The tokens in a chunk after the first, where something other than the chunks counted them.
fn mean_chunk(record: &Record) -> Option<f64> {
    let later_chunks = record.timed_chunks().len().checked_sub(1).filter(|chunks| *chunks > 0)?;
    let with_text = record.later_tokens()?.saturating_sub(record.textless_tokens.unwrap_or(0));
    (record.is_ok() && with_text > 0).then(|| f64::from(with_text) / later_chunks as f64)
}

fn usual_chunk(record: &Record) -> Option<f64> {
    median(record.chunk_tokens.iter().skip(1).map(|tokens| f64::from(*tokens))).or_else(|| mean_chunk(record))
}

/// Chunks that came in one read count as one.
fn chunks_of(record: &Record, stream: usize, usual_tokens: f64, has_drafts: bool) -> Vec<Chunk> {
    let each = mean_chunk(record).unwrap_or(usual_tokens);
    let is_counted = record.chunk_tokens.len() == record.chunks_us.len();
    let mut chunks: Vec<Chunk> = Vec::with_capacity(record.chunks_us.len());
    for (place, at) in record.chunks_us.iter().enumerate() {
        let tokens = match place {
            _ if is_counted => record.chunk_tokens[place].into(),
            0 => record.first_chunk_tokens.or(record.estimated_first_chunk_tokens).unwrap_or(1).into(),
            _ => each,
        };
        let steps = if has_drafts { 1.0 } else { tokens };
        match chunks.last_mut() {
            Some(last) if last.at >= *at => {
                (last.tokens, last.steps) = (last.tokens + tokens, last.steps + steps)
            }
            _ => chunks.push(Chunk { at: *at, stream, tokens, steps, round: 0, begins: place == 0 }),
        }
    }
    chunks
}

/// A round holds at most one chunk of a stream. When one comes again, the round ended at the widest gap since.
fn number_rounds(chunks: &mut [Chunk], streams: usize, wide_gap: Micros) {
    let (mut last_seen, mut begins_round, mut open_from) =
        (vec![None; streams], vec![false; chunks.len()], 0);
    let gap_before = |place: usize| chunks[place].at - chunks[place.saturating_sub(1)].at;
    for (place, chunk) in chunks.iter().enumerate() {
        let earlier = last_seen[chunk.stream].replace(place).filter(|earlier| *earlier >= open_from);
        let cut = match earlier {
            _ if gap_before(place) > wide_gap => Some(place),
            Some(earlier) => (earlier + 1..=place).max_by_key(|later| gap_before(*later)),
            None => None,
        };
        if let Some(cut) = cut {
            (begins_round[cut], open_from) = (true, cut);
        }
    }
    let mut round = 0;
    for (chunk, begins) in chunks.iter_mut().zip(begins_round) {
        round += usize::from(begins);
        chunk.round = round;
    }
}

fn tally<'a>(
    chunks: &[Chunk],
    streams: &[&'a Request<'a>],
    first_start_ms: f64,
) -> (Vec<Round>, Vec<Stint<'a>>) {
    let mut ends = vec![false; chunks.len()];
    let mut next_begins = vec![true; streams.len()];
    for (chunk, end) in chunks.iter().zip(&mut ends).rev() {
        *end = std::mem::replace(&mut next_begins[chunk.stream], chunk.begins);
    }
    let mut contexts: Vec<f64> = streams.iter().map(|record| record.prompt_tokens()).collect();
    let mut current: Vec<Option<usize>> = vec![None; streams.len()];
    let (mut rounds, mut stints) = (Vec::<Round>::new(), Vec::<Stint>::new());
    let (mut decoding, mut kv_tokens, mut ends) = (0.0, 0.0, ends.into_iter());
    for burst in chunks.chunk_by(|a, b| a.round == b.round) {
        let begin_ms = rounds.last().map_or(first_start_ms, |last| last.end_ms);
        let end_ms = to_ms(burst[0].at);
        let mut round = Round { begin_ms, end_ms, streams: decoding, kv_tokens, ..Round::default() };
        for (chunk, is_last) in burst.iter().zip(&mut ends) {
            let (record, context) = (streams[chunk.stream], &mut contexts[chunk.stream]);
            if chunk.begins {
                let earlier = current[chunk.stream].replace(stints.len());
                stints.push(Stint {
                    record,
                    arrived_ms: earlier
                        .map_or(to_ms(record.start_us), |earlier| rounds[stints[earlier].last_round].end_ms),
                    prompt_tokens: *context,
                    first_round: chunk.round,
                    last_round: chunk.round,
                    is_resumed: earlier.is_some(),
                });
                (decoding, kv_tokens) = (decoding + 1.0, kv_tokens + *context);
            } else {
                round.steps += chunk.steps / round.streams.max(1.0);
            }
            (*context, kv_tokens) = (*context + chunk.tokens, kv_tokens + chunk.tokens);
            if let Some(stint) = current[chunk.stream].filter(|_| is_last) {
                stints[stint].last_round = chunk.round;
                round.ends_by_drafts |= chunk.tokens > chunk.steps && !record.chunk_tokens.is_empty();
                (decoding, kv_tokens) = (decoding - 1.0, kv_tokens - *context);
            }
        }
        rounds.push(round);
    }
    stints.sort_by(|a, b| a.first_round.cmp(&b.first_round).then(a.arrived_ms.total_cmp(&b.arrived_ms)));
    (rounds, stints)
}

/// A chunk of ten tokens says that ten steps lie in the rounds since the last one, but not in which. Scales the
/// rounds' steps again and again until they agree with all chunks.
fn spread_steps(chunks: &[Chunk], rounds: &mut [Round], streams: usize, short_step_ms: f64) {
    const PASSES: usize = 25;
    let (mut last_round, mut spans) = (vec![0; streams], Vec::new());
    rounds
        .iter_mut()
        .for_each(|round| round.steps = ((round.end_ms - round.begin_ms) / short_step_ms.max(1e-3)).max(0.1));
    for chunk in chunks {
        let from = std::mem::replace(&mut last_round[chunk.stream], chunk.round) + 1;
        if chunk.begins {
            // Its time went to a prompt.
            rounds[chunk.round].steps = rounds[chunk.round].steps.min(1.0);
        } else {
            spans.push((from..chunk.round + 1, chunk.steps));
        }
    }
    for _ in 0..PASSES {
        let (before, mut changes) = (steps_before(rounds), vec![0.0; rounds.len() + 1]);
        for (span, tokens) in &spans {
            let factor = tokens / (before[span.end] - before[span.start]).max(1e-9);
            changes[span.start] += factor;
            changes[span.end] -= factor;
        }
        let mut factors = 0.0;
        for (round, change) in rounds.iter_mut().zip(changes) {
            factors += change;
            round.steps *= if round.streams > 0.0 { factors.max(0.0) / round.streams } else { 0.0 };
        }
    }
}

/// For each round, and for the end.
fn steps_before(rounds: &[Round]) -> Vec<f64> {
    let mut before = vec![0.0];
    rounds.iter().enumerate().for_each(|(place, round)| before.push(before[place] + round.steps));
    before
}

/// Whether any stream stood still while the others went on.
fn mark_resumptions(chunks: &mut [Chunk], rounds: &[Round], streams: usize) -> bool {
    let steps_until = &steps_before(rounds)[1..];
    let (mut last_steps, mut found) = (vec![0.0; streams], false);
    for chunk in chunks {
        let passed = steps_until[chunk.round]
            - std::mem::replace(&mut last_steps[chunk.stream], steps_until[chunk.round]);
        if !chunk.begins && passed > 2.0 * chunk.steps + MISSED_STEPS {
            (chunk.begins, found) = (true, true);
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_that_stands_still_while_another_goes_on_has_two_stints() {
        let steady = Record::streamed_at(0, (1..=60).map(|step| step * 10));
        let preempted = Record::streamed_at(0, (1..=10).chain(41..=50).map(|step| step * 10));
        let records = [steady, preempted];
        let stretch = Stretch::as_one_worker(&records);
        let timeline = &stretch.timelines(false)[0];
        let resumed: Vec<_> = timeline.stints.iter().filter(|stint| stint.is_resumed).collect();
        assert_eq!((resumed.len(), resumed[0].arrived_ms, resumed[0].prompt_tokens), (1, 100.0, 10.0));
        let streams_at = |ms| timeline.rounds[timeline.round_at(ms)].streams;
        assert_eq!([55.0, 255.0, 455.0, 555.0].map(streams_at), [2.0, 1.0, 2.0, 1.0]);
        assert_eq!(timeline.rounds.iter().map(|round| round.steps).sum::<f64>(), 59.0);
    }
}
