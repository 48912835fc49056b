//! The figures that only some workloads have: sessions, reasoning, tools and schemas, batches and audio.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::cross_check::{CacheCounts, Checked};
use super::moments::Moments;
use super::sessions::{SessionAccumulator, SessionSummary};
use super::tally::{Group, Tally, is_zero, per_second};
use crate::data::plan::StepPlan;
use crate::data::record::Record;
use crate::data::units::to_seconds;

/// The prompts up to this length are one group. Each further group ends at twice the length of the last.
const SHALLOWEST: u32 = 1024;
/// A schema has few ways to be broken. The rest are counted together.
const MOST_CAUSES: usize = 20;

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct WorkSummary {
    /// The share of the output that was reasoning. Where the server does not count it, it goes by the chunks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_share: Option<f64>,
    /// The share of the prompt tokens that repeat an earlier prompt, and so the most that a cache could save.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub possible_cache_hit_rate: Option<f64>,
    /// The figures of whole conversations.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sessions: Option<SessionSummary>,
    /// The figures by the length of the context.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub by_depth: Vec<Depth>,
    /// The calls in the answers, where tools were offered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_calls: Option<u64>,
    /// The replies that were held to `--tools` or `--json-schema`.
    #[serde(skip_serializing_if = "is_zero")]
    pub judged: u64,
    /// The share of the judged replies that were valid.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid_share: Option<f64>,
    /// How many were invalid for each cause.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub invalid: BTreeMap<String, u64>,
    /// The texts that were embedded or ranked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inputs: Option<u64>,
    /// Those texts a second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inputs_per_s: Option<f64>,
    /// For embeddings and rerank, the throughput.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_tokens_per_s: Option<f64>,
    /// The sound in the successful requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audio_s: Option<f64>,
    /// Seconds of sound for each second of the step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audio_s_per_s: Option<f64>,
    /// The time that requests took over the length of their sound. Below 1 is faster than speech.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub real_time_factor: Option<f64>,
}

/// The requests whose prompts have up to so many tokens, and more than half as many.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Depth {
    /// The longest prompt of the group.
    pub up_to_tokens: u64,
    #[serde(flatten)]
    pub group: Group,
    /// The share of its prompt tokens that were cached.
    pub cache_hit_rate: Option<f64>,
    /// The share that repeat an earlier prompt.
    pub possible_cache_hit_rate: Option<f64>,
}

/// The sums of a part and of its whole.
#[derive(Clone, Copy, Debug, Default)]
struct Share {
    part: f64,
    whole: f64,
}

impl Share {
    fn add(&mut self, known: Option<(u32, u32)>) {
        let (part, whole) = known.unwrap_or_default();
        *self = Self { part: self.part + f64::from(part.min(whole)), whole: self.whole + f64::from(whole) };
    }

    fn get(self) -> Option<f64> {
        (self.whole > 0.0).then(|| self.part / self.whole)
    }
}

#[derive(Debug, Default)]
pub struct WorkAccumulator {
    reasoning: Share,
    repeated: Share,
    sessions: SessionAccumulator,
    /// With the cached and the repeated tokens.
    by_depth: BTreeMap<u64, (Tally, CacheCounts, Share)>,
    tool_calls: Moments,
    invalid: BTreeMap<String, u64>,
    inputs: Moments,
    audio_s: f64,
    time_on_audio_s: f64,
}

impl WorkAccumulator {
    pub fn add(&mut self, record: &Record, plan: &StepPlan) {
        let prompt = record.input_tokens.or(record.asked_input_tokens);
        let repeated = prompt.filter(|_| record.is_ok()).map(|prompt| (record.shared_tokens, prompt));
        self.repeated.add(repeated);
        self.sessions.add(record);
        if plan.workload.any(|own| own.dataset.is_some()) || record.turns.is_some() {
            // A failed turn's prompt was no shorter than its history.
            let depth = u64::from(prompt.unwrap_or(record.shared_tokens).max(SHALLOWEST)).next_power_of_two();
            let (tally, cached, possible) = self
                .by_depth
                .entry(depth)
                .or_insert_with(|| (Tally::with_figures(3), CacheCounts::default(), Share::default()));
            tally.add(record);
            cached.add(record);
            possible.add(repeated);
        }
        if !record.is_ok() {
            return;
        }
        self.reasoning.add(reasoning_tokens(record).zip(record.output_tokens));
        self.tool_calls.add_known(record.tool_calls);
        self.inputs.add_known(record.inputs);
        if let Some(cause) = &record.invalid {
            let has_room = self.invalid.len() < MOST_CAUSES || self.invalid.contains_key(cause);
            *self
                .invalid
                .entry(if has_room { cause.clone() } else { "another cause".into() })
                .or_default() += 1;
        }
        if let Some((audio, e2e)) = record.audio_us.zip(record.e2e()) {
            self.audio_s += to_seconds(audio);
            self.time_on_audio_s += to_seconds(e2e);
        }
    }

    pub fn summary(&self, tally: &Tally, checked: &Checked, duration_s: Option<f64>) -> WorkSummary {
        let (sessions, inputs) = (self.sessions.summary(), self.inputs.total());
        let audio_s = Some(self.audio_s).filter(|seconds| *seconds > 0.0);
        let depth = |(tokens, (tally, cached, possible)): (&u64, &(Tally, CacheCounts, Share))| Depth {
            up_to_tokens: *tokens,
            group: tally.group(format!("up to {}k", tokens / 1024), duration_s),
            cache_hit_rate: cached.rate(checked.missing_means_zero).filter(|_| checked.cached_counts_stand),
            possible_cache_hit_rate: possible.get(),
        };
        WorkSummary {
            reasoning_share: self.reasoning.get().filter(|share| *share > 0.0),
            possible_cache_hit_rate: self.repeated.get().filter(|share| *share > 0.0),
            by_depth: self.by_depth.iter().filter(|_| sessions.is_some()).map(depth).collect(),
            sessions,
            tool_calls: self.tool_calls.total(),
            judged: tally.valid.count,
            valid_share: tally.valid.mean(),
            invalid: self.invalid.clone(),
            inputs,
            inputs_per_s: per_second(inputs, duration_s),
            input_tokens_per_s: per_second(inputs.and(tally.input_total()), duration_s),
            audio_s,
            audio_s_per_s: audio_s.zip(duration_s).map(|(audio_s, duration_s)| audio_s / duration_s),
            real_time_factor: audio_s.map(|audio_s| self.time_on_audio_s / audio_s),
        }
    }
}

/// The server's count, or else the output's share that came before the answer.
fn reasoning_tokens(record: &Record) -> Option<u32> {
    record.reasoning_tokens.or_else(|| {
        let chunks = &record.chunks_us;
        let before = chunks.partition_point(|at| record.answer_us.is_none_or(|answer| *at < answer));
        let share = (record.streamed && record.output_chars > 0)
            .then(|| before as f64 / chunks.len().max(1) as f64)?;
        Some((share * f64::from(record.output_tokens?)).round() as u32)
    })
}
