//! Requests that were cut off. They never ended, but they tell how long they took at least.

use super::histogram::Histogram;
use crate::data::metric::{Metric, Statistic};
use crate::data::record::{Outcome, Record};
use crate::data::units::SECOND;

/// A wait is far past those of the finished requests when it is this many times the longest of its kind…
const FAR_PAST: f64 = 4.0;
/// …and longer than a hiccup of a healthy server.
const SHORTEST_STUCK: f64 = SECOND as f64;

/// Times are in microseconds.
#[derive(Clone, Copy, Debug)]
pub struct Unfinished {
    /// In the order of `Metric::EVERY`; absent where the request says nothing of a metric, or has a true sample.
    lower_bounds: [Option<f64>; 5],
    longest_gap: Option<f64>,
    /// Since its last output, or else since it was sent.
    pub silence: f64,
    /// From its start to its last output.
    pub served_for: Option<f64>,
    streamed: bool,
    cancelled: bool,
    input_tokens: Option<u32>,
    pub asked_output_tokens: u32,
}

/// The most that any request of a step waited before it went on, and the most that one was asked for.
pub struct Longest {
    pub first_output: f64,
    /// Between two chunks, or after the last.
    pub gap: f64,
    /// Also of the requests that were still being served.
    pub request: f64,
    pub input_tokens: Option<f64>,
    pub output_tokens: f64,
}

impl Unfinished {
    pub fn of(record: &Record) -> Option<Self> {
        // A user who hangs up on an answer that is under way was being served.
        let was_served = record.cancelled && !record.chunks_us.is_empty();
        (record.outcome == Outcome::CutOff && !was_served).then_some(())?;
        let since = |at: &u64| record.end_us.saturating_sub(*at) as f64;
        let (age, stream) =
            (since(&record.planned_us), if record.streamed { &record.chunks_us[..] } else { &[] });
        let ttft = (record.streamed && stream.is_empty()).then_some(age);
        let first_answer = (record.streamed && record.answer_us.is_none()).then_some(age);
        // Had every token that was still due come at once, this would have been its TPOT.
        let most_tokens = record.asked_output_tokens.max(record.output_tokens.unwrap_or(0));
        let tpot =
            stream.first().filter(|_| most_tokens > 1).map(|first| since(first) / f64::from(most_tokens - 1));
        let gaps = stream.windows(2).map(|pair| pair[1].saturating_sub(pair[0]) as f64);
        Some(Self {
            lower_bounds: [ttft, tpot, stream.last().map(since), Some(age), first_answer],
            longest_gap: gaps.reduce(f64::max).filter(|_| !record.only_ends),
            silence: since(&record.last_output_us().unwrap_or(record.start_us)),
            served_for: record.last_output_us().map(|last| last.saturating_sub(record.start_us) as f64),
            streamed: record.streamed,
            cancelled: record.cancelled,
            input_tokens: record.asked_input_tokens,
            asked_output_tokens: record.asked_output_tokens,
        })
    }

    /// `longest_tail` is the longest that a successful stream stayed open after its last text. A silence within
    /// that may be such a tail, which is no gap.
    pub fn lower_bound(&self, metric: Metric, statistic: Statistic, longest_tail: f64) -> Option<f64> {
        let bound = self.lower_bounds[metric as usize];
        if metric != Metric::Itl {
            return bound;
        }
        // Without its ordinary gaps, its longest would weigh too much in any other statistic.
        let longest_gap = self.longest_gap.filter(|_| statistic == Statistic::Max);
        bound.filter(|silence| *silence > longest_tail).into_iter().chain(longest_gap).reduce(f64::max)
    }

    pub fn is_stuck(&self, longest: &Longest) -> bool {
        // A request that is larger than any that finished may take longer by as much.
        let input = self
            .input_tokens
            .zip(longest.input_tokens)
            .map_or(1.0, |(own, most)| f64::from(own) / most.max(1.0));
        let output = f64::from(self.asked_output_tokens) / longest.output_tokens.max(1.0);
        let allowed = match (self.served_for.is_some(), self.streamed) {
            // Another request's prefill may hold a stream up.
            (true, _) => (FAR_PAST * longest.gap).max(longest.first_output),
            // It may be in the queue, behind requests that are still running.
            (false, true) => (FAR_PAST * longest.first_output * input.max(1.0)).max(2.0 * longest.request),
            (false, false) => FAR_PAST * longest.request * input.max(output).max(1.0),
        };
        !self.cancelled && self.silence > allowed.max(SHORTEST_STUCK)
    }
}

/// A statistic of finished samples, lower bounds, and `misses` that are infinitely slow. A lower bound counts
/// where it lies above what the rest give; below that, its request could still have ended on either side.
pub fn with_lower_bounds(
    finished: &Histogram,
    lower_bounds: impl Iterator<Item = f64>,
    statistic: Statistic,
    misses: u64,
) -> Option<f64> {
    let without = finished.get_with_misses(statistic, misses)?;
    let mut above = lower_bounds.filter(|bound| *bound > without).peekable();
    if above.peek().is_none() {
        return Some(without);
    }
    let mut all = finished.clone();
    above.for_each(|bound| all.add(bound));
    all.get_with_misses(statistic, misses)
}
