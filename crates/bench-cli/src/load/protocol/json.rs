//! Lenient reading of the JSON that servers send.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;

use crate::data::record::{Fault, FaultKind};

/// Far above the choices that anyone asks for; an element takes more memory than its text.
pub const LONGEST_LIST: usize = 1024;

/// A string that is borrowed from the message where no escape forces a copy, even inside an `Option`.
#[derive(Debug, Default, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// An array whose first element needs no allocation: this runs for every token.
pub struct List<T> {
    pub first: Option<T>,
    pub rest: Vec<T>,
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self { first: None, rest: Vec::new() })
    }
}

impl<'de, T: Deserialize<'de>> serde::de::Visitor<'de> for List<T> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: serde::de::SeqAccess<'de>>(mut self, mut elements: A) -> Result<Self, A::Error> {
        self.first = elements.next_element()?;
        if self.first.is_some() {
            while let Some(element) = elements.next_element()? {
                if self.rest.len() >= LONGEST_LIST {
                    return Err(serde::de::Error::custom(format!(
                        "over the limit of {LONGEST_LIST} choices"
                    )));
                }
                self.rest.push(element);
            }
        }
        Ok(self)
    }
}

/// A count, which some servers write with a fraction. One that is negative or too large is unknown.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Count(Option<f64>);

impl Count {
    pub fn get(self) -> Option<u32> {
        self.0.filter(|count| (0.0..=f64::from(u32::MAX)).contains(count)).map(|count| count as u32)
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
        // Before what it expected, serde quotes what it found.
        let cause = error.to_string();
        let cause =
            cause.rsplit_once(", expected ").map_or(cause.clone(), |(_, due)| format!("expected {due}"));
        let page = if is_page(message) { format!(": {message}") } else { String::new() };
        let fault = Fault::new(FaultKind::BadResponse, format!("not the JSON of this API ({cause}){page}"));
        if page.is_empty() { fault.about(message) } else { fault }
    })
}

/// Whether it is a web server's page, and so no model's answer.
fn is_page(body: &str) -> bool {
    let start = body.trim_start().as_bytes();
    ["<!doctype html", "<html", "<h1>"]
        .iter()
        .any(|tag| start.get(..tag.len()).is_some_and(|own| own.eq_ignore_ascii_case(tag.as_bytes())))
}

/// The fault for a message that reports an error under status 200.
pub fn stream_error(message: &str) -> Fault {
    let words = Some(error_text(message)).filter(|words| !words.is_empty());
    Fault::new(FaultKind::StreamError, words.as_deref().unwrap_or("an error without a message"))
}

/// The server's own words about a failure. What stands beside them may be the answer so far, and is left out.
pub fn error_text(body: &str) -> String {
    let json = without_framing(body);
    error_words(json).unwrap_or_else(|| if json.starts_with('{') { words_in(json) } else { json.to_owned() })
}

/// The same for a request that was refused. It has no answer, so a body of an unknown shape is given whole.
pub fn refusal_text(body: &str) -> String {
    error_words(without_framing(body)).unwrap_or_else(|| body.trim().to_owned())
}

fn without_framing(body: &str) -> &str {
    body.trim().trim_start_matches("data:").trim_start()
}

/// Out of any of the shapes that errors come in.
fn error_words(json: &str) -> Option<String> {
    fn words(value: &Value) -> Option<String> {
        match value {
            Value::String(text) => Some(text.clone()),
            Value::Array(_) => Some(value.to_string()),
            _ => ["error", "message", "detail"].iter().find_map(|key| words(value.get(key)?)),
        }
    }
    words(&serde_json::from_str(json).ok()?)
}

/// What a reply says about itself, wherever in its messages that stands. Any other text may be the answer, so of
/// that it gives only the field's name.
pub fn words_in(body: &str) -> String {
    /// Fields that every reply has, and that explain nothing.
    const ROUTINE: &str = "id object model model_name model_version created_at role type system_fingerprint \
                           service_tier obfuscation generation_settings prompt";
    /// The endings of the fields that explain.
    const EXPLAINING: [&str; 7] = ["code", "detail", "error", "message", "msg", "reason", "status"];
    fn gather(name: &str, value: &Value, words: &mut Vec<String>) {
        let explains = EXPLAINING.iter().any(|ending| name.to_ascii_lowercase().ends_with(ending));
        match value {
            _ if ROUTINE.split(' ').any(|routine| routine == name) => {}
            // Whatever the fields of an answer are called, they explain nothing.
            Value::Object(_) | Value::Array(_) if ["content", "arguments", "input"].contains(&name) => {}
            Value::Object(fields) => fields.iter().for_each(|(name, value)| gather(name, value, words)),
            Value::Array(items) => items.iter().for_each(|item| gather(name, item, words)),
            Value::String(text) if !text.is_empty() => {
                words.push(format!("{name}: {}", if explains { text } else { "…" }))
            }
            Value::Number(number) if name.ends_with("code") || name == "reasoning_tokens" => {
                words.push(format!("{name}: {number}"))
            }
            _ => {}
        }
    }
    let mut words = Vec::new();
    match serde_json::from_str(body) {
        Ok(whole) => gather("body", &whole, &mut words),
        Err(_) if is_page(body) => return body.trim().to_owned(),
        Err(_) => {
            for line in body.lines().filter(|line| !line.starts_with(':') && !line.starts_with("event:")) {
                let message = line.strip_prefix("data:").unwrap_or(line).trim();
                match serde_json::from_str(message) {
                    Ok(value) => gather("data", &value, &mut words),
                    Err(_) if message.is_empty() || is_done(message) => {}
                    Err(_) => words.push("text that is not JSON".to_owned()),
                }
            }
        }
    }
    words.dedup();
    words.join(", ")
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
