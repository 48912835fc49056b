//! What a diagnosis measured of the server's speed, and how far it pushed. Beyond that it says nothing.

use schemars::JsonSchema;
use serde::Serialize;

use super::prelude::*;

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
        let (steps, speed, held) = (&scope.steps, IdleSpeed::alone(&scope), Occupancy::all(&scope.steps));
        let peak = highest(scope.of(&[Ladder]).each(Batch::of), Batch::tokens_per_s);
        Some(Self {
            ttft_ms: speed.map(|speed| speed.ttft_ms),
            tpot_ms: speed.map(|speed| speed.tpot_ms),
            prefill_tokens_per_s: speed.and_then(|speed| Some(1e3 / speed.prefill_ms_per_token?)),
            peak_tokens_per_s: peak.map(|batch| batch.tokens_per_s()),
            peak_at_streams: peak.map(|batch| batch.streams),
            in_flight: steps.iter().map(|step| step.peak_in_flight).max()?,
            streams: held.iter().map(|one| one.streams).max()?,
            tokens_at_once: most(held.iter().map(|one| one.tokens))? as u64,
            longest_prompt: all_finished(steps).filter_map(prompt_tokens).max().unwrap_or(0),
            longest_answer_s: longest_answer_ms(steps).unwrap_or(0.0) / 1e3,
            longest_idle_s: to_seconds(steps.iter().map(|step| step.plan.pause.0).max()?),
            requests: sent(steps),
            input_tokens: steps.iter().filter_map(|step| step.input_tokens).sum(),
            output_tokens: steps.iter().filter_map(|step| step.output_tokens).sum(),
        })
    }

    pub fn lines(&self) -> Vec<String> {
        let Self { in_flight, tokens_at_once, longest_prompt, input_tokens, output_tokens, .. } = self;
        let alone = self.ttft_ms.map(milliseconds).zip(self.tpot_ms.map(milliseconds));
        let peak = self.peak_tokens_per_s.map(figure).zip(self.peak_at_streams);
        let speeds = [
            alone.map(|(ttft, tpot)| format!("for one user, TTFT {ttft} and TPOT {tpot}")),
            self.prefill_tokens_per_s.map(|rate| format!("prefill {} tok/s", figure(rate))),
            peak.map(|(rate, size)| format!("the most output measured, {rate} tok/s with {size} streams")),
        ];
        let (speeds, count) = (speeds.iter().flatten().join("; "), self.requests);
        let [answer, idle] = [self.longest_answer_s, self.longest_idle_s].map(roughly);
        let idle = if self.longest_idle_s > 2.0 { format!(", {idle} of idling") } else { String::new() };
        let reach = format!(
            "Reach: {in_flight} requests in flight, {tokens_at_once} tokens held at once, a prompt of {longest_prompt} \
             tokens, an answer of {answer}{idle}. What sets in beyond that was not tested."
        );
        let sent = format!("Sent: {count} requests, with {input_tokens} tokens in and {output_tokens} out.");
        (!speeds.is_empty()).then(|| format!("Speed: {speeds}.")).into_iter().chain([reach, sent]).collect()
    }
}
