//! What a diagnosis measured of the server's speed, and how far it pushed. Beyond that it says nothing.

use schemars::JsonSchema;
use serde::Serialize;

use super::prelude::*;
use super::signals::{batch::Batch, occupancy::Occupancy, speed::IdleSpeed};
use crate::data::text::roughly;

/// How far a diagnosis went.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct DiagnosisReach {
    /// The TTFT of a small request on the idle server.
    ttft_ms: Option<f64>,
    /// The TPOT of such a request.
    tpot_ms: Option<f64>,
    /// The speed at which a long, new prompt is read.
    prefill_tokens_per_s: Option<f64>,
    /// The highest throughput, with tiny prompts and while the batch was full.
    peak_tokens_per_s: Option<f64>,
    /// The streams that gave that throughput.
    peak_at_streams: Option<u32>,
    /// The most requests that were out at once.
    in_flight: u64,
    /// The most answers that streamed at once.
    streams: u64,
    /// The most tokens that the running requests held together.
    tokens_at_once: u64,
    /// The longest prompt, in tokens.
    longest_prompt: u32,
    /// The time of the longest answer.
    longest_answer_s: f64,
    /// The longest time for which the server was left idle.
    longest_idle_s: f64,
    /// The requests that were sent.
    requests: u64,
    /// Their prompt tokens.
    input_tokens: u64,
    /// Their output tokens.
    output_tokens: u64,
}

impl DiagnosisReach {
    /// Absent unless the run is a diagnosis.
    pub fn of(run: &Run) -> Option<Self> {
        let scope = Scope::each(run).next().filter(Scope::is_diagnosis)?;
        let (steps, speed) = (|| scope.steps.iter().copied(), IdleSpeed::alone(&scope));
        let occupancies = Occupancy::all(&scope.steps);
        let batches = scope.of(&[Ladder]).into_iter().filter_map(Batch::of);
        let peak = batches.max_by(|a, b| a.tokens_per_s().total_cmp(&b.tokens_per_s()));
        Some(Self {
            ttft_ms: speed.map(|speed| speed.ttft_ms),
            tpot_ms: speed.map(|speed| speed.tpot_ms),
            prefill_tokens_per_s: speed.and_then(|speed| Some(1e3 / speed.prefill_ms_per_token?)),
            peak_tokens_per_s: peak.map(|batch| batch.tokens_per_s()),
            peak_at_streams: peak.map(|batch| batch.streams),
            in_flight: steps().map(|step| step.summary.peak_in_flight).max()?,
            streams: occupancies.iter().map(|one| one.streams).max()?,
            tokens_at_once: most(occupancies.iter().map(|one| one.tokens))? as u64,
            longest_prompt: steps().flat_map(finished).filter_map(prompt_tokens).max().unwrap_or(0),
            longest_answer_s: longest_answer_ms(&scope.steps).unwrap_or(0.0) / 1e3,
            longest_idle_s: to_seconds(steps().map(|step| step.plan.pause.0).max()?),
            requests: steps().map(|step| step.summary.requests.sent).sum(),
            input_tokens: steps().filter_map(|step| step.summary.input_tokens).sum(),
            output_tokens: steps().filter_map(|step| step.summary.output_tokens).sum(),
        })
    }

    pub fn lines(&self) -> Vec<String> {
        let mut speeds = Vec::new();
        speeds.extend(self.ttft_ms.zip(self.tpot_ms).map(|(ttft, tpot)| {
            format!("for one user, TTFT {} and TPOT {}", milliseconds(ttft), milliseconds(tpot))
        }));
        speeds.extend(self.prefill_tokens_per_s.map(|rate| format!("prefill {} tok/s", figure(rate))));
        speeds.extend(self.peak_tokens_per_s.zip(self.peak_at_streams).map(|(rate, streams)| {
            format!("the most output measured, {} tok/s with {streams} streams", figure(rate))
        }));
        let idle = self.longest_idle_s;
        let idle = if idle > 2.0 { format!(", {} of idling", roughly(idle)) } else { String::new() };
        let reach = format!(
            "Reach: {} requests in flight, {} tokens held at once, a prompt of {} tokens, an answer of {}{idle}. What \
             sets in beyond that was not tested.",
            self.in_flight,
            self.tokens_at_once,
            self.longest_prompt,
            roughly(self.longest_answer_s)
        );
        let sent = format!(
            "Sent: {} requests, with {} tokens in and {} out.",
            self.requests, self.input_tokens, self.output_tokens
        );
        (!speeds.is_empty())
            .then(|| format!("Speed: {}.", speeds.join("; ")))
            .into_iter()
            .chain([reach, sent])
            .collect()
    }
}
