//! The outcome of an SLO, a gate or a search.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::exit::Exit;

/// From best to worst, so that the worst of several is their maximum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Pass,
    #[default]
    Inconclusive,
    Fail,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        ["pass", "inconclusive", "fail"][self as usize]
    }

    pub fn exit(self) -> Exit {
        [Exit::Success, Exit::Inconclusive, Exit::Failed][self as usize]
    }
}
