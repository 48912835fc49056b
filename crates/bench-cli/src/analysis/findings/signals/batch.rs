//! How fast a step's streams ran while the most of them ran together.

use super::stream::{ALWAYS, Stream, TELLING_STREAMS, are_even, length_ms, spread, usual_tpot_ms};
use crate::analysis::findings::prelude::*;

#[derive(Clone, Copy, Debug)]
pub struct Batch {
    /// The streams that had begun when the first one ended.
    pub streams: u32,
    pub tpot_ms: f64,
    /// How many tokens the first stream had got when the last of them began.
    pub lead_tokens: f64,
    /// The tokens came as evenly as an engine makes them, so that `tpot_ms` is the engine's.
    pub is_even: bool,
}

impl Batch {
    pub fn of(step: &Step) -> Option<Self> {
        Self::watched(step).or_else(|| Self::unwatched(step))
    }

    fn watched(step: &Step) -> Option<Self> {
        let mut streams = Stream::all(step);
        let first_end = streams.iter().filter(|stream| stream.record.is_ok()).map(Stream::ends).min()?;
        streams.retain(|stream| !stream.record.is_failed() && stream.begins() <= first_end);
        let last_begin = streams.last()?.begins();
        let is_even = |stream: &Stream| {
            let gaps = stream.gaps().filter(|gap| gap.0 >= last_begin && gap.1 <= first_end);
            are_even(&gaps.map(length_ms).collect::<Vec<_>>())
        };
        Some(Self {
            is_even: CLEAR * share_of(spread(&streams, TELLING_STREAMS), is_even) >= 1.0,
            streams: streams.len() as u32,
            tpot_ms: usual_tpot_ms(&streams, (last_begin, first_end))
                .or_else(|| usual_tpot_ms(&streams, ALWAYS))?,
            lead_tokens: streams[0].tokens_by(last_begin),
        })
    }

    /// Where answers come whole, their time over their tokens has to do.
    fn unwatched(step: &Step) -> Option<Self> {
        let each = finished(step).filter_map(|record| {
            let tokens = record.output_tokens.filter(|_| step.summary.counts_tokens());
            Some(last_output_ms(record)? / f64::from(tokens.unwrap_or(record.asked_output_tokens).max(1)))
        });
        let streams = step.summary.requests.ok.min(step.summary.peak_in_flight) as u32;
        Some(Self { streams, tpot_ms: median(each)?, lead_tokens: 0.0, is_even: true })
    }

    pub fn tokens_per_s(&self) -> f64 {
        1e3 * f64::from(self.streams) / self.tpot_ms.max(f64::EPSILON)
    }
}
