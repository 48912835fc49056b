//! The server's speed: for one user, in a step's largest batch, at a diagnosis's repeated probes, and how it wanders.

use crate::analysis::findings::prelude::*;

/// A shorter prompt's time is mostly overhead.
const SHORTEST_TELLING_PROMPT: u32 = 200;
/// Long enough to average out single steps, and shorter than a neighbour's spell of work.
const WINDOW_MS: f64 = 1500.0;
const FEWEST_WINDOWS: usize = 8;
/// That of a machine in ordinary use, which is assumed where no long answer shows it.
const USUAL_NOISE: f64 = 0.04;

#[derive(Clone, Copy, Debug)]
pub struct IdleSpeed {
    pub tpot_ms: f64,
    /// Absent unless a long, new prompt was sent alone.
    pub prefill_ms_per_token: Option<f64>,
    pub ttft_ms: f64,
}

impl IdleSpeed {
    /// Absent unless some step had one user.
    pub fn alone(scope: &Scope) -> Option<Self> {
        let steps = scope.steps.those(is_lone);
        let ttft_ms = least(all_finished(&steps).filter_map(first_output_ms))?;
        let shortest = all_finished(&steps).filter_map(prompt_tokens).min().unwrap_or(0);
        let per_token = all_finished(&steps).filter(|one| one.shared_tokens == 0).filter_map(|one| {
            let more = prompt_tokens(one)? - shortest;
            (more >= SHORTEST_TELLING_PROMPT).then_some((first_output_ms(one)? - ttft_ms) / f64::from(more))
        });
        let tpot_ms = quantile(steps.each(|step| usual_tpot_ms(&Stream::all(step), ALWAYS)), QUICK)?;
        Some(Self { tpot_ms, prefill_ms_per_token: median(per_token).filter(|ms| *ms > 0.0), ttft_ms })
    }

    /// By what factor throughput would grow if a batch with this TPOT were twice as large. It is 2 while a further
    /// request is free, 1.33 at the knee, where the batch costs as much as the step itself, and then falls to 1.
    pub fn gain_from_doubling(&self, tpot_ms: f64) -> f64 {
        2.0 / (2.0 - self.tpot_ms / tpot_ms.max(self.tpot_ms))
    }
}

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
        // Where answers come whole, their time over their tokens has to do.
        let streams = step.requests.ok.min(step.peak_in_flight) as u32;
        let whole = |tpot_ms| Self { streams, tpot_ms, lead_tokens: 0.0, is_even: true };
        Self::watched(step).or_else(|| median(finished(step).filter_map(whole_pace_ms)).map(whole))
    }

    fn watched(step: &Step) -> Option<Self> {
        let mut streams = Stream::all(step);
        let first_end = streams.iter().filter(|stream| stream.record.is_ok()).map(Stream::ends).min()?;
        streams.retain(|stream| !stream.record.is_failed() && stream.begins() <= first_end);
        let full = (streams.last()?.begins(), first_end);
        let even = share_of(spread(&streams, TELLING_STREAMS), |stream| are_even(&stream.gaps_ms(full)));
        let tpot_ms = usual_tpot_ms(&streams, full).or_else(|| usual_tpot_ms(&streams, ALWAYS))?;
        let lead_tokens = streams[0].tokens_by(full.0);
        Some(Self { is_even: CLEAR * even >= 1.0, streams: streams.len() as u32, tpot_ms, lead_tokens })
    }

    pub fn tokens_per_s(&self) -> f64 {
        1e3 * f64::from(self.streams) / self.tpot_ms.max(f64::EPSILON)
    }
}

/// One step of probes. Each figure is that of its quickest request, which noise and a slow replica touch least.
#[derive(Clone, Copy)]
pub struct Checkpoint<'a> {
    pub step: &'a Step,
    pub pace_ms: f64,
    pub ttft_ms: f64,
    pub is_rested: bool,
}

impl<'a> Checkpoint<'a> {
    /// In order. Empty in any run but a diagnosis.
    pub fn all(scope: &Scope<'a>) -> Vec<Self> {
        scope.only(&[Probes, Rest]).each(|step| {
            let [pace, ttft] = [pace_ms, first_output_ms].map(|of| least(finished(step).filter_map(of)));
            Some(Self { step, pace_ms: pace?, ttft_ms: ttft?, is_rested: step.plan.experiment == Some(Rest) })
        })
    }
}

/// The share by which the speed wanders under one load, as beside a busy neighbour. The longest answer shows it.
pub fn noise(scope: &Scope) -> f64 {
    let watched = scope.only(&[LongAnswers]).into_iter().rfind(|step| clumps(step).is_none());
    let streams = watched.map(Stream::all).unwrap_or_default();
    let longest = streams.iter().max_by_key(|stream| stream.ends() - stream.begins());
    let during = |interval| noise_of(&longest?.gaps_ms(interval));
    while_all_ran(&streams).and_then(during).or_else(|| during(ALWAYS)).unwrap_or(USUAL_NOISE)
}

fn noise_of(gaps_ms: &[f64]) -> Option<f64> {
    /// One change may be a fault that sets in, so the largest are left out. The rest are about two deviations.
    const SHARE_OF_JUMPS: f64 = 0.85;
    let (mut paces, mut ms, mut count) = (Vec::new(), 0.0, 0.0);
    for gap_ms in gaps_ms {
        (ms, count) = (ms + gap_ms, count + 1.0);
        if ms >= WINDOW_MS {
            paces.push(ms / count);
            (ms, count) = (0.0, 0.0);
        }
    }
    // A window may hold a change itself, so its neighbours are compared.
    let jumps = paces.array_windows().map(|[before, _, after]| (after / before).ln().abs() / 2.0);
    // Each change makes two of those jumps.
    let but_one_change = 1.0 - 2.0 / jumps.len() as f64;
    quantile(jumps, SHARE_OF_JUMPS.min(but_one_change)).filter(|_| paces.len() >= FEWEST_WINDOWS)
}
