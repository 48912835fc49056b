//! How much work a server did for a request, in the little that it takes to hold it against a rival's.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WorkDone {
    pub prompt_tokens: Option<Mean>,
    pub answer_tokens: Option<Mean>,
    /// The share of the answers that were mostly symbols or a mix of scripts.
    pub noise_share: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mean {
    pub value: f64,
    pub standard_error: f64,
}
