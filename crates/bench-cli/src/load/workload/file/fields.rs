//! The fields of a row, and the ways that people write texts, lists and numbers in them.

use serde_json::{Map, Value};

use super::names::{self, Meaning, Names, is_among, key};
use crate::data::text;
use crate::data::units::Lengths;

/// The first of these fields that `item` has a value for, however it spells the name.
pub fn pick<'a>(item: &'a Value, names: &str) -> Option<&'a Value> {
    let object = item.as_object()?;
    let filled = |name| object.iter().find(|(own, value)| !value.is_null() && key(own).eq(key(name)));
    names.split_ascii_whitespace().find_map(filled).map(|(_, value)| value)
}

/// A string as it is, and anything else as JSON.
pub fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// The fields of a row that have a value and have not been used yet.
#[derive(Clone, Default)]
pub struct Fields(pub Vec<Field>);

#[derive(Clone)]
pub struct Field {
    /// As the file spells it.
    pub name: String,
    pub meaning: Meaning,
    pub value: Value,
}

impl Fields {
    pub fn new(object: Map<String, Value>) -> Self {
        let filled = object.into_iter().filter(|(_, value)| !value.is_null());
        Self(filled.map(|(name, value)| Field::new(name, value)).collect())
    }

    fn place(&self, names: Names) -> Option<usize> {
        let meant = self.0.iter().enumerate().filter(|(_, field)| field.meaning.names == names);
        meant.min_by_key(|(_, field)| field.meaning.rank).map(|(place, _)| place)
    }

    pub fn get(&self, names: Names) -> Option<&Field> {
        self.place(names).map(|place| &self.0[place])
    }

    pub fn has(&self, names: Names) -> bool {
        self.place(names).is_some()
    }

    pub fn has_prompt(&self) -> bool {
        names::PROMPTS.iter().any(|names| self.has(names))
    }

    /// `names` is one of the lists that `names.rs` or a layout gives a meaning.
    pub fn take(&mut self, names: Names) -> Option<Field> {
        self.place(names).map(|place| self.0.remove(place))
    }

    pub fn take_all(&mut self, names: Names) -> Vec<Field> {
        self.0.extract_if(.., |field| field.meaning.names == names).collect()
    }

    pub fn take_if(&mut self, is_wanted: impl Fn(&Field) -> bool) -> Option<Field> {
        self.0.iter().position(is_wanted).map(|place| self.0.remove(place))
    }

    /// The first of these names that is there, whatever it means elsewhere.
    pub fn take_named(&mut self, names: &str) -> Option<Field> {
        names.split(' ').find_map(|name| self.take_if(|field| field.is(name)))
    }

    pub fn take_tokens(&mut self, names: Names) -> Result<Option<u32>, String> {
        self.take(names).map(|count| count.tokens()).transpose()
    }

    pub fn has_named(&self, names: &str) -> bool {
        self.0.iter().any(|field| field.is(names))
    }
}

impl Field {
    pub fn new(name: String, value: Value) -> Self {
        Self { meaning: names::meaning(&name), name, value }
    }

    pub fn is(&self, names: &str) -> bool {
        is_among(&self.name, names)
    }

    /// Logs write `{}` and the like where they keep no content.
    pub fn is_placeholder(&self) -> bool {
        match &self.value {
            Value::String(text) => matches!(text.trim(), "" | "{}" | "[]" | "null"),
            Value::Array(items) => items.is_empty(),
            Value::Object(entries) => entries.is_empty(),
            _ => false,
        }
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
                    parts.iter().map(|part| pick(part, "text content").unwrap_or(part).as_str()).collect();
                texts
                    .map(|texts| texts.join("\n"))
                    .ok_or_else(|| self.is_not("text; token ids are not supported"))
            }
            // Gemini's system instruction.
            Value::Object(mut holder) if holder.contains_key("parts") => {
                Self { value: holder["parts"].take(), ..self }.text()
            }
            _ => Err(self.is_not("text")),
        }
    }

    pub fn list(self) -> Result<Vec<Value>, String> {
        match self.value {
            Value::Array(items) => Ok(items),
            // A list in a table's cell.
            Value::String(ref cell) => serde_json::from_str(cell).map_err(|_| self.is_not("a list in JSON")),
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
            .filter(|number: &f64| (0.0..1e19).contains(number))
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
