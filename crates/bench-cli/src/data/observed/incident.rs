//! The `run.json` of an observed run. `docs/explain.md` defines each key.

use serde::{Deserialize, Serialize};

use super::{Interval, Moment};
use crate::data::model::ModelFigures;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Incident {
    pub format: u32,
    pub llmbench: String,
    pub observed: bool,
    /// In one sentence.
    pub answer: String,
    pub sources: Vec<String>,
    pub model: Option<String>,
    /// What every `from_s` and `to_s` counts from.
    pub origin_unix_us: Moment,
    pub calm: Period,
    pub slow: Option<Period>,
    /// The slow stretch's traffic, as the server of the calm would have served it.
    pub slow_on_calm_server: Option<Period>,
    /// The weightiest first.
    pub findings: Vec<Cause>,
    /// What the sources could not show, and other slow stretches.
    pub notes: Vec<String>,
    pub server_model: Option<ModelFigures>,
    pub steps: [ObservedStep; 1],
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ObservedStep {
    pub windows: Vec<Window>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Window {
    #[serde(flatten)]
    pub figures: Period,
    pub is_slow: bool,
    /// Its traffic on the server of the calm.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modelled_ttft_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modelled_tpot_ms: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Period {
    pub from_s: f64,
    pub to_s: f64,
    pub sent_per_s: f64,
    pub failed: u64,
    pub input_tokens: Option<f64>,
    pub output_tokens: Option<f64>,
    pub cache_hit_rate: Option<f64>,
    pub ttft_ms: Option<Mean>,
    pub tpot_ms: Option<Mean>,
    /// Its ends are equal from a log, and a bucket's from metrics. Past the last bucket it has no upper end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttft_p90_ms: Option<[Option<f64>; 2]>,
}

/// An object, as a measured latency is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Mean {
    pub mean: f64,
}

/// An entry of `findings`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cause {
    pub code: Code,
    pub severity: String,
    pub message: String,
    pub evidence: serde_json::Value,
    pub advice: String,
    pub steps: [usize; 1],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
