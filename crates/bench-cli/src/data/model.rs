//! What `run.json` says of the server's model.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::class::ClassName;
use crate::data::metric::Figure;
use crate::data::tuning::Setting;
use crate::data::units::Span;

/// The costs and limits of one worker, and the layout of all. What the run did not show is null.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ModelFigures {
    /// The fixed time of an engine step.
    pub step_ms: Option<f64>,
    /// What each computed prompt token adds to a step.
    pub prefill_ms_per_token: Option<f64>,
    /// What each running request adds.
    pub ms_per_request: Option<f64>,
    /// What each token of their contexts adds.
    pub ms_per_kv_token: Option<f64>,
    /// The most tokens in one step.
    pub token_budget: Option<u32>,
    /// The running requests' tokens take none of that budget.
    pub budget_is_for_prompts: Option<bool>,
    /// The most requests in the batch.
    pub max_running: Option<u32>,
    /// One worker's cache, with shared blocks counted once.
    pub kv_tokens: Option<u64>,
    /// The tokens of a slower tier, which keeps what the cache has evicted.
    pub host_kv_tokens: Option<u64>,
    /// The size of the KV cache by the server's own gauge, which needs no load that fills it.
    pub kv_tokens_by_metrics: Option<u64>,
    /// The part of the shared prompt tokens that was not computed again.
    pub prefix_reuse: Option<f64>,
    /// The way to the scheduler and back.
    pub round_trip_ms: Option<f64>,
    /// The tokens in a chunk of a stream.
    pub tokens_per_chunk: Option<f64>,
    /// What a step with drafts gives each request, on average.
    pub tokens_per_step: Option<f64>,
    /// Whether prompts share their steps with the streams.
    pub scheduler: Option<Scheduler>,
    /// The workers that decode.
    pub replicas: usize,
    /// The workers that only compute prompts; 0 unless the pools are split.
    pub prefill_workers: usize,
    /// How requests are spread among the workers that compute prompts.
    pub routing: Option<RoutingKind>,
    /// Batch sizes and their steps' times without KV tokens, where these do not lie on a line.
    pub batch_curve_ms: Option<Vec<(u32, f64)>>,
    /// How well the model matches its measurements.
    pub fit: Agreement,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Scheduler {
    /// Prompts share their steps with the streams.
    #[default]
    Mixed,
    /// Prompts have steps of their own, during which the streams stand still.
    PrefillFirst,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RoutingKind {
    RoundRobin,
    Random,
    LeastLoaded,
    CacheAware,
}

/// How well the model matches the measurements that it came from. Errors are shares of the measured means.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Agreement {
    /// The model is good enough to predict with.
    pub explains_run: bool,
    /// Its error in mean TTFT.
    pub ttft_error: Option<f64>,
    /// Its error in mean TPOT.
    pub tpot_error: Option<f64>,
    /// The part of the streams' time that the costs place wrongly.
    pub unexplained: Option<f64>,
    /// Why it does not explain the run.
    pub doubt: Option<String>,
}

/// Where a step's mean latencies go, in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Breakdown {
    /// The parts of mean TTFT.
    pub ttft: Option<TtftParts>,
    /// The parts of mean TPOT.
    pub tpot: Option<TpotParts>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TtftParts {
    /// In a queue.
    pub waiting: f64,
    /// Computing the prompt.
    pub prefill: f64,
    /// The way to the scheduler and back, with the rest of the step that was under way.
    pub overhead: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TpotParts {
    /// What the request would take alone.
    pub base: f64,
    /// What the other running requests add.
    pub batch: f64,
    /// What the prompts of other requests add.
    pub others_prefill: f64,
    /// What the model leaves over.
    pub pauses: f64,
}

/// What a predicted run holds besides its simulated records.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Prediction {
    /// The folders, files or server that the model came from.
    pub sources: Vec<String>,
    /// The model that was played.
    pub server_model: ModelFigures,
    /// One for each step of the run.
    pub steps: Vec<PredictedStep>,
    /// What qualifies the prediction.
    pub warnings: Vec<String>,
    /// The flags of the sweep that would do most to improve the model.
    pub measure_next: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PredictedStep {
    /// How the step goes beyond what was measured, in words.
    pub beyond: Vec<String>,
    /// The 80% ranges of its means.
    pub range: Ranges,
    /// Where its mean latencies go.
    pub breakdown_ms: Breakdown,
    /// Which class slows which.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub interference: Vec<Interference>,
    /// What `--set` changed.
    #[serde(skip_serializing_if = "Setting::is_empty")]
    pub settings: Setting,
    /// The same as the server's own flags.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub flags: Vec<String>,
    /// The workers that then decode, and those that only prefill.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<[usize; 2]>,
    /// What the sources say nothing about, in words.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub assumes: Vec<String>,
    /// Under `--autoscale`, the fleet over time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub autoscaling: Option<Autoscaling>,
}

/// The class without which a figure of another would fall most.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Interference {
    /// The class that is slowed.
    pub class: ClassName,
    /// Its latency, such as `ttft.p90`.
    pub figure: Figure,
    /// That latency in the mix.
    pub ms: f64,
    /// The class that slows it most.
    pub without: ClassName,
    /// That latency without it, by the model.
    pub ms_without: f64,
}

/// A fleet that follows its load.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Autoscaling {
    /// The time that a replica takes to start.
    pub start_up: Span,
    /// How long the load lasts.
    pub length: Span,
    /// How many workers are paid for meanwhile, on average.
    pub mean_workers: f64,
    /// The length of a window.
    pub window: Span,
    /// For each window, the most replicas that serve in it.
    pub serving: Vec<usize>,
    /// For each window, the fewest that would meet its SLOs, if any would.
    pub needed: Vec<Option<usize>>,
}

/// 80% intervals of a predicted step's means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Ranges {
    /// The range of mean TTFT.
    pub ttft_ms: Option<[f64; 2]>,
    /// The range of mean TPOT.
    pub tpot_ms: Option<[f64; 2]>,
    /// The range of mean E2E.
    pub e2e_ms: Option<[f64; 2]>,
    /// The range of the throughput.
    pub output_tokens_per_s: Option<[f64; 2]>,
    /// The range of the requests a second.
    pub requests_per_s: Option<[f64; 2]>,
    /// The range of the goodput.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub goodput_per_s: Option<[f64; 2]>,
    /// The range of the cache's hit rate, where there are hits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_hit_rate: Option<[f64; 2]>,
}
