//! What `run.json` says of the server's model. `docs/prediction.md` defines each figure.

use serde::{Deserialize, Serialize};

use crate::data::class::ClassName;
use crate::data::metric::Figure;
use crate::data::tuning::Setting;
use crate::data::units::Span;

/// What the run did not show is absent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelFigures {
    pub step_ms: Option<f64>,
    pub prefill_ms_per_token: Option<f64>,
    pub ms_per_request: Option<f64>,
    pub ms_per_kv_token: Option<f64>,
    pub token_budget: Option<u32>,
    /// The running requests' tokens take none of that budget.
    pub budget_is_for_prompts: Option<bool>,
    pub max_running: Option<u32>,
    /// One worker's cache, with shared blocks counted once.
    pub kv_tokens: Option<u64>,
    /// Its slower tier.
    pub host_kv_tokens: Option<u64>,
    /// The size of the KV cache by the server's own gauge, which needs no load that fills it.
    pub kv_tokens_by_metrics: Option<u64>,
    /// The part of the shared prompt tokens that was not computed again.
    pub prefix_reuse: Option<f64>,
    pub round_trip_ms: Option<f64>,
    pub tokens_per_chunk: Option<f64>,
    /// What a step with drafts gives each request, on average.
    pub tokens_per_step: Option<f64>,
    pub scheduler: Option<Scheduler>,
    /// The workers that decode.
    pub replicas: usize,
    pub prefill_workers: usize,
    /// Among the workers that compute prompts.
    pub routing: Option<RoutingKind>,
    /// Batch sizes and their steps' times without KV tokens, where these do not lie on a line.
    pub batch_curve_ms: Option<Vec<(u32, f64)>>,
    pub fit: Agreement,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scheduler {
    /// Prompts share their steps with the streams.
    #[default]
    Mixed,
    /// Prompts have steps of their own, during which the streams stand still.
    PrefillFirst,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RoutingKind {
    RoundRobin,
    Random,
    LeastLoaded,
    CacheAware,
}

/// How well the model gives back the measurements that it came from. Errors are shares of the measured means.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Agreement {
    pub explains_run: bool,
    pub ttft_error: Option<f64>,
    pub tpot_error: Option<f64>,
    /// The part of the streams' time that the costs place wrongly.
    pub unexplained: Option<f64>,
    /// Why it does not explain the run.
    pub doubt: Option<String>,
}

/// Where a step's mean latencies go, in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Breakdown {
    pub ttft: Option<TtftParts>,
    pub tpot: Option<TpotParts>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TtftParts {
    pub waiting: f64,
    pub prefill: f64,
    pub overhead: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TpotParts {
    pub base: f64,
    pub batch: f64,
    pub others_prefill: f64,
    pub pauses: f64,
}

/// What a predicted run holds besides its simulated records.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Prediction {
    /// The folders, files or server that the model came from.
    pub sources: Vec<String>,
    pub server_model: ModelFigures,
    pub steps: Vec<PredictedStep>,
    pub warnings: Vec<String>,
    /// The flags of the sweep that would do most to improve the model.
    pub measure_next: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PredictedStep {
    /// How the step goes beyond what was measured, in words.
    pub beyond: Vec<String>,
    pub range: Ranges,
    pub breakdown_ms: Breakdown,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub interference: Vec<Interference>,
    /// What `--set` changed, and the same as the server's own flags.
    #[serde(skip_serializing_if = "Setting::is_empty")]
    pub settings: Setting,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub flags: Vec<String>,
    /// The workers that then decode, and those that only prefill.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<[usize; 2]>,
    /// What the sources say nothing about, in words.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub assumes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub autoscaling: Option<Autoscaling>,
}

/// The class without which a figure of another would fall most.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interference {
    pub class: ClassName,
    pub figure: Figure,
    pub ms: f64,
    pub without: ClassName,
    pub ms_without: f64,
}

/// A fleet that follows its load.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Autoscaling {
    pub start_up: Span,
    /// How long the load lasts, and how many workers are paid for meanwhile, on average.
    pub length: Span,
    pub mean_workers: f64,
    pub window: Span,
    /// For each window, the most replicas that serve in it, and the fewest that would meet its SLOs, if any would.
    pub serving: Vec<usize>,
    pub needed: Vec<Option<usize>>,
}

/// 80% intervals of a predicted step's means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ranges {
    pub ttft_ms: Option<[f64; 2]>,
    pub tpot_ms: Option<[f64; 2]>,
    pub e2e_ms: Option<[f64; 2]>,
    pub output_tokens_per_s: Option<[f64; 2]>,
    pub requests_per_s: Option<[f64; 2]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub goodput_per_s: Option<[f64; 2]>,
}
