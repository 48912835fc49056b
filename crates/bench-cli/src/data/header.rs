//! What `run.json` holds besides the figures.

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
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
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
    pub plan: Plan,
    /// One for each of the plan's targets.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub servers: Vec<ServerNotes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Capacity>,
    /// Present where the records come from a model and not from a server.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prediction: Option<Prediction>,
    /// After `tune` or `predict --set`: the setting that won, if any meets the SLOs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best: Option<Setting>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tuning: Option<Tuning>,
}

impl Header {
    /// What that target states about itself.
    pub fn deployment(&self, target: usize) -> Deployment {
        self.servers.get(target).map(|notes| notes.deployment).unwrap_or_default()
    }
}

/// The answer of a search, as `run.json` holds it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Capacity {
    pub concurrency: Option<u32>,
    pub rate_per_s: Option<f64>,
    /// From the safe load, which is the one above, to one that does not hold.
    pub range: Option<[f64; 2]>,
    pub verdict: Verdict,
    /// The confirming steps on the two sides of the boundary.
    pub passing_step: Option<usize>,
    pub failing_step: Option<usize>,
    pub target_rate_per_s: Option<f64>,
    /// Those that the target rate needs, and how much more than it they carry, as a share.
    pub replicas: Option<usize>,
    pub headroom: Option<f64>,
    /// Of those replicas at the target rate, or else of the measured ones at their capacity.
    pub cost_per_hour: Option<f64>,
    pub cost_per_million_output_tokens: Option<f64>,
    /// The class whose SLO is the first to be missed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limiting_class: Option<ClassName>,
    /// Under `--autoscale`, what the whole load costs on `replicas`, and on those that follow it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_fixed: Option<f64>,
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
