//! How many requests a server ran at once, where it kept others waiting.
//!
//! A server that is short of compute also keeps requests waiting, but it begins another whenever a prefill ends.
//! One with a limit begins none until a running request is done.

use super::clumps::clumps;
use super::stream::{Stream, spread};
use crate::analysis::findings::scope::{
    finished, first_output_ms, last_output_ms, least, most, prompt_tokens,
};
use crate::analysis::stats::{Step, median, peak_overlap};
use crate::data::plan::Mode;
use crate::data::record::Record;
use crate::data::units::{Micros, SECOND, to_ms};

/// What one step shows of a limit.
#[derive(Clone, Copy)]
pub struct Limit<'a> {
    pub step: &'a Step,
    pub admitted: u64,
    /// The step alone rules out a want of compute.
    pub is_cap: bool,
    /// Seen in how answers end, since their tokens cannot be watched.
    pub by_waves: bool,
}

impl Limit<'_> {
    /// The tokens that the admitted requests held.
    pub fn tokens(&self) -> f64 {
        if self.by_waves { self.admitted as f64 * request_tokens(self.step) } else { most_tokens(self.step) }
    }
}

/// The prompt and answer of the step's mean request.
pub fn request_tokens(step: &Step) -> f64 {
    let lengths = step.summary.mean_lengths;
    lengths.input.or(lengths.asked_input).unwrap_or(0.0) + lengths.output.unwrap_or(0.0)
}

/// The most tokens that streams held at once. A stream that stands still may have been preempted, and holds none.
pub fn most_tokens(step: &Step) -> f64 {
    const MOMENTS: usize = 24;
    const STANDSTILL: Micros = 400_000;
    let streams = Stream::all(step);
    let held = |at: Micros| -> f64 {
        let is_running = |stream: &&Stream| {
            stream.spans((at, at)) && stream.deliveries_in((at.saturating_sub(STANDSTILL), at)) > 0
        };
        let own =
            |stream: &Stream| f64::from(prompt_tokens(stream.record).unwrap_or(0)) + stream.tokens_by(at);
        streams.iter().filter(is_running).map(own).sum()
    };
    most(spread(&streams, MOMENTS).flat_map(|stream| [stream.begins(), stream.ends()]).map(held))
        .unwrap_or(0.0)
}

/// Whether too few deliveries make up an answer to see when it was being generated.
pub fn hides_its_tokens(step: &Step) -> bool {
    const FEWEST_CLUMPS: f64 = 7.0;
    let tokens = step.summary.mean_lengths.asked_output.unwrap_or(0.0);
    step.plan.mode == Mode::NonStream
        || clumps(step).is_some_and(|clumps| tokens < FEWEST_CLUMPS * clumps.tokens)
}

pub fn most_streams(step: &Step) -> u64 {
    peak_overlap(streams(step).into_iter().map(|stream| (stream.from, stream.to)))
}

/// Absent when all that were in flight ran together.
pub fn limit(step: &Step) -> Option<Limit<'_>> {
    if hides_its_tokens(step) {
        return waves(step);
    }
    let streams = streams(step);
    let admitted = most_streams(step);
    let present = peak_overlap(in_line(step).map(|record| (record.start_us, record.end_us)));
    let is_crowded = step.summary.concurrency.is_some() && present >= admitted + (admitted / 4).max(2);
    (1..present).contains(&admitted).then(|| Limit {
        step,
        admitted,
        // A single long wait may be a slow prefill. With many requests waiting, it means a cap.
        is_cap: holds(step, &streams, admitted) >= if is_crowded { 1 } else { 2 },
        by_waves: false,
    })
}

/// The requests that ran or waited their turn. One that was refused did not, nor one that an idle server left hanging.
fn in_line(step: &Step) -> impl Iterator<Item = &Record> {
    let idle_from = step.sample.iter().filter_map(Record::last_output_us).max().unwrap_or(0);
    let was_forgotten =
        move |record: &Record| record.chunks_us.is_empty() && record.end_us > idle_from + SECOND;
    step.sample.iter().filter(move |record| !record.is_failed() && !was_forgotten(record))
}

struct Lifetime<'a> {
    record: &'a Record,
    from: Micros,
    to: Micros,
}

/// By first token. Each ends a chunk early, since its last token and its successor's first may swap on the way.
fn streams(step: &Step) -> Vec<Lifetime<'_>> {
    let stream = |record| match Record::is_failed(record) {
        false => match record.chunks_us[..] {
            [from, .., to, _] if from < to => Some(Lifetime { record, from, to }),
            _ => None,
        },
        true => None,
    };
    let mut streams: Vec<Lifetime> = step.sample.iter().filter_map(stream).collect();
    streams.sort_by_key(|stream| stream.from);
    streams
}

