//! The names that formats give their fields, and the ways that people write numbers in them.

use serde_json::{Map, Value};

use super::options::TimeUnit;
use crate::data::text;
use crate::data::units::Lengths;

/// As `key_of` spells them. Of several that a row has, the first in the list is used, so new names go last.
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
    "userprompt",
    "prompttext",
    "inputtext",
    "problem",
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
    "prompttokenscount",
    "inputtokenscount",
    "prompttokencount",
    "inputtokencount",
    "numprefilltokens",
    "prefilltokens",
    "numprompttokens",
    "numinputtokens",
    "promptlength",
    "inputsequencelength",
    "isl",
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
    "outputtokenscount",
    "completiontokenscount",
    "outputtokencount",
    "completiontokencount",
    "numdecodetokens",
    "decodetokens",
    "numoutputtokens",
    "numcompletiontokens",
    "numgeneratedtokens",
    "expectedoutputtokens",
    "expectedoutputlength",
    "outputsequencelength",
    "osl",
];
/// Each may end in a unit, as `timestamp_ms` does.
pub const TIME: Names = &[
    "timestamp",
    "arrivaltime",
    "arrivedat",
    "arrival",
    "arrivaltimestamp",
    "starttime",
    "startedat",
    "starttimestamp",
    "requeststarttime",
    "sendtime",
    "sentat",
    "relativetimestamp",
    "createdat",
    "created",
    "datetime",
    "time",
    "ts",
];
pub const IMAGES: Names =
    &["image", "images", "imageurl", "imageurls", "imagepath", "imagefile", "imagefiles"];
pub const AUDIO: Names = &["audio", "audios", "audiourl", "audiopath", "audiofile", "audiofilepath"];
pub const VIDEO: Names = &["video", "videos", "videourl", "videopath", "videofile"];
pub const DOCUMENTS: Names = &["documents", "passages", "texts"];
/// Keys under which an object holds a list of rows.
const LISTS: Names = &[
    "prompts",
    "questions",
    "queries",
    "data",
    "dataset",
    "requests",
    "rows",
    "items",
    "records",
    "samples",
    "examples",
    "instances",
];

pub const EXPECTED: &str = "expected `prompt`, `text`, `messages`, `conversations` or `turns`, or a length such as `input_length` or `ContextTokens`";

/// Letter case, spaces, quotes and underscores do not tell names apart.
fn key_of(name: &str) -> String {
    let mut key = name.to_ascii_lowercase();
    key.retain(|letter| letter.is_ascii_alphanumeric());
    key
}

fn is_among(name: &str, lists: &[Names]) -> bool {
    let key = key_of(name);
    lists.iter().any(|names| names.contains(&key.as_str()))
}

const PROMPTS: [Names; 6] = [TEXT, INPUT_LENGTH, MESSAGES, DIALOGUE, TURNS, AUDIO];

/// The field of an item that has this key, however it is spelled.
pub fn find<'a>(item: &'a Value, key: &str) -> Option<&'a Value> {
    let is_it = |name: &String| {
        name.bytes()
            .filter(u8::is_ascii_alphanumeric)
            .map(|letter| letter.to_ascii_lowercase())
            .eq(key.bytes())
    };
    item.as_object()?.iter().find(|(name, _)| is_it(name)).map(|(_, value)| value)
}

pub fn is_prompt_column(name: &str) -> bool {
    is_among(name, &PROMPTS)
}

pub fn is_length_column(name: &str) -> bool {
    is_among(name, &[INPUT_LENGTH, OUTPUT_LENGTH])
}

pub fn is_list_name(name: &str) -> bool {
    is_among(name, &[LISTS])
}

/// The fields of a row that have a value and have not been used yet.
#[derive(Clone, Default)]
pub struct Fields(pub Vec<Field>);

#[derive(Clone)]
pub struct Field {
    /// As the file spells it.
    pub name: String,
    key: String,
    pub value: Value,
}

impl Fields {
    pub fn new(object: Map<String, Value>) -> Self {
        let filled = object.into_iter().filter(|(_, value)| !value.is_null());
        Self(filled.map(|(name, value)| Field::new(name, value)).collect())
    }

    fn place(&self, names: Names) -> Option<usize> {
        names.iter().find_map(|name| self.0.iter().position(|field| field.is(name)))
    }

    pub fn get(&self, names: Names) -> Option<&Field> {
        self.place(names).map(|place| &self.0[place])
    }

    pub fn has(&self, names: Names) -> bool {
        self.place(names).is_some()
    }

    pub fn has_prompt(&self) -> bool {
        PROMPTS.iter().any(|names| self.has(names))
    }

    pub fn take(&mut self, names: Names) -> Option<Field> {
        self.place(names).map(|place| self.0.remove(place))
    }

    /// Takes a field whose name may end in a unit, as `delay_ms` or `Timestamp (s)` do.
    pub fn take_with_unit(&mut self, names: Names) -> Option<(Field, Option<TimeUnit>)> {
        let unit = |field: &Field, name: &str| match field.key.strip_prefix(name)? {
            "" => Some(None),
            // A plural, as in `timestamps`.
            "s" if field.name.to_ascii_lowercase().contains(&format!("{name}s")) => Some(None),
            ending => ending.parse().ok().map(Some),
        };
        let (place, unit) = names.iter().find_map(|name| {
            self.0.iter().enumerate().find_map(|(place, field)| Some((place, unit(field, name)?)))
        })?;
        Some((self.0.remove(place), unit))
    }
}

impl Field {
    pub fn new(name: String, value: Value) -> Self {
        Self { key: key_of(&name), name, value }
    }

    pub fn is(&self, key: &str) -> bool {
        self.key == key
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
                    parts.iter().map(|part| part.as_str().or(part["text"].as_str())).collect();
                texts
                    .map(|texts| texts.join("\n"))
                    .ok_or_else(|| self.is_not("text; token ids are not supported"))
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
