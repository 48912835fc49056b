//! A message of a conversation, in no protocol's terms.

use std::borrow::Cow;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::media::Media;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    #[serde(rename = "content", with = "content")]
    pub parts: Vec<Part>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
    /// Its message holds one `Part::ToolResult`.
    Tool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Part {
    Text(String),
    Reasoning(String),
    Media(Box<Media>),
    ToolCall(ToolCall),
    ToolResult {
        call_id: String,
        text: String,
    },
    /// The whole answer as its server gave it, in the JSON of that server's API.
    Given(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON, as the model wrote it.
    pub arguments: String,
    /// What else the server gave with it, such as a signature.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub attached: Map<String, Value>,
}

impl ToolCall {
    /// For a call that came without an id. Mistral's templates insist on nine letters and digits.
    pub fn id_for(place: usize) -> String {
        format!("call{place:05}")
    }
}

impl Part {
    /// What a model reads of it as text.
    fn text(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Text(text) | Self::Reasoning(text) | Self::ToolResult { text, .. } => Some(text.into()),
            Self::ToolCall(call) => Some(format!("{} {}", call.name, call.arguments).into()),
            Self::Media(_) | Self::Given(_) => None,
        }
    }
}

impl From<Media> for Part {
    fn from(media: Media) -> Self {
        Self::Media(Box::new(media))
    }
}

impl Message {
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self { role, parts: vec![Part::Text(text.into())] }
    }

    pub fn user(text: impl Into<String>) -> Self {
        Self::new(Role::User, text)
    }

    pub fn tool_result(call_id: impl Into<String>, text: impl Into<String>) -> Self {
        Self {
            role: Role::Tool,
            parts: vec![Part::ToolResult { call_id: call_id.into(), text: text.into() }],
        }
    }

    /// All that is text in it, reasoning and tool calls included.
    pub fn text(&self) -> Cow<'_, str> {
        match &self.parts[..] {
            [only] => only.text().unwrap_or_default(),
            parts => parts.iter().filter_map(Part::text).join("\n").into(),
        }
    }

    /// The same without reasoning and tool calls, for APIs that have fields for those.
    pub fn said(&self) -> String {
        let is_said = |part: &&Part| matches!(part, Part::Text(_) | Part::ToolResult { .. });
        self.parts.iter().filter(is_said).filter_map(Part::text).join("\n")
    }

    /// Its first text, which is added if it has none.
    pub fn text_mut(&mut self) -> &mut String {
        let is_text = |part: &Part| matches!(part, Part::Text(_) | Part::ToolResult { .. });
        if !self.parts.iter().any(is_text) {
            self.parts.push(Part::Text(String::new()));
        }
        match self.parts.iter_mut().find(|part| is_text(part)) {
            Some(Part::Text(text) | Part::ToolResult { text, .. }) => text,
            _ => unreachable!("a text was just added"),
        }
    }

    /// Takes in what `other` says and shows, so that roles can alternate.
    pub fn absorb(&mut self, other: Self, gap: &str) {
        self.text_mut().extend([gap, &other.text()]);
        self.parts.extend(other.parts.into_iter().filter(|part| matches!(part, Part::Media(_))));
    }

    pub fn media(&self) -> impl Iterator<Item = &Media> {
        self.parts.iter().filter_map(|part| if let Part::Media(media) = part { Some(&**media) } else { None })
    }

    pub fn calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.parts.iter().filter_map(|part| if let Part::ToolCall(call) = part { Some(call) } else { None })
    }

    pub fn has_given(&self) -> bool {
        matches!(self.parts.last(), Some(Part::Given(_)))
    }

    /// The answer as its server gave it.
    pub fn given(&self) -> Option<Value> {
        if let Some(Part::Given(json)) = self.parts.last() { serde_json::from_str(json).ok() } else { None }
    }

    /// The id of the call that a tool's message answers.
    pub fn answered_call(&self) -> Option<&str> {
        if let Some(Part::ToolResult { call_id, .. }) = self.parts.first() { Some(call_id) } else { None }
    }

    /// Roughly, in bytes of memory.
    pub fn size(&self) -> usize {
        let size = |part: &Part| match part {
            Part::Media(media) => media.bytes().len(),
            Part::Given(json) => json.len(),
            other => other.text().map_or(0, |text| text.len()),
        };
        size_of::<Self>() + self.parts.iter().map(|part| size_of::<Part>() + size(part)).sum::<usize>()
    }

    /// A conversation as one text.
    pub fn joined(messages: &[Self]) -> String {
        messages.iter().map(Self::text).collect::<Vec<_>>().join("\n\n")
    }
}

/// Text alone is written as a string, as the fingerprints of saved runs have it.
mod content {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Part;

    pub fn serialize<S: Serializer>(parts: &[Part], serializer: S) -> Result<S::Ok, S::Error> {
        if let [Part::Text(text)] = parts { text.serialize(serializer) } else { parts.serialize(serializer) }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Part>, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Content {
            Text(String),
            Parts(Vec<Part>),
        }
        Ok(match Content::deserialize(deserializer)? {
            Content::Text(text) => vec![Part::Text(text)],
            Content::Parts(parts) => parts,
        })
    }
}
