//! The names of the kinds of traffic that run together.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::{secrets, text};

pub type ClassName = Arc<str>;

/// Each has figures of its own, which take 2 MiB, and more would fill no readable table.
pub const MOST_CLASSES: usize = 64;
const LONGEST_NAME: usize = 64;

/// What the requests of one class carry beyond their target's, as it is saved.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ClassRequests {
    /// The names of its headers.
    pub headers: Vec<String>,
    /// The JSON that is merged into its requests, without secrets.
    pub extra_body: Option<serde_json::Value>,
}

impl ClassRequests {
    /// Whether it asks the server to put these requests before others, or behind them.
    pub fn names_a_priority(&self) -> bool {
        let fields = self.extra_body.iter().map(ToString::to_string);
        self.headers
            .iter()
            .cloned()
            .chain(fields)
            .any(|text| text.contains("priority") || text.contains("tier"))
    }
}

pub fn class_name(text: &str) -> Result<ClassName, String> {
    let name = text.trim();
    if name.is_empty() || name.chars().count() > LONGEST_NAME || name.contains(char::is_control) {
        return Err(format!("a class needs a name of 1 to {LONGEST_NAME} characters, on one line"));
    }
    Ok(secrets::redact_in_name(name).into())
}

/// Says that `name` is not among the `known`.
pub fn unknown_class(name: &str, known: &[ClassName]) -> String {
    let known: Vec<&str> = known.iter().map(|name| &**name).collect();
    let hint = match text::closest(name, known.iter().copied()) {
        Some(near) => format!("did you mean {near}?"),
        None if known.is_empty() => "classes come from --classes, [[classes]] or a trace's `class`".into(),
        None => format!("there are {}", known.join(", ")),
    };
    format!("there is no class {name}; {hint}")
}
