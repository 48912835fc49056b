//! The names that formats give their fields, and the ways that people write numbers and times in them.

use serde_json::{Map, Value};

use crate::data::text;
use crate::data::units::Lengths;

pub type Names = &'static [&'static str];

pub const MESSAGES: Names = &["messages"];
pub const DIALOGUE: Names = &["conversations", "conversation"];
pub const TURNS: Names = &["turns"];
pub const TEXT: Names = &[
    "prompt",
    "text",
    "textinput",
    "question",
    "instruction",
    "input",
    "inputs",
    "query",
    "prompts",
    "texts",
];
pub const SYSTEM: Names = &["system", "systemprompt", "instructions"];
pub const ANSWER: Names = &["output", "response", "answer", "completion"];
pub const INPUT_LENGTH: Names = &[
    "inputlength",
    "contexttokens",
    "requesttokens",
    "inputtokens",
    "prompttokens",
    "promptlen",
    "inputlen",
];
pub const OUTPUT_LENGTH: Names = &[
    "outputtokens",
    "outputlength",
    "generatedtokens",
    "responsetokens",
    "maxcompletiontokens",
    "maxtokens",
    "maxoutputtokens",
    "maxnewtokens",
    "completiontokens",
    "expectedoutputlen",
    "outputlen",
];
pub const TIME: Names = &["timestamp", "timestampms", "timestamps", "arrivaltime"];

pub const EXPECTED: &str = "expected `prompt`, `text`, `messages`, `conversations` or `turns`, or a length such as `input_length` or `ContextTokens`";

/// Letter case, spaces, quotes and underscores do not tell names apart.
fn is_spelling_of(key: &str, name: &str) -> bool {
    key.bytes().filter(u8::is_ascii_alphanumeric).map(|byte| byte.to_ascii_lowercase()).eq(name.bytes())
}

pub fn is_prompt_column(key: &str) -> bool {
    [TEXT, INPUT_LENGTH].concat().iter().any(|name| is_spelling_of(key, name))
}

pub struct Fields(pub Map<String, Value>);

/// A value, and its name as the file spells it.
pub struct Field {
    pub name: String,
    pub value: Value,
}

impl Fields {
    fn key(&self, names: Names) -> Option<&String> {
        let present = || self.0.iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| key);
        names.iter().find_map(|name| present().find(|key| is_spelling_of(key, name)))
    }

    pub fn has(&self, names: Names) -> bool {
        self.key(names).is_some()
    }

    pub fn take(&mut self, names: Names) -> Option<Field> {
        let name = self.key(names)?.clone();
        self.0.shift_remove(&name).map(|value| Field { name, value })
    }
}

impl Field {
    pub fn is(&self, name: &str) -> bool {
        is_spelling_of(&self.name, name)
    }

    pub fn is_not(&self, expected: &str) -> String {
        format!("`{}` is {}, not {expected}", self.name, text::excerpt(&self.value.to_string(), 60))
    }

    pub fn text(self) -> Result<String, String> {
        match self.value {
            Value::String(text) => Ok(text),
            // OpenAI's content parts, or AIPerf's list of texts.
            Value::Array(ref parts) => {
                let texts: Option<Vec<&str>> =
                    parts.iter().map(|part| part.as_str().or(part["text"].as_str())).collect();
                texts
                    .map(|texts| texts.join("\n"))
                    .ok_or_else(|| self.is_not("text; images, audio and token ids are not supported"))
            }
            _ => Err(self.is_not("text")),
        }
    }

    pub fn list(self) -> Result<Vec<Value>, String> {
        match self.value {
            Value::Array(items) => Ok(items),
            // A list in a table's cell.
            Value::String(ref cell) => serde_json::from_str(cell).map_err(|_| self.is_not("a list")),
            _ => Err(self.is_not("a list")),
        }
    }

    pub fn tokens(&self) -> Result<u32, String> {
        let number = self.value.as_f64().or_else(|| whole_number(self.value.as_str()?));
        let is_count =
            |number: &f64| number.fract() == 0.0 && (0.0..=Lengths::LONGEST.into()).contains(number);
        number
            .filter(is_count)
            .map(|number| number as u32)
            .ok_or_else(|| self.is_not("a plain whole number of tokens up to 10000000"))
    }

    pub fn number(&self) -> Option<f64> {
        let written = |text: &str| {
            // `1,250` could be either; any other lone comma is a decimal one.
            let is_ambiguous = text
                .split_once(',')
                .is_some_and(|(whole, rest)| rest.len() == 3 && whole.len() <= 3 && whole != "0");
            text.replacen(',', ".", usize::from(!is_ambiguous)).parse().ok()
        };
        self.value
            .as_f64()
            .or_else(|| written(self.value.as_str()?.trim()))
            .filter(|number: &f64| (0.0..1e16).contains(number))
    }

    /// In microseconds from any origin. A bare number counts in `unit` microseconds.
    pub fn moment(&self, unit: f64) -> Result<i64, String> {
        let date = |text: &str| {
            let civil = || {
                text.parse::<jiff::civil::DateTime>()
                    .ok()?
                    .to_zoned(jiff::tz::TimeZone::UTC)
                    .ok()
                    .map(|zoned| zoned.timestamp())
            };
            text.parse::<jiff::Timestamp>().ok().or_else(civil)
        };
        match (self.number(), self.value.as_str().and_then(|text| date(text.trim()))) {
            (Some(number), _) => Ok((number * unit).round() as i64),
            (_, Some(date)) => Ok(date.as_microsecond()),
            _ => Err(self.is_not("a time: write a number such as 12.5, or a date as 2024-03-31 18:15:46.68")),
        }
    }
}

/// Reads `1313`, `1313.0` and `1,313` in any locale's spelling. `1.000` is left unread: it may be one or a thousand.
fn whole_number(text: &str) -> Option<f64> {
    let groups: Vec<&str> = text.trim().split([',', '.', ' ', '\'', '\u{a0}', '\u{202f}']).collect();
    let is_digits = |group: &&str| !group.is_empty() && group.bytes().all(|byte| byte.is_ascii_digit());
    match groups[..] {
        _ if text.contains(['e', 'E']) => text.trim().parse().ok(),
        _ if !groups.iter().all(is_digits) => None,
        [whole] => whole.parse().ok(),
        [whole, "000"] if whole.len() <= 3 && text.contains('.') => None,
        [first, ref rest @ ..]
            if first.len() <= 3 && first != "0" && rest.iter().all(|group| group.len() == 3) =>
        {
            groups.concat().parse().ok()
        }
        [whole, zeros] if zeros.bytes().all(|byte| byte == b'0') => whole.parse().ok(),
        _ => None,
    }
}
