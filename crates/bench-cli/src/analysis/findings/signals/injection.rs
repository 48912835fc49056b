//! What a prompt did to the streams that were running when it arrived.

use super::pauses::catches_up;
use super::stream::{ALWAYS, Interval, Stream, length_ms};
use crate::analysis::findings::scope::{first_output_ms, prompt_tokens};
use crate::analysis::stats::{Step, mean, median, quantile};
use crate::data::record::Record;

/// How many of a step's longest and shortest prompts are looked at.
const SAMPLE: usize = 8;
/// Behind a router only the streams of the prompt's own replica pause, so the upper quarter stands for all.
const PAUSED_QUANTILE: f64 = 0.8;

/// A prompt that arrived among running streams, with no other prompt being read.
#[derive(Clone, Copy)]
pub struct Injection<'a> {
    pub step: &'a Step,
    pub tokens: u32,
    pub wait_ms: f64,
    /// The longest silence of the streams while the engine made no tokens for them.
    pub engine_pause_ms: f64,
    /// The mean of such long silences, of which there is one for each piece of the prompt. Later pieces take longer.
    pub piece_ms: f64,
    /// The longest while the frontend stood still: a health check hung too, or held tokens came at its end.
    pub frontend_pause_ms: f64,
    /// How much longer than the quickest the slowest health check meanwhile took, if any was made.
    pub health_check_ms: Option<f64>,
    pub usual_gap_ms: f64,
}

impl<'a> Injection<'a> {
    pub fn all(step: &'a Step) -> Vec<Self> {
        let mut streams = Stream::all(step);
        streams.sort_by_key(|stream| stream.record.start_us);
        // Alone: every earlier request had begun to answer, and no later one had been sent.
        let (mut alone, mut answered_at) = (Vec::new(), 0);
        for (place, stream) in streams.iter().enumerate() {
            let is_last = streams.get(place + 1).is_none_or(|next| next.record.start_us >= stream.begins());
            if answered_at <= stream.record.start_us && is_last {
                alone.push(stream.record);
            }
            answered_at = answered_at.max(stream.begins());
        }
        alone.sort_by_key(|record| prompt_tokens(record));
        if alone.len() > 2 * SAMPLE {
            alone.drain(SAMPLE..alone.len() - SAMPLE);
        }
        // What is left of a repeated prompt may fit one piece.
        alone.retain(|record| record.shared_tokens <= prompt_tokens(record).unwrap_or(0) / 2);
        alone.into_iter().filter_map(|record| Self::of(step, record, &streams)).collect()
    }

    fn of(step: &'a Step, prompt: &Record, streams: &[Stream]) -> Option<Self> {
        let (from, to) = (prompt.start_us, *prompt.chunks_us.first()?);
        let is_running = |stream: &&Stream| {
            stream.begins() <= from && stream.record.chunks_us.iter().filter(|at| **at > from).count() > 2
        };
        let running: Vec<&Stream> = streams.iter().filter(is_running).collect();
        let before = |stream: &&Stream| stream.gap_ms((0, from)).or(stream.gap_ms(ALWAYS));
        let usual_gap_ms = median(running.iter().filter_map(before))?;
        // The way there and back is no part of a hang.
        let link = step.health_checks.iter().map(|(from, to)| to.saturating_sub(*from)).min().unwrap_or(0);
        let checks = || {
            step.health_checks
                .iter()
                .map(|(sent, came)| (sent + link, *came))
                .filter(|check| check.0 < to && check.1 > from)
        };
        let is_frontends = |stream: &Stream, gap: Interval| {
            let hung = |check: Interval| length_ms((check.0.max(gap.0), check.1.min(gap.1)));
            catches_up(stream, gap, usual_gap_ms) || checks().any(|check| 2.0 * hung(check) >= length_ms(gap))
        };
        let pause_ms = |in_frontend: bool| {
            let longest = |stream: &&Stream| {
                let during = stream.gaps().filter(|gap| gap.1 > from && gap.0 < to);
                let own = during.filter(|gap| is_frontends(stream, *gap) == in_frontend);
                own.map(|gap| length_ms((gap.0.max(from), gap.1.min(to)))).fold(0.0, f64::max)
            };
            quantile(running.iter().map(longest), PAUSED_QUANTILE)
        };
        let engine_pause_ms = pause_ms(false)?;
        let gaps = running.iter().flat_map(|stream| stream.gaps()).filter(|gap| gap.1 > from && gap.0 < to);
        let pieces_ms = gaps.map(length_ms).filter(|ms| (0.25..1.1).contains(&(ms / engine_pause_ms)));
        Some(Self {
            step,
            piece_ms: mean(pieces_ms).unwrap_or(engine_pause_ms),
            tokens: prompt_tokens(prompt)?.saturating_sub(prompt.shared_tokens),
            wait_ms: first_output_ms(prompt)?,
            engine_pause_ms,
            frontend_pause_ms: pause_ms(true)?,
            health_check_ms: checks().map(length_ms).reduce(f64::max),
            usual_gap_ms,
        })
    }
}

/// The longest prompts of a run, and those of at most a third of their length.
pub struct Injections<'a> {
    pub long: Vec<Injection<'a>>,
    pub short: Vec<Injection<'a>>,
}

impl<'a> Injections<'a> {
    /// Below this, even a prompt that is read in one piece is read quickly.
    const SHORTEST_LONG_PROMPT: u32 = 900;

    pub fn of(steps: &[&'a Step]) -> Option<Self> {
        let all: Vec<Injection> = steps.iter().flat_map(|step| Injection::all(step)).collect();
        let longest =
            all.iter().map(|one| one.tokens).max().filter(|most| *most >= Self::SHORTEST_LONG_PROMPT)?;
        let kind = |from, to| all.iter().copied().filter(|one| (from..=to).contains(&one.tokens)).collect();
        Some(Self { long: kind(longest - longest / 8, longest), short: kind(0, longest / 3) })
    }
}

/// Noise lengthens pauses, so the shortest of a kind stands for it.
pub fn quietest<'a>(kind: &[Injection<'a>], pause_ms: fn(&Injection) -> f64) -> Option<Injection<'a>> {
    kind.iter().copied().min_by(|a, b| pause_ms(a).total_cmp(&pause_ms(b)))
}
