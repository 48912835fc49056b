//! A message of a conversation, in no protocol's terms.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
}

impl Message {
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: Role::User, content: content.into() }
    }

    /// A conversation as one text.
    pub fn joined(messages: &[Self]) -> String {
        messages.iter().map(|message| message.content.as_str()).collect::<Vec<_>>().join("\n\n")
    }
}
