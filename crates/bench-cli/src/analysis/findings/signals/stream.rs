//! A streamed answer as its deliveries. Tokens that came together are one delivery, so a gap is a step of the engine.

use crate::analysis::findings::prelude::*;

/// The events of one step may be written one by one, but no model makes a step this quickly.
const SAME_DELIVERY: Micros = 500;
/// With fewer gaps, one pause decides their median.
const FEWEST_GAPS: usize = 3;
/// So many streams show a step's pace as well as all would.
pub const TELLING_STREAMS: usize = 16;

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
        step.sample.iter().filter_map(Self::of).sorted_by_key(Self::begins).collect()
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

    pub(super) fn within(&self, (from, to): Interval) -> &[(Micros, f64)] {
        let later = &self.deliveries[self.deliveries.partition_point(|(at, _)| *at < from)..];
        &later[..later.partition_point(|(at, _)| *at <= to)]
    }

    pub fn gaps_ms(&self, interval: Interval) -> Vec<f64> {
        self.within(interval).array_windows().map(|[from, to]| length_ms((from.0, to.0))).collect()
    }

    pub fn tokens_by(&self, at: Micros) -> f64 {
        self.within((0, at)).last().map_or(0.0, |(_, tokens)| *tokens)
    }

    /// The typical time between two deliveries.
    pub fn gap_ms(&self, interval: Interval) -> Option<f64> {
        Some(self.gaps_ms(interval)).filter(|all| all.len() >= FEWEST_GAPS).and_then(median)
    }

    /// The typical time for a token. It is taken over a few gaps at once, so that a late delivery and the quick one
    /// after it cancel out.
    pub fn tpot_ms(&self, interval: Interval) -> Option<f64> {
        let runs = self.within(interval).array_windows::<{ FEWEST_GAPS + 1 }>();
        median(runs.map(|[first, .., last]| length_ms((first.0, last.0)) / (last.1 - first.1).max(1.0)))
    }
}

/// Whether most gaps are near their median. An engine's steps are, but not what a frontend or a machine that is short
/// of processor time makes of them.
pub fn are_even(gaps_ms: &[f64]) -> bool {
    let Some(usual_ms) = median(gaps_ms) else { return false };
    CLEAR * share_of(gaps_ms, |ms| (ms / usual_ms).max(usual_ms / ms) < CLEAR) >= 1.0
}

/// At most `most` of the items, evenly spaced.
pub fn spread<T>(items: &[T], most: usize) -> impl Iterator<Item = &T> {
    items.iter().step_by(items.len().div_ceil(most).max(1))
}

/// From the last one's first token to the first one's last.
pub fn while_all_ran(streams: &[Stream]) -> Option<Interval> {
    streams.last().map(Stream::begins).zip(streams.iter().map(Stream::ends).min())
}

pub fn usual_tpot_ms(streams: &[Stream], interval: Interval) -> Option<f64> {
    median(spread(streams, TELLING_STREAMS).filter_map(|stream| stream.tpot_ms(interval)))
}

/// Unlike the mean, one pause of the server does not double it for a short answer.
pub fn typical_tpot_ms(record: &Record) -> Option<f64> {
    Stream::of(record)?.tpot_ms(ALWAYS).or(Some(record.tpot()? / 1e3))
}

/// Its whole time over its tokens. Chunks that were counted in their place may hold many.
pub fn whole_pace_ms(record: &Record) -> Option<f64> {
    let counted = record.output_tokens.filter(|_| record.output_source != Some(TokenSource::Chunks));
    Some(last_output_ms(record)? / f64::from(counted.unwrap_or(record.asked_output_tokens).max(1)))
}

/// The engine's pace for one request, for comparing it with an equal one.
pub fn pace_ms(record: &Record) -> Option<f64> {
    Stream::of(record).and_then(|stream| stream.gap_ms(ALWAYS)).or_else(|| whole_pace_ms(record))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_pause_and_its_catch_up_nor_several_tokens_a_step_blur_the_pace() {
        let record = Record::streamed_at(0, (0..40).map(|n| if n / 10 == 1 { 200 } else { 10 * n }));
        let stream = Stream::of(&record).unwrap();
        assert_eq!((stream.gap_ms(ALWAYS), stream.tpot_ms(ALWAYS)), (Some(10.0), Some(10.0)));
        assert_eq!(stream.tokens_by(200_000), 21.0);
        let record = Record::streamed_at(0, (0..40).map(|n| n / 4 * 20));
        let stream = Stream::of(&record).unwrap();
        assert_eq!((stream.gap_ms(ALWAYS), stream.tpot_ms(ALWAYS)), (Some(20.0), Some(5.0)));
    }
}
