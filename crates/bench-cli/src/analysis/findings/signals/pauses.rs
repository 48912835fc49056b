//! Pauses that streams share, and that no prompt of ours accounts for.

use super::stream::{Interval, Stream, length_ms, usual_gap_ms};
use crate::analysis::findings::scope::{first_output_ms, least, prompt_tokens};
use crate::analysis::stats::{Step, median, quantile};
use crate::data::record::Record;
use crate::data::units::{Micros, to_ms};

/// A step varies by less than this factor on a steady server, and by less than this time on a fast one.
const LEAST_FACTOR: f64 = 2.2;
const LEAST_EXCESS_MS: f64 = 12.0;
/// Behind a router, only the streams of one replica pause together.
const LEAST_SHARE_OF_STREAMS: f64 = 0.25;

#[derive(Clone, Copy, Debug)]
pub struct Pause {
    pub at: Micros,
    /// The whole gap, as a stream had it.
    pub ms: f64,
    /// Tokens that had been held came right after it, so the engine had gone on.
    pub caught_up: bool,
    /// The earliest stream that had it.
    stream: usize,
}

pub struct Pauses {
    pub all: Vec<Pause>,
    pub usual_gap_ms: f64,
    /// For how long streams were running.
    pub watched_ms: f64,
}

/// Pauses that come like clockwork.
pub struct Rhythm {
    pub count: usize,
    pub period_ms: f64,
    pub pause_ms: f64,
}

impl Pauses {
    pub fn of(step: &Step) -> Option<Self> {
        let streams = Stream::all(step);
        let usual_gap_ms = usual_gap_ms(&streams)?;
        let shortest_ms = (LEAST_FACTOR * usual_gap_ms).max(usual_gap_ms + LEAST_EXCESS_MS);
        let mut long: Vec<(Interval, usize)> = Vec::new();
        for (place, stream) in streams.iter().enumerate() {
            long.extend(stream.gaps().filter(|gap| length_ms(*gap) >= shortest_ms).map(|gap| (gap, place)));
        }
        long.sort_unstable_by_key(|((_, to), _)| *to);
        let (usual, arrivals) = ((1e3 * usual_gap_ms) as Micros, Arrivals::of(step));
        let (begins, ends) = (sorted(&streams, Stream::begins), sorted(&streams, Stream::ends));
        let shared = |same: &[(Interval, usize)]| {
            let (gap, stream) = same.iter().copied().min_by_key(|(_, stream)| *stream)?;
            let open = (begins.partition_point(|at| *at <= gap.0))
                .saturating_sub(ends.partition_point(|at| *at < gap.1));
            let is_shared =
                same.len() >= open.min(2) && same.len() as f64 >= LEAST_SHARE_OF_STREAMS * open as f64;
            (is_shared && !arrivals.explain(gap)).then(|| Pause {
                at: gap.0,
                ms: length_ms(gap),
                caught_up: catches_up(&streams[stream], gap, usual_gap_ms),
                stream,
            })
        };
        let all = long.chunk_by(|a, b| b.0.1 - a.0.1 < usual).filter_map(shared).collect();
        Some(Self { all, usual_gap_ms, watched_ms: covered_ms(&streams) })
    }

    /// The part of the time that the pauses took, for streams that had them.
    pub fn share_of_time(&self, pauses: &[Pause]) -> f64 {
        pauses.iter().map(|pause| pause.ms - self.usual_gap_ms).sum::<f64>() / self.watched_ms.max(1.0)
    }

    pub fn longer_than(&self, ms: f64) -> Vec<Pause> {
        self.all.iter().copied().filter(|pause| pause.ms - self.usual_gap_ms >= ms).collect()
    }

    /// Among all pauses, or among those of one replica's stream.
    pub fn rhythm(&self) -> Option<Rhythm> {
        /// Below this, the scheduler of a busy machine makes pauses too.
        const SHORTEST_MS: f64 = 40.0;
        const MOST_REPLICAS: usize = 4;
        let pauses = self.longer_than(SHORTEST_MS);
        let of_stream = |stream| pauses.iter().copied().filter(|pause| pause.stream == stream).collect();
        rhythm(pauses.clone()).or_else(|| (0..MOST_REPLICAS).map(of_stream).find_map(rhythm))
    }
}

