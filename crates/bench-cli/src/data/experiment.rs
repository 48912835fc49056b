//! The experiment of `llmbench diagnose` that a step belongs to.

use serde::{Deserialize, Serialize};

/// The parts of a diagnosis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Experiment {
    Sizing,
    Serial,
    ShortFills,
    OutputLengths,
    Connections,
    Prefixes,
    Ladder,
    Modes,
    Injection,
    HangUps,
    PromptLengths,
}

impl Experiment {
    pub fn label(self) -> &'static str {
        match self {
            Self::Sizing => "sizing",
            Self::Serial => "serial probes",
            Self::ShortFills => "short fills",
            Self::OutputLengths => "output lengths",
            Self::Connections => "connections",
            Self::Prefixes => "repeated prefixes",
            Self::Ladder => "ladder",
            Self::Modes => "both modes",
            Self::Injection => "injected prompt",
            Self::HangUps => "hang-ups",
            Self::PromptLengths => "prompt lengths",
        }
    }

    /// Release 0.1.0 saved a step's experiment only as its label.
    pub fn from_label(label: &str) -> Option<Self> {
        use Experiment::*;
        [
            Sizing,
            Serial,
            ShortFills,
            OutputLengths,
            Connections,
            Prefixes,
            Ladder,
            Modes,
            Injection,
            HangUps,
            PromptLengths,
        ]
        .into_iter()
        .find(|experiment| experiment.label() == label)
    }
}
