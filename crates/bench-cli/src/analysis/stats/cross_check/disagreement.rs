//! Two witnesses that cannot both be right.

use schemars::JsonSchema;
use serde::Serialize;

/// The figures that a disagreement withholds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    OutputTokens,
    InputTokens,
    CacheHits,
    ServerMetrics,
}

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Disagreement {
    /// The figures that are withheld.
    pub about: Subject,
    /// What was seen. Of several requests, the first.
    pub seen: String,
    /// The requests that show it. Absent where only the step as a whole does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests: Option<u64>,
    /// Verdicts rest on the figures that it withholds.
    pub bars_a_pass: bool,
}

impl Disagreement {
    pub fn of_step(about: Subject, seen: String) -> Self {
        Self { about, seen, requests: None, bars_a_pass: false }
    }
}