/// How often, with `admitted` streams flowing, another request was left waiting for much longer than a prefill.
fn holds(step: &Step, streams: &[Lifetime], admitted: u64) -> usize {
    const SHORTEST_HOLD_MS: f64 = 10.0;
    let Some(prefill_ms) = prefill_ms(step, &streams[..admitted as usize]) else { return 0 };
    let mut holds = 0;
    let mut by_start: Vec<&Record> = in_line(step).collect();
    by_start.sort_by_key(|record| record.start_us);
    let begun_at = |record: &Record| record.chunks_us.first().copied().unwrap_or(record.end_us);
    let (mut open, mut oldest_waiting) = (std::collections::BTreeSet::new(), 0);
    for (place, stream) in streams.iter().enumerate() {
        while open.first().is_some_and(|(to, _)| *to <= stream.from) {
            open.pop_first();
        }
        open.insert((stream.to, place));
        let Some(&(freed_at, first_done)) = open.first().filter(|_| open.len() as u64 == admitted) else {
            continue;
        };
        while by_start.get(oldest_waiting).is_some_and(|record| begun_at(record) <= freed_at) {
            oldest_waiting += 1;
        }
        let Some(waiting) = by_start.get(oldest_waiting) else { break };
        let since = stream.from.max(waiting.start_us);
        // A pause of the whole server is no hold, so the longest gap does not count.
        let chunks = &streams[first_done].record.chunks_us;
        let gaps = || {
            chunks
                .windows(2)
                .filter(|pair| pair[0] >= since && pair[1] <= freed_at)
                .map(|p| to_ms(p[1].saturating_sub(p[0])))
        };
        let flowing_ms = gaps().sum::<f64>() - most(gaps()).unwrap_or(0.0);
        holds += usize::from(gaps().count() >= 6 && flowing_ms >= SHORTEST_HOLD_MS.max(2.0 * prefill_ms));
    }
    holds
}

/// The most that beginning one more stream should take, from how the first ones began.
fn prefill_ms(step: &Step, first_wave: &[Lifetime]) -> Option<f64> {
    let longest = f64::from(
        step.sample.iter().filter_map(|r| r.asked_input_tokens.or(r.input_tokens)).max().unwrap_or(1),
    );
    let scaled = |ms: f64, record: &Record| {
        let own = prompt_tokens(record)
            .map_or(longest, |tokens| tokens.saturating_sub(record.cached_tokens.unwrap_or(0)).into());
        ms * (longest / own.max(1.0)).max(1.0)
    };
    let alone =
        least(step.sample.iter().filter_map(|record| Some(scaled(first_output_ms(record)?, record))))?;
    let spacings = first_wave
        .windows(2)
        .map(|pair| to_ms(pair[1].from.saturating_sub(pair[0].from.max(pair[1].record.start_us))));
    most(spacings.chain([alone]))
}

/// Equal requests that start together also end together, unless some had to wait for the others to end.
fn waves(step: &Step) -> Option<Limit<'_>> {
    let first_end = finished(step).map(|record| record.end_us).min()?;
    let together: Vec<&Record> = finished(step).filter(|record| record.start_us < first_end).collect();
    let service_ms = least(together.iter().filter_map(|record| last_output_ms(record)))?;
    let asked = together.first()?.asked_output_tokens;
    let size = |record: &&Record| record.output_tokens.map_or(record.output_chars as f64, f64::from);
    let (shortest, longest) = (least(together.iter().map(size))?, most(together.iter().map(size))?);
    let last_start = together.iter().map(|record| record.start_us).max()?;
    // Batches of prefill make waves too, so the time must go to decoding.
    let is_decoding =
        asked >= 16 && together.iter().all(|r| r.asked_input_tokens.is_some_and(|input| input / 4 <= asked));
    let started_together =
        to_ms(last_start - step.sample.iter().map(|r| r.start_us).min()?) < 0.5 * service_ms;
    (is_decoding && started_together && shortest >= 0.8 * longest).then_some(())?;

    let mut ends: Vec<f64> = together.iter().map(|record| to_ms(record.end_us)).collect();
    ends.sort_by(f64::total_cmp);
    let waves: Vec<&[f64]> = ends.chunk_by(|earlier, later| later - earlier < 0.3 * service_ms).collect();
    let [full @ .., rest] = &waves[..] else { return None };
    let admitted = full.first()?.len();
    let period_ms = median(waves.windows(2).map(|pair| pair[1][0] - pair[0][0]))?;
    (full.iter().all(|wave| wave.len() == admitted)
        && rest.len() <= admitted
        && period_ms >= 0.4 * service_ms)
        .then_some(Limit { step, admitted: admitted as u64, is_cap: full.len() >= 2, by_waves: true })
}
