//! What `tune` has tried so far. It is saved after each setting, and is all that resuming needs.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::defect::Defect;
use crate::data::plan::{Load, Workload};
use crate::data::work_done::WorkDone;

/// A value for each name of the grid.
pub type Setting = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Tuning {
    /// What the settings are ranked by.
    pub goal: Goal,
    /// The flags that every trial shares, without secrets. A tuning goes on only with the same.
    pub shared_flags: Vec<String>,
    /// What the requests held.
    pub workload: Workload,
    /// The broken work that `--allow` accepts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allowed: Vec<String>,
    /// How many settings the grid has.
    pub settings: usize,
    /// The settings that were started, in that order.
    pub trials: Vec<Trial>,
    /// The two best settings, measured again in turns.
    pub turns: Vec<Trial>,
    /// The run folder that the server's model was learnt from, within that of the tuning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model_run: Option<String>,
    /// Every setting as that model scores it, from the best.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub predictions: Vec<Trial>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    /// Requests a second that meet the SLOs, at the load given
    #[default]
    Goodput,
    /// The highest load that meets the SLOs, by a search for each setting
    Capacity,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Trial {
    /// The value of each `--try`.
    pub setting: Setting,
    /// What started the server.
    pub command: String,
    /// How far it got.
    pub outcome: TrialOutcome,
    /// Why it was dropped, or how it failed.
    pub note: Option<String>,
    /// Its run folder, within that of the tuning.
    pub run: Option<String>,
    /// One for each load that was measured in full; after a search, for the capacity.
    pub scores: Vec<Score>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TrialOutcome {
    #[default]
    Measured,
    /// A short step showed that it cannot win.
    Dropped,
    DidNotStart,
    /// Its server died, or answered nothing.
    Failed,
}

/// One setting at one load, as the mean of its repeats.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Score {
    /// The load that it was measured at.
    pub load: Load,
    /// The first SLO that a repeat missed, with its figure.
    pub missed: Option<String>,
    /// No SLO was missed, but the step could not show that all were met.
    pub undecided: bool,
    /// The work that the server did not do. Such a score is not ranked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broken_work: Option<Defect>,
    /// The work that the server did, to be held against other settings'.
    pub work: WorkDone,
    /// What its run says that puts it in doubt, in sentences.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub doubts: Vec<String>,
    /// The requests a second that met every limit.
    pub goodput_per_s: f64,
    /// The 80% interval of what it is ranked by: its goodput, or its capacity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub range: Option<[f64; 2]>,
    /// The goodput of the short step before. Other settings' short steps are held against it.
    pub scout_goodput_per_s: Option<f64>,
    /// The throughput.
    pub output_tokens_per_s: Option<f64>,
    /// The median TTFT.
    pub ttft_p50_ms: Option<f64>,
    /// The median TPOT.
    pub tpot_p50_ms: Option<f64>,
}

impl TrialOutcome {
    pub fn in_words(self) -> &'static str {
        ["was measured", "was dropped", "did not start", "failed"][self as usize]
    }
}

impl Trial {
    /// `slots=4 kv=unified`.
    pub fn name(&self) -> String {
        self.setting.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
    }
}
