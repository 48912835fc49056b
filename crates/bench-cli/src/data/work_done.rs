//! How much work a server did for a request, in the little that it takes to hold it against a rival's.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WorkDone {
    /// The mean length of a prompt.
    pub prompt_tokens: Option<MeanLength>,
    /// The mean length of an answer.
    pub answer_tokens: Option<MeanLength>,
    /// The share of the answers that were mostly symbols or a mix of scripts.
    pub noise_share: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MeanLength {
    /// The mean, in tokens.
    pub value: f64,
    /// Its standard error.
    pub standard_error: f64,
}
