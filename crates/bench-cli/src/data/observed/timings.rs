//! `server.json`: what an observed run's model is fitted to.

use serde::{Deserialize, Serialize};

use crate::data::{deployment::Deployment, model::Agreement, server_notes::Software};

/// A time on one worker, and the work that the worker did in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Timing {
    pub ms: f64,
    /// Its likely error.
    pub error_ms: f64,
    pub steps: f64,
    /// In each of those steps, on average.
    pub batch: f64,
    pub kv_tokens: f64,
    /// Other requests' prompts, their computed tokens, and the pairs of tokens that attention covered in them.
    pub others: [f64; 3],
    /// The same of the request's own prompt, if this is the time to its first token.
    pub own: Option<[f64; 3]>,
}

impl Timing {
    /// What a prompt adds to `others` or `own`.
    pub fn prompt(input_tokens: f64, cached_tokens: f64) -> [f64; 3] {
        let computed = (input_tokens - cached_tokens).max(1.0);
        [1.0, computed, computed * (input_tokens - computed / 2.0)]
    }

    /// If what was taken for one worker is so many that share the load.
    pub fn on_one_of(self, workers: usize) -> Self {
        let share = 1.0 / workers as f64;
        Self {
            batch: 1.0 + (self.batch - 1.0).max(0.0) * share,
            kv_tokens: self.kv_tokens * (share + (1.0 - share) / self.batch.max(1.0)),
            others: self.others.map(|amount| amount * share),
            ..self
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ObservedServer {
    pub model: Option<String>,
    pub software: Option<Software>,
    pub deployment: Deployment,
    /// Without counts of cached tokens, a prompt's cost is that of its usual mix of hits and misses.
    pub counts_hits: bool,
    /// The calm's mean prompt, its cached part, and its answer.
    pub mean_tokens: [f64; 3],
    pub longest_prompt: f64,
    /// How well the model gives the calm back.
    pub fit: Agreement,
    pub timings: Vec<Timing>,
}
