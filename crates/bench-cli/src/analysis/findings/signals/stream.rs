//! A streamed answer as its deliveries. Tokens that came together are one delivery, so a gap is a step of the engine.

use crate::analysis::findings::prelude::*;

/// The events of one step may be written one by one, but no model makes a step this quickly.
const SAME_DELIVERY: Micros = 500;
/// With fewer gaps, one pause decides their median.
const FEWEST_GAPS: usize = 3;
/// So many streams show a step's pace as well as all would.
pub const TELLING_STREAMS: usize = 16;

/// From one moment to a later one.
pub type Interval = (Micros, Micros);
pub const ALWAYS: Interval = (0, Micros::MAX);

pub fn length_ms((from, to): Interval) -> f64 {
    to_ms(to.saturating_sub(from))
}

pub struct Stream<'a> {
    pub record: &'a Record,
    /// Each one's time, and the tokens up to and including it. Never empty.
    deliveries: Vec<(Micros, f64)>,
}

impl<'a> Stream<'a> {
    pub fn of(record: &'a Record) -> Option<Self> {
        let chunks = Some(&record.chunks_us).filter(|chunks| record.streamed && !chunks.is_empty())?;
        let counted = record.timed_tokens().filter(|_| record.is_ok());
        let each = counted.map_or(1.0, |tokens| (f64::from(tokens) / chunks.len() as f64).max(1.0));
        let (mut deliveries, mut tokens, mut previous) = (Vec::<(Micros, f64)>::new(), 0.0, 0);
        for (place, &at) in chunks.iter().enumerate() {
            tokens += record.chunk_tokens.get(place).map_or(each, |own| f64::from(*own));
            match deliveries.last_mut() {
                Some(last) if at.saturating_sub(previous) <= SAME_DELIVERY => last.1 = tokens,
                _ => deliveries.push((at, tokens)),
            }
            previous = at;
        }
        Some(Self { record, deliveries })
    }

    /// Those of the step's sample, by their first token.
    pub fn all(step: &'a Step) -> Vec<Self> {
        let mut streams: Vec<Self> = step.sample.iter().filter_map(Self::of).collect();
        streams.sort_by_key(Self::begins);
        streams
    }

    pub fn begins(&self) -> Micros {
        self.deliveries[0].0
    }

    pub fn ends(&self) -> Micros {
        self.deliveries[self.deliveries.len() - 1].0
    }

    pub fn spans(&self, (from, to): Interval) -> bool {
        self.begins() <= from && to <= self.ends()
    }

    pub fn gaps(&self) -> impl Iterator<Item = Interval> + '_ {
        self.deliveries.windows(2).map(|pair| (pair[0].0, pair[1].0))
    }

    fn within(&self, (from, to): Interval) -> &[(Micros, f64)] {
        let later = &self.deliveries[self.deliveries.partition_point(|(at, _)| *at < from)..];
        &later[..later.partition_point(|(at, _)| *at <= to)]
    }

    pub(super) fn deliveries_in(&self, interval: Interval) -> usize {
        self.within(interval).len()
    }

    pub fn tokens_by(&self, at: Micros) -> f64 {
        self.within((0, at)).last().map_or(0.0, |(_, tokens)| *tokens)
    }

    /// The typical time between two deliveries.
    pub fn gap_ms(&self, interval: Interval) -> Option<f64> {
        let deliveries = Some(self.within(interval)).filter(|all| all.len() > FEWEST_GAPS)?;
        median(deliveries.windows(2).map(|pair| length_ms((pair[0].0, pair[1].0))))
    }

    /// The typical time for a token. It is taken over a few gaps at once, so that a late delivery and the quick one
    /// after it cancel out.
    pub fn tpot_ms(&self, interval: Interval) -> Option<f64> {
        median(self.within(interval).windows(FEWEST_GAPS + 1).map(|run| {
            let (first, last) = (run[0], run[FEWEST_GAPS]);
            length_ms((first.0, last.0)) / (last.1 - first.1).max(1.0)
        }))
    }
}

/// Whether most gaps are near their median. An engine's steps are, but not what a frontend or a machine that is short
/// of processor time makes of them.
pub fn are_even(gaps_ms: &[f64]) -> bool {
    let Some(usual_ms) = median(gaps_ms.iter().copied()) else { return false };
    CLEAR * share_of(gaps_ms, |ms| (ms / usual_ms).max(usual_ms / ms) < CLEAR) >= 1.0
}

/// At most `most` of the items, evenly spaced.
pub fn spread<T>(items: &[T], most: usize) -> impl Iterator<Item = &T> {
    items.iter().step_by(items.len().div_ceil(most).max(1))
}

pub fn usual_gap_ms(streams: &[Stream]) -> Option<f64> {
    median(spread(streams, TELLING_STREAMS).filter_map(|stream| stream.gap_ms(ALWAYS)))
}

pub fn usual_tpot_ms(streams: &[Stream], interval: Interval) -> Option<f64> {
    median(spread(streams, TELLING_STREAMS).filter_map(|stream| stream.tpot_ms(interval)))
}

/// The engine's pace for one request, for comparing it with an equal one: its typical gap, or where tokens cannot be
/// watched, its whole time over its tokens.
pub fn pace_ms(record: &Record) -> Option<f64> {
    let whole = || Some(last_output_ms(record)? / f64::from(record.asked_output_tokens.max(1)));
    Stream::of(record).and_then(|stream| stream.gap_ms(ALWAYS)).or_else(whole)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_and_its_catch_up_leave_the_pace_as_it_was() {
        let record =
            Record::streamed_at(0, (0..40).map(|n| if (10..20).contains(&n) { 200 } else { 10 * n }));
        let stream = Stream::of(&record).unwrap();
        assert_eq!((stream.gap_ms(ALWAYS), stream.tpot_ms(ALWAYS)), (Some(10.0), Some(10.0)));
        assert_eq!(stream.tokens_by(200_000), 21.0);
    }

    #[test]
    fn several_tokens_a_step_make_one_gap() {
        let record = Record::streamed_at(0, (0..40).map(|n| n / 4 * 20));
        let stream = Stream::of(&record).unwrap();
        assert_eq!((stream.gap_ms(ALWAYS), stream.tpot_ms(ALWAYS)), (Some(20.0), Some(5.0)));
    }
}
