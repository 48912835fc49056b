//! Why a step's figures cannot be taken at their word. `analysis::judge` decides that.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::verdict::Verdict;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Defect {
    /// Its fixed name, which `--allow` takes.
    pub kind: DefectKind,
    /// What was seen, as a clause: `12 of 40 answers were garbage`.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum DefectKind {
    CorruptOutput,
    TruncatedPrompt,
    InvalidReplies,
    UnservedUsers,
    ShortOutput,
    UnequalOutput,
    ImplausibleCounts,
    ServerDown,
    Incomplete,
    ClientStalled,
    PoorOverlap,
    Extrapolated,
}

impl DefectKind {
    /// Its name for `--allow`. Absent where a user cannot accept it.
    pub fn allowance(self) -> Option<&'static str> {
        match self {
            Self::CorruptOutput => Some("corrupt-output"),
            Self::TruncatedPrompt => Some("truncated-prompt"),
            Self::InvalidReplies => Some("invalid-replies"),
            Self::ShortOutput => Some("short-output"),
            Self::UnequalOutput => Some("unequal-output"),
            Self::ImplausibleCounts => Some("implausible-counts"),
            _ => None,
        }
    }

    pub fn is_among(self, allowed: &[String]) -> bool {
        allowed.iter().any(|name| Some(name.as_str()) == self.allowance())
    }

    /// Whether the server did not do the work, as opposed to llmbench not having seen all of it.
    pub fn is_broken_work(self) -> bool {
        !matches!(self, Self::Incomplete | Self::ClientStalled | Self::PoorOverlap | Self::Extrapolated)
    }

    /// Whether users were surely harmed. The other kinds may have an innocent cause, and only rule out a pass.
    pub fn fails(self) -> bool {
        matches!(
            self,
            Self::CorruptOutput | Self::TruncatedPrompt | Self::InvalidReplies | Self::UnservedUsers
        )
    }

    /// What becomes of a verdict on the step's figures.
    pub fn limit(self, verdict: Verdict) -> Verdict {
        match self {
            // A miss is then no fault of the server's either.
            Self::ClientStalled => Verdict::Inconclusive,
            _ if self.fails() => Verdict::Fail,
            _ => verdict.max(Verdict::Inconclusive),
        }
    }
}

impl Defect {
    pub fn new(kind: DefectKind, detail: impl Into<String>) -> Self {
        Self { kind, detail: detail.into() }
    }
}

/// With the way to accept it.
impl std::fmt::Display for Defect {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.detail)?;
        self.kind.allowance().map_or(Ok(()), |name| write!(f, " (--allow {name} accepts that)"))
    }
}
