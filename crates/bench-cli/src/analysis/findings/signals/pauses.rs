//! Pauses that streams share, and that no prompt of ours accounts for.

use crate::analysis::findings::prelude::*;

/// A step varies by less than this on a steady server.
const PAUSE: Size = Size { factor: 2.2, ms: 12.0 };
/// Behind a router only the streams of one replica pause together, and so many replicas are looked for.
const MOST_REPLICAS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Pause {
    pub at: Micros,
    /// Beyond the usual gap.
    pub ms: f64,
    /// Tokens that had been held came right after it, so the engine had gone on.
    pub caught_up: bool,
    /// The earliest stream that had it.
    stream: usize,
}

pub struct Pauses<'a> {
    pub step: &'a Step,
    pub all: Vec<Pause>,
    pub usual_gap_ms: f64,
    /// For how long streams were running.
    pub watched_ms: f64,
}

impl<'a> Pauses<'a> {
    pub fn of(step: &'a Step) -> Option<Self> {
        let streams = Stream::all(step);
        let usual_gap_ms = median(spread(&streams, TELLING_STREAMS).filter_map(|one| one.gap_ms(ALWAYS)))?;
        // A slow replica's every step would be a pause beside the others'.
        let long = streams.iter().enumerate().flat_map(|(place, stream)| {
            let shortest_ms = PAUSE.over(stream.gap_ms(ALWAYS).unwrap_or(0.0).max(usual_gap_ms));
            stream.gaps().filter(move |gap| length_ms(*gap) >= shortest_ms).map(move |gap| (gap, place))
        });
        let (long, readings) = (long.sorted_unstable_by_key(|(gap, _)| gap.1).collect_vec(), readings(step));
        let ends = streams.iter().map(Stream::ends).sorted().collect_vec();
        let shared = |same: &[(Interval, usize)]| {
            let (gap, stream) = same.iter().copied().min_by_key(|(_, stream)| *stream)?;
            let begun = streams.partition_point(|one| one.begins() <= gap.0);
            let open = begun.saturating_sub(ends.partition_point(|at| *at < gap.1));
            let during = readings.iter().filter(|((from, to), _)| *from < gap.1 && *to > gap.0);
            let is_ours = || GROSS * during.map(|(_, ms)| ms).sum::<f64>() >= length_ms(gap);
            (same.len() >= open.min(2) && MOST_REPLICAS * same.len() >= open && !is_ours()).then(|| {
                let caught_up = catches_up(&streams[stream], gap, usual_gap_ms);
                Pause { at: gap.0, ms: length_ms(gap) - usual_gap_ms, caught_up, stream }
            })
        };
        let all = long.chunk_by(|a, b| to_ms(b.0.1 - a.0.1) < usual_gap_ms).filter_map(shared).collect();
        let (covered, _) = streams.iter().fold((0, 0), |(covered, until), stream| {
            (covered + stream.ends().saturating_sub(stream.begins().max(until)), stream.ends().max(until))
        });
        Some(Self { step, all, usual_gap_ms, watched_ms: to_ms(covered) })
    }

    pub fn lengths_from(&self, ms: f64) -> Vec<f64> {
        self.all.each(|pause| (pause.ms >= ms).then_some(pause.ms))
    }

    /// Among all pauses, or among those of one replica's stream.
    pub fn rhythm(&self) -> Option<Rhythm> {
        /// Nobody would look for the cause of shorter ones.
        const SHORTEST_MS: f64 = 40.0;
        [None].into_iter().chain((0..MOST_REPLICAS).map(Some)).find_map(|stream| {
            let own = self.all.those(|it| it.ms >= SHORTEST_MS && stream.is_none_or(|own| own == it.stream));
            let rhythm = Rhythm::of(own.iter().map(|pause| (to_ms(pause.at), pause.ms)))?;
            // A timer does not stop.
            (rhythm.count as f64 * rhythm.period_ms >= QUICK * self.watched_ms).then_some(rhythm)
        })
    }
}

/// Whether most of the tokens that were due during `gap` came right at its end.
pub fn catches_up(stream: &Stream, gap: Interval, usual_gap_ms: f64) -> bool {
    /// No step gives so many times its usual tokens.
    const PLAIN_BURST: f64 = 8.0;
    let each_step = stream.tokens_by(gap.0) / stream.within((0, gap.0)).len().max(1) as f64;
    let came = stream.tokens_by(gap.1 + (1e3 * usual_gap_ms / 2.0) as Micros) - stream.tokens_by(gap.0);
    came / each_step.max(1.0) >= (length_ms(gap) / usual_gap_ms / 2.0).clamp(CLEAR, PLAIN_BURST)
}

/// When each of the step's prompts waited for its first token, and the most that reading it can have taken.
fn readings(step: &Step) -> Vec<(Interval, f64)> {
    let tokens = |record: &Record| f64::from(prompt_tokens(record).unwrap_or(1).max(1));
    let new = step.sample.iter().filter(|record| record.shared_tokens == 0 && record.turn == 0);
    let per_token = least(new.filter_map(|record| Some(first_output_ms(record)? / tokens(record))));
    let most_ms = |one: &Record, waited| per_token.map_or(length_ms(waited), |ms| ms * tokens(one));
    let waits = step.sample.iter().map(|record| (record, (record.start_us, begun_at(record))));
    waits.map(|(record, waited)| (waited, most_ms(record, waited))).collect()
}
