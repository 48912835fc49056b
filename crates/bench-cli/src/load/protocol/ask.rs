//! What one request asks for, in no protocol's terms.

use serde_json::Value;

use crate::data::api::Dialect;
use crate::load::constraints::{Constraints, Tools};
use crate::load::message::Message;

/// Stands for the model of a server that names none and needs none.
pub const UNNAMED_MODEL: &str = "unnamed";

pub struct Ask<'a> {
    pub model: &'a str,
    pub messages: &'a [Message],
    pub output_tokens: u32,
    pub stream: bool,
    pub dialect: &'a Dialect,
    pub constraints: Option<&'a Constraints>,
    pub repeats: Repeats,
}

/// What a prompt has in common with others on purpose, for APIs that cache only what they are told to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Repeats {
    /// It begins as another does.
    pub start: bool,
    /// The length of the shared prefix in its first message, or 0.
    pub prefix_bytes: usize,
    /// A later turn begins with all of it.
    pub whole: bool,
}

impl Ask<'_> {
    /// The conversation as one text, for APIs without roles.
    pub fn prompt(&self) -> String {
        Message::joined(self.messages)
    }

    pub(super) fn tools(&self) -> Option<&Tools> {
        self.constraints?.tools.as_ref()
    }

    /// OpenAI's `json_schema` object.
    pub(super) fn format(&self) -> Option<&Value> {
        self.constraints?.format.as_ref()
    }

    /// Adds the two settings that most APIs name alike.
    pub(super) fn add_sampling(&self, fields: &mut Value) {
        if let Some(temperature) = self.dialect.temperature {
            fields["temperature"] = temperature.into();
        }
        if self.dialect.ignore_eos && !self.constraints.is_some_and(Constraints::end_the_answer) {
            fields["ignore_eos"] = true.into();
        }
    }
}
