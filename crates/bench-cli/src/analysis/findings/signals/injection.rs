//! What a prompt did to the streams that were running when it arrived.

use crate::analysis::findings::prelude::*;

/// How many of a step's longest prompts are looked at.
const SAMPLE: usize = 8;
/// Below this, even a prompt that is read in one piece is read quickly.
const SHORTEST_PROMPT: u32 = 900;

/// A long prompt that arrived among running streams, with no other prompt being read.
#[derive(Clone, Copy)]
pub struct Injection<'a> {
    pub step: &'a Step,
    pub tokens: u32,
    pub wait_ms: f64,
    /// The longest silence of the streams while the engine made no tokens for them.
    pub engine_pause_ms: f64,
    /// What is read in one such silence, on average. Later pieces take longer.
    pub piece_tokens: f64,
    /// What the prompt cost the streams in all. Its own wait also has its upload and its tokenizing.
    pub reading_ms: f64,
    /// The longest while the frontend stood still: a health check hung too, or held tokens came at its end.
    pub frontend_pause_ms: f64,
    /// How much longer than the quickest the slowest health check meanwhile took, if any was made.
    pub health_check_ms: Option<f64>,
    pub usual_gap_ms: f64,
}

impl<'a> Injection<'a> {
    /// Those of the longest prompts. Noise lengthens pauses, so the one with the shortest comes first.
    pub fn longest(scope: &Scope<'a>, pause_ms: fn(&Self) -> f64) -> Result<Vec<Self>, Absent> {
        let mut all = scope.of(&[Experiment::Injection, GivenLoad]).into_iter().map(Self::all).concat();
        let longest = all.iter().map(|one| one.tokens).max();
        let longest = longest.ok_or("no long prompt was read while another stream could be seen running")?;
        all.sort_by(|a, b| pause_ms(a).total_cmp(&pause_ms(b)));
        Ok(all.those(|one| SLIGHT * f64::from(one.tokens) >= longest.into()))
    }

    pub fn all(step: &'a Step) -> Vec<Self> {
        let mut streams = Stream::all(step);
        streams.sort_by_key(|stream| stream.record.start_us);
        // Alone: every earlier request had begun to answer, and no later one had been sent.
        let (mut alone, mut answered_at) = (Vec::new(), 0);
        for (place, stream) in streams.iter().enumerate() {
            let is_last = streams.get(place + 1).is_none_or(|next| next.record.start_us >= stream.begins());
            alone.extend((answered_at <= stream.record.start_us && is_last).then_some(stream.record));
            answered_at = answered_at.max(stream.begins());
        }
        // What is left of a repeated prompt may fit one piece, and a buffer joins many short pauses into one.
        alone.retain(|record| prompt_tokens(record) >= Some(SHORTEST_PROMPT.max(2 * record.shared_tokens)));
        alone.sort_by_key(|record| std::cmp::Reverse(prompt_tokens(record)));
        alone.truncate(if clumps(step).is_some() { 0 } else { SAMPLE });
        alone.each(|record| Self::of(step, record, &streams))
    }

    fn of(step: &'a Step, prompt: &Record, streams: &[Stream]) -> Option<Self> {
        let (from, to) = (prompt.start_us, *prompt.chunks_us.first()?);
        let goes_on = |stream: &&Stream| stream.record.chunks_us.iter().filter(|at| **at > from).count() > 2;
        let running = streams.iter().filter(|one| one.begins() <= from).filter(goes_on).collect_vec();
        let usual = spread(&running, SAMPLE).filter_map(|one| one.gap_ms((0, from)).or(one.gap_ms(ALWAYS)));
        let usual_gap_ms = median(usual)?;
        // The way there and back is no part of a hang.
        let link = step.health_checks.iter().map(|(from, to)| to.saturating_sub(*from)).min().unwrap_or(0);
        let is_during = |interval: &Interval| interval.0 < to && interval.1 > from;
        let checks = || step.health_checks.iter().map(|(sent, came)| (sent + link, *came)).filter(is_during);
        let overlap_ms = |a: Interval, b: Interval| length_ms((a.0.max(b.0), a.1.min(b.1)));
        let is_hung = |gap| checks().any(|check| 2.0 * overlap_ms(check, gap) >= length_ms(gap));
        let longest_ms = |stream: &Stream, in_frontend: bool| {
            let is_there = |&gap: &_| in_frontend == (catches_up(stream, gap, usual_gap_ms) || is_hung(gap));
            let own = stream.gaps().filter(is_during).filter(is_there).map(|gap| overlap_ms(gap, (from, to)));
            most(own).unwrap_or(0.0)
        };
        // Behind a router only the streams of the prompt's own replica pause.
        let pause_ms = |place| quantile(running.iter().map(|one| longest_ms(one, place)), 1.0 - QUICK);
        let (engine_pause_ms, gaps) = (pause_ms(false)?, running.iter().flat_map(|stream| stream.gaps()));
        let is_piece = |ms: &f64| (QUICK..SLIGHT).contains(&((ms + usual_gap_ms) / engine_pause_ms));
        let late_ms = |gap| overlap_ms(gap, (from, to)) - usual_gap_ms;
        let lost_ms = running.iter().map(|one| one.gaps().filter(is_during).map(late_ms).sum::<f64>());
        let reading_ms = quantile(lost_ms, 1.0 - QUICK)?.max(engine_pause_ms - usual_gap_ms);
        let piece_ms = mean(gaps.filter(is_during).map(late_ms).filter(is_piece)).unwrap_or(reading_ms);
        let tokens = prompt_tokens(prompt)?.saturating_sub(prompt.shared_tokens);
        Some(Self {
            step,
            tokens,
            wait_ms: first_output_ms(prompt)?,
            engine_pause_ms,
            piece_tokens: f64::from(tokens) * (piece_ms / reading_ms).clamp(0.0, 1.0),
            reading_ms,
            frontend_pause_ms: pause_ms(true)?,
            health_check_ms: most(checks().map(length_ms)),
            usual_gap_ms,
        })
    }

    /// A pause counts from this length, if it also spans several of the streams' steps.
    pub fn is_long(&self, pause_ms: f64, least_ms: f64) -> bool {
        pause_ms >= least_ms.max(GROSS * GROSS * self.usual_gap_ms)
    }
}
