//! What is kept of an answer's text: its flaw, if it has one, and with `--save-text` the text itself.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Something in an answer that a healthy server rarely or never writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Flaw {
    /// It holds the marker of another request's prompt.
    ForeignMarker,
    /// A run of the token that sampling gives once the logits are not numbers, such as `!!!!`.
    Degenerate,
    /// It is mostly symbols, or jumps between scripts. A weak model can do that by itself.
    Noise,
    /// It ends in one short piece, again and again. A weak model can do that too.
    Repetition,
}

impl Flaw {
    /// Whether no model is weak enough to explain it.
    pub fn is_certain(self) -> bool {
        matches!(self, Self::ForeignMarker | Self::Degenerate)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SavedText {
    /// The prompt, as one text.
    pub prompt: String,
    /// The answer.
    pub answer: String,
    /// The reasoning that was streamed before it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reasoning: String,
}
