//! Lenient reading of the JSON that servers send.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;

use crate::data::record::{Fault, FaultKind};

/// A string that is borrowed from the message where no escape forces a copy, even inside an `Option`.
#[derive(Debug, Default, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// The first element of an array, read without building the array: this runs for every token.
pub struct First<T>(pub Option<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for First<T> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(None))
    }
}

impl<'de, T: Deserialize<'de>> serde::de::Visitor<'de> for First<T> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: serde::de::SeqAccess<'de>>(self, mut elements: A) -> Result<Self, A::Error> {
        let first = elements.next_element()?;
        while first.is_some() && elements.next_element::<serde::de::IgnoredAny>()?.is_some() {}
        Ok(Self(first))
    }
}

/// Absent, `null` and `""` all mean no text.
pub fn non_empty(text: Option<Text<'_>>) -> Option<Cow<'_, str>> {
    text.map(|text| text.0).filter(|text| !text.is_empty())
}

pub fn text(text: Option<Text<'_>>) -> Cow<'_, str> {
    text.unwrap_or_default().0
}

pub fn is_done(message: &str) -> bool {
    message.trim_ascii() == "[DONE]"
}

pub fn parse<'a, T: Deserialize<'a>>(message: &'a str) -> Result<T, Fault> {
    serde_json::from_str(message).map_err(|error| {
        Fault::new(FaultKind::BadResponse, format!("not the JSON of this API ({error}): {message}"))
    })
}

/// The fault for a message that reports an error under status 200.
pub fn stream_error(message: &str) -> Fault {
    Fault::new(FaultKind::StreamError, error_text(message))
}

/// The server's own words, out of any of the shapes that errors come in.
pub fn error_text(body: &str) -> String {
    fn words(value: &Value) -> Option<String> {
        match value {
            Value::String(text) => Some(text.clone()),
            Value::Array(_) => Some(value.to_string()),
            _ => ["error", "message", "detail"].iter().find_map(|key| words(value.get(key)?)),
        }
    }
    let body = body.trim();
    let json = body.strip_prefix("data:").unwrap_or(body);
    serde_json::from_str(json).ok().as_ref().and_then(words).unwrap_or_else(|| body.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_shape_of_error_gives_its_words() {
        for body in [
            r#"{"error":{"message":"no room","code":503}}"#,
            r#"{"error":"no room"}"#,
            r#"{"object":"error","message":"no room"}"#,
            r#"{"detail":"no room"}"#,
            "data: {\"error\":\"no room\"}\n\n",
            "no room\n",
        ] {
            assert_eq!(error_text(body), "no room", "{body}");
        }
    }
}
