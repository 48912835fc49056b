//! Whether a step asks for streams.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    Stream,
    NonStream,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stream => "stream",
            Self::NonStream => "non-stream",
        }
    }
}
