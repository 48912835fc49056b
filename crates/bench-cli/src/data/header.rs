//! What `run.json` holds besides the figures.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::class::ClassName;
use crate::data::deployment::Deployment;
use crate::data::model::Prediction;
use crate::data::plan::Plan;
use crate::data::server_notes::ServerNotes;
use crate::data::tuning::{Setting, Tuning};
use crate::data::verdict::Verdict;

/// The version of the run folder's layout.
pub const FORMAT: u32 = 1;

/// The part of `run.json` that is not computed from the records.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Header {
    /// The version of the run folder's layout.
    #[schemars(extend("const" = 1))]
    pub format: u32,
    /// Every planned step was measured.
    pub complete: bool,
    /// The version of llmbench that measured.
    pub llmbench: String,
    /// The wall-clock time from which every other moment counts, in microseconds since 1970.
    pub origin_unix_us: u64,
    /// The commit or version of what was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// Every setting that was in effect.
    pub plan: Plan,
    /// What each of the plan's targets showed of itself.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub servers: Vec<ServerNotes>,
    /// After `search`, or `predict` with SLOs and no load: the highest load that meets them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Capacity>,
    /// Present where the records come from a model and not from a server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prediction: Option<Prediction>,
    /// The result file of `vllm bench serve` that the figures were read from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub imported_from: Option<String>,
    /// After `tune` or `predict --set`: the setting that won, if any meets the SLOs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best: Option<Setting>,
    /// After `tune`: every trial.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tuning: Option<Tuning>,
}

impl Header {
    /// What that target states about itself.
    pub fn deployment(&self, target: usize) -> Deployment {
        self.servers.get(target).map(|notes| notes.deployment).unwrap_or_default()
    }
}

/// The highest load that meets the SLOs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Capacity {
    /// The capacity, where it is in users.
    pub concurrency: Option<u32>,
    /// The capacity, where it is in arrivals a second. A conversation is one arrival.
    pub rate_per_s: Option<f64>,
    /// From the capacity to a load that does not hold.
    pub range: Option<[f64; 2]>,
    /// Whether the capacity is confirmed.
    pub verdict: Verdict,
    /// The step that shows that the capacity holds.
    pub passing_step: Option<usize>,
    /// The step that shows a load that does not.
    pub failing_step: Option<usize>,
    /// The rate of `--target-rate`.
    pub target_rate_per_s: Option<f64>,
    /// The workers that the target rate needs, or under `--autoscale` those of a fixed fleet.
    pub replicas: Option<usize>,
    /// How much more than the target rate they carry, as a share.
    pub headroom: Option<f64>,
    /// The cost of those replicas, or else of the measured ones.
    pub cost_per_hour: Option<f64>,
    /// Their cost for the tokens of the target rate, or else of the capacity.
    pub cost_per_million_output_tokens: Option<f64>,
    /// The class whose SLO is the first to be missed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limiting_class: Option<ClassName>,
    /// Under `--autoscale`, what the whole load costs on a fixed fleet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_fixed: Option<f64>,
    /// What it costs on replicas that follow it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_autoscaled: Option<f64>,
    /// The answer in words, with what ended the climb.
    pub summary: String,
}

impl Capacity {
    /// Of the predicted step that shows a capacity.
    pub const LABEL: &str = "capacity";

    /// No capacity, and why.
    pub fn none(verdict: Verdict, summary: String) -> Self {
        Self { verdict, summary, ..Self::default() }
    }
}
