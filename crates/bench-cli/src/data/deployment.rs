//! What a server states about its own workers and limits. The model takes that before anything that timing shows.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// More than any one router serves. It bounds what a server's answer can make llmbench hold.
pub const MOST_WORKERS: usize = 256;

/// What is not stated is absent. Sizes and limits are those of one worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Deployment {
    /// The workers that decode.
    pub workers: Option<usize>,
    /// The workers that only compute prompts.
    pub prefill_workers: Option<usize>,
    /// The tokens that the KV cache holds.
    pub kv_tokens: Option<u64>,
    /// The tokens in one of its blocks.
    pub block_tokens: Option<u32>,
    /// A slower tier that keeps what the first has evicted.
    pub host_kv_tokens: Option<u64>,
    /// The most tokens in one step.
    pub token_budget: Option<u32>,
    /// The most requests in the batch.
    pub max_running: Option<u32>,
    /// The router is one that by default steers requests away from a busy worker, as SMG does.
    pub shuns_overload: bool,
}

impl Deployment {
    /// With what only `other` states.
    pub fn or(self, other: Self) -> Self {
        Self {
            workers: self.workers.or(other.workers),
            prefill_workers: self.prefill_workers.or(other.prefill_workers),
            kv_tokens: self.kv_tokens.or(other.kv_tokens),
            block_tokens: self.block_tokens.or(other.block_tokens),
            host_kv_tokens: self.host_kv_tokens.or(other.host_kv_tokens),
            token_budget: self.token_budget.or(other.token_budget),
            max_running: self.max_running.or(other.max_running),
            shuns_overload: self.shuns_overload || other.shuns_overload,
        }
    }

    /// Two that share a load. One that states no workers counts as one.
    pub fn beside(self, other: Self) -> Self {
        let both = self.or(other);
        let prefilling = self.prefill_workers.unwrap_or(0) + other.prefill_workers.unwrap_or(0);
        Self {
            workers: Some(self.workers.unwrap_or(1) + other.workers.unwrap_or(1)),
            prefill_workers: both.prefill_workers.and(Some(prefilling)),
            ..both
        }
    }

    /// The workers that decode and those that only prefill, as far as they are stated.
    pub fn layout(&self) -> [usize; 2] {
        [
            self.workers.unwrap_or(1).clamp(1, MOST_WORKERS),
            self.prefill_workers.unwrap_or(0).min(MOST_WORKERS),
        ]
    }

    pub fn is_unknown(&self) -> bool {
        *self == Self::default()
    }
}

/// Such as `2 prefill and 3 decode workers`; absent for one worker.
pub fn layout_in_words([decoding, prefilling]: [usize; 2]) -> Option<String> {
    match prefilling {
        0 => (decoding > 1).then(|| format!("{decoding} workers")),
        _ => Some(format!("{prefilling} prefill and {decoding} decode workers")),
    }
}
