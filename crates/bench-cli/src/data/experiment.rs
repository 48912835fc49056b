//! The experiment of `llmbench diagnose` that a step belongs to.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The parts of a diagnosis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Experiment {
    Sizing,
    /// One small request, repeated from the start of the diagnosis to its end.
    Probes,
    Serial,
    ShortFills,
    OutputLengths,
    Connections,
    Prefixes,
    GivenLoad,
    Ladder,
    Refusals,
    Drain,
    BatchSizes,
    TokenLadder,
    Modes,
    Injection,
    Sustained,
    /// The probes that follow the idle spell.
    Rest,
    HangUps,
    PromptLengths,
    LongAnswers,
    SilentAnswer,
}

impl Experiment {
    pub fn label(self) -> &'static str {
        match self {
            Self::Sizing => "sizing",
            Self::Probes => "reference probes",
            Self::Serial => "serial probes",
            Self::ShortFills => "short fills",
            Self::OutputLengths => "output lengths",
            Self::Connections => "connections",
            Self::Prefixes => "repeated prefixes",
            Self::GivenLoad => "given load",
            Self::Ladder => "ladder",
            Self::Refusals => "steady arrivals",
            Self::Drain => "draining batch",
            Self::BatchSizes => "batch sizes",
            Self::TokenLadder => "token ladder",
            Self::Modes => "both modes",
            Self::Injection => "injected prompt",
            Self::Sustained => "sustained load",
            Self::Rest => "idle spell",
            Self::HangUps => "hang-ups",
            Self::PromptLengths => "prompt lengths",
            Self::LongAnswers => "long answers",
            Self::SilentAnswer => "silent answer",
        }
    }

    /// Whether each prompt carries a marker. The others need their exact length, or must stay as small as can be.
    pub fn has_markers(self) -> bool {
        use Experiment::*;
        matches!(
            self,
            Probes | Prefixes | Ladder | Drain | BatchSizes | TokenLadder | Sustained | Rest | HangUps
        )
    }

    /// Release 0.1.0 saved a step's experiment only as its label. These are its labels, whatever today's are.
    pub fn from_label(label: &str) -> Option<Self> {
        Some(match label {
            "sizing" => Self::Sizing,
            "serial probes" => Self::Serial,
            "short fills" => Self::ShortFills,
            "output lengths" => Self::OutputLengths,
            "connections" => Self::Connections,
            "repeated prefixes" => Self::Prefixes,
            "ladder" => Self::Ladder,
            "both modes" => Self::Modes,
            "injected prompt" => Self::Injection,
            "hang-ups" => Self::HangUps,
            "prompt lengths" => Self::PromptLengths,
            _ => return None,
        })
    }
}