fn rhythm(mut pauses: Vec<Pause>) -> Option<Rhythm> {
    /// Much shorter pauses among the long ones are noise.
    const LEAST_LIKENESS: f64 = 0.35;
    const LEAST_SHARE_ON_TIME: f64 = 0.75;
    /// A busy machine makes many pauses up to this long, so these must keep time more closely.
    const LONGEST_HICCUP_MS: f64 = 120.0;
    const HICCUP_STRICTNESS: f64 = 0.4;
    let long_ms = quantile(pauses.iter().map(|pause| pause.ms), 0.8)?;
    pauses.retain(|pause| pause.ms >= LEAST_LIKENESS * long_ms);
    let intervals: Vec<f64> = pauses.windows(2).map(|pair| length_ms((pair[0].at, pair[1].at))).collect();
    let period_ms = median(intervals.iter().copied())?;
    // Few intervals can be alike by chance, unless they are very much so.
    let tolerance = match intervals.len() {
        0 | 1 => return None,
        2 => 0.03,
        3..6 => 0.12,
        _ => 0.3,
    };
    let pause_ms = median(pauses.iter().map(|pause| pause.ms))?;
    let tolerance = if pause_ms < LONGEST_HICCUP_MS { HICCUP_STRICTNESS * tolerance } else { tolerance };
    // A pause that met one of our prompts was left out, which doubles an interval.
    let beats = if intervals.len() >= 6 { &[1.0, 2.0][..] } else { &[1.0] };
    let is_on_time = |ms: &&f64| beats.iter().any(|beats| (**ms / period_ms - beats).abs() <= tolerance);
    // Chance also lines up a few slight hiccups now and then.
    (intervals.len() >= 4 || pause_ms >= 0.015 * period_ms).then_some(())?;
    // Pauses that follow each other at once are the slow steps of one long prefill.
    (intervals.iter().filter(is_on_time).count() as f64 >= LEAST_SHARE_ON_TIME * intervals.len() as f64
        && period_ms >= 2.0 * pause_ms)
        .then_some(Rhythm { count: pauses.len(), period_ms, pause_ms })
}

/// Whether most of the tokens that were due during `gap` came right at its end.
pub fn catches_up(stream: &Stream, gap: Interval, usual_gap_ms: f64) -> bool {
    const PLAIN_BURST: f64 = 8.0;
    let each_step = stream.tokens_by(gap.0) / stream.deliveries_in((0, gap.0)).max(1) as f64;
    let came = stream.tokens_by(gap.1 + (500.0 * usual_gap_ms) as Micros) - stream.tokens_by(gap.0);
    came / each_step.max(1.0) >= (0.5 * length_ms(gap) / usual_gap_ms).clamp(1.5, PLAIN_BURST)
}

fn sorted<'a>(streams: &[Stream<'a>], moment: fn(&Stream<'a>) -> Micros) -> Vec<Micros> {
    let mut moments: Vec<Micros> = streams.iter().map(moment).collect();
    moments.sort_unstable();
    moments
}

fn covered_ms(streams: &[Stream]) -> f64 {
    let (mut covered, mut until) = (0, 0);
    for stream in streams {
        covered += stream.ends().saturating_sub(stream.begins().max(until));
        until = until.max(stream.ends());
    }
    to_ms(covered)
}

/// The step's own prompts, whose reading holds streams up on any server.
struct Arrivals {
    /// When each was waiting for its first token, and the most that reading it can have taken.
    waits: Vec<(Interval, f64)>,
}

impl Arrivals {
    fn of(step: &Step) -> Self {
        let tokens = |record: &Record| f64::from(prompt_tokens(record).unwrap_or(1).max(1));
        let new = step.sample.iter().filter(|record| record.shared_tokens == 0 && record.turn == 0);
        let per_token = least(new.filter_map(|record| Some(first_output_ms(record)? / tokens(record))));
        let wait = |record: &Record| {
            let waited = (record.start_us, record.chunks_us.first().copied().unwrap_or(record.end_us));
            (waited, per_token.map_or(length_ms(waited), |ms| ms * tokens(record)))
        };
        Self { waits: step.sample.iter().map(wait).collect() }
    }

    fn explain(&self, gap: Interval) -> bool {
        let during = self.waits.iter().filter(|((from, to), _)| *from < gap.1 && *to > gap.0);
        2.0 * during.map(|(_, reading_ms)| reading_ms).sum::<f64>() >= length_ms(gap)
    }
}
