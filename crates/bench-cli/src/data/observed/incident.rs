//! The `run.json` of an observed run.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Interval, Moment};
use crate::data::model::ModelFigures;

/// What `explain` found in a log or in metrics.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Incident {
    /// The version of the run folder's layout.
    #[schemars(extend("const" = 1))]
    pub format: u32,
    /// The version of llmbench that explained it.
    pub llmbench: String,
    /// Always true: no load was sent, so it passes no gate.
    pub observed: bool,
    /// Why it was slow, in one sentence.
    pub answer: String,
    /// The logs and servers that were read.
    pub sources: Vec<String>,
    /// The model whose requests these are.
    pub model: Option<String>,
    /// What every `from_s` and `to_s` counts from, in microseconds since 1970.
    pub origin_unix_us: Moment,
    /// The figures of the time around the slow stretch.
    pub calm: Period,
    /// The figures of the slow stretch. Null if there is none.
    pub slow: Option<Period>,
    /// The slow stretch's traffic, as the server of the calm would have served it.
    pub slow_on_calm_server: Option<Period>,
    /// The causes, from the weightiest.
    pub findings: Vec<Cause>,
    /// What the sources could not show, and other slow stretches.
    pub notes: Vec<String>,
    /// The model that was learnt from the calm.
    pub server_model: Option<ModelFigures>,
    /// One step, which covers the whole time.
    pub steps: [ObservedStep; 1],
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ObservedStep {
    /// The figures over time.
    pub windows: Vec<Window>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Window {
    #[serde(flatten)]
    pub figures: Period,
    /// It lies in the slow stretch.
    pub is_slow: bool,
    /// The mean TTFT that its traffic would have had on the server of the calm.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modelled_ttft_ms: Option<f64>,
    /// The same for TPOT.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modelled_tpot_ms: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Period {
    /// Its start, in seconds from the origin.
    pub from_s: f64,
    /// Its end.
    pub to_s: f64,
    /// The requests that arrived, a second.
    pub sent_per_s: f64,
    /// How many failed.
    pub failed: u64,
    /// The mean length of a prompt.
    pub input_tokens: Option<f64>,
    /// The mean length of an answer.
    pub output_tokens: Option<f64>,
    /// The share of the prompt tokens that were cached.
    pub cache_hit_rate: Option<f64>,
    /// Time to first token.
    pub ttft_ms: Option<Mean>,
    /// Time for each later token.
    pub tpot_ms: Option<Mean>,
    /// The range of TTFT p90. Its ends are equal from a log, and a bucket's from metrics; the last bucket has no upper end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttft_p90_ms: Option<[Option<f64>; 2]>,
}

/// An object, as a measured latency is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Mean {
    /// In milliseconds.
    pub mean: f64,
}

/// A cause of the slowness, in the shape of a run's finding.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Cause {
    /// Its fixed name.
    pub code: Code,
    /// How much it matters.
    pub severity: String,
    /// What was seen, with numbers.
    pub message: String,
    /// The numbers behind the message, as an object whose keys depend on the code.
    pub evidence: serde_json::Value,
    /// What would have prevented it.
    pub advice: String,
    /// Always the one step.
    pub steps: [usize; 1],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Code {
    TrafficShift,
    SlowerServer,
    Queueing,
    KvPressure,
    CacheEviction,
    UnevenReplicas,
    Unexplained,
}

impl Code {
    pub fn name(self) -> &'static str {
        let names = [
            "traffic-shift",
            "slower-server",
            "queueing",
            "kv-pressure",
            "cache-eviction",
            "uneven-replicas",
        ];
        names.get(self as usize).unwrap_or(&"unexplained")
    }
}

impl Incident {
    pub fn interval_of(&self, period: &Period) -> Interval {
        let at = |seconds: f64| self.origin_unix_us.saturating_add((seconds * 1e6) as Moment);
        at(period.from_s)..at(period.to_s)
    }

    /// Whether it was slow for no reason that the sources show.
    pub fn is_open(&self) -> bool {
        self.findings.iter().any(|cause| cause.code == Code::Unexplained)
    }
}
