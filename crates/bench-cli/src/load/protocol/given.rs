//! An answer as its server gave it, to be sent back in the next turn. Servers attach signatures, reasoning and ids
//! under names of their own, and refuse a history that has lost them. So every field is kept, known or not.

use serde_json::{Map, Value, json};

use super::framing::SIZE_LIMIT;
use crate::data::record::{Fault, FaultKind};

/// With a chunk's envelope, a token takes about 300 bytes, so this is over 400,000 tokens.
const LONGEST_STREAM: usize = 16 * SIZE_LIMIT;
/// How far back in a list a piece may find its element. Servers write one element at a time.
pub const MOST_OPEN_ELEMENTS: usize = 64;
/// The fields that hold a model's own text, in which a piece that repeats the last is still new.
const TEXTS: [&str; 8] =
    ["content", "text", "refusal", "reasoning", "reasoning_content", "thinking", "summary", "partial_json"];

/// Adds one message of a reply to the answer so far, which begins as `null`.
pub type Gather = fn(&mut Value, &str);

pub struct Given {
    gather: Gather,
    answer: Value,
    bytes: usize,
}

impl Given {
    pub fn new(gather: Gather) -> Self {
        Self { gather, answer: Value::Null, bytes: 0 }
    }

    pub fn add(&mut self, message: &str) -> Result<(), Fault> {
        self.bytes += message.len();
        if self.bytes > LONGEST_STREAM {
            let limit = LONGEST_STREAM >> 20;
            let message =
                format!("the stream of an answer that is sent back is over the limit of {limit} MiB");
            return Err(Fault::new(FaultKind::TooLarge, message));
        }
        (self.gather)(&mut self.answer, message);
        Ok(())
    }

    pub fn into_json(self) -> Option<String> {
        (!self.answer.is_null()).then(|| self.answer.to_string())
    }
}

/// Joins a streamed piece to the object so far: texts grow, lists gain or continue elements, and the rest is replaced.
pub fn join(whole: &mut Map<String, Value>, piece: Map<String, Value>) {
    for (name, value) in piece.into_iter().filter(|(_, value)| !value.is_null()) {
        match whole.get_mut(&name) {
            Some(held) => join_field(&name, held, value),
            None => {
                whole.insert(name, value);
            }
        }
    }
}

fn join_field(name: &str, held: &mut Value, piece: Value) {
    let as_parts =
        |text: &str| if text.is_empty() { Vec::new() } else { vec![json!({"type": "text", "text": text})] };
    match (held, piece) {
        (Value::String(text), Value::String(more)) => {
            let is_repeated_label =
                *text == more && !TEXTS.contains(&name) && !more.contains(char::is_whitespace);
            if !is_repeated_label {
                text.push_str(&more);
            }
        }
        (Value::Object(fields), Value::Object(more)) => join(fields, more),
        (Value::Array(list), Value::Array(more)) => {
            more.into_iter().for_each(|piece| join_element(list, piece))
        }
        // Mistral streams its reasoning as typed parts, and the rest of the same field as bare text.
        (Value::Array(list), Value::String(more)) => {
            as_parts(&more).into_iter().for_each(|piece| join_element(list, piece))
        }
        (held, Value::Array(more)) => {
            *held = as_parts(held.as_str().unwrap_or_default()).into_iter().chain(more).collect()
        }
        (held, piece) => *held = piece,
    }
}

fn join_element(list: &mut Vec<Value>, piece: Value) {
    let reach = if piece["index"].is_null() { 1 } else { MOST_OPEN_ELEMENTS };
    let open = list.iter_mut().rev().take(reach).find(|element| continues(element, &piece));
    match (open, piece) {
        (Some(Value::Object(element)), Value::Object(piece)) => join(element, piece),
        (Some(_), _) => {}
        (None, piece) => list.push(piece),
    }
}

/// An element goes on while it holds text, and no label of it (an index, type, id or signature) changes.
fn continues(element: &Value, piece: &Value) -> bool {
    let is_blank = |value: &Value| value.is_null() || value == "";
    let agrees = |(name, value): (&String, &Value)| {
        TEXTS.contains(&name.as_str())
            || is_blank(value)
            || is_blank(&element[name])
            || element[name] == *value
    };
    let is_open = !piece["index"].is_null() || TEXTS.iter().any(|name| !element[name].is_null());
    element == piece
        || is_open && element.is_object() && piece.as_object().is_some_and(|fields| fields.iter().all(agrees))
}

/// The answer so far as an object.
pub fn fields(answer: &mut Value) -> &mut Map<String, Value> {
    match answer {
        Value::Object(fields) => fields,
        other => {
            *other = Map::new().into();
            fields(other)
        }
    }
}

/// The answer so far as a list.
pub fn elements(answer: &mut Value) -> &mut Vec<Value> {
    match answer {
        Value::Array(list) => list,
        other => {
            *other = Value::Array(Vec::new());
            elements(other)
        }
    }
}

/// Gives `json` the fields that it lacks, at any depth.
pub fn attach(json: &mut Value, attached: &Map<String, Value>) {
    for (name, value) in attached.iter().filter(|(_, value)| !value.is_null()) {
        match (json.get_mut(name), value) {
            (None, _) => json[name] = value.clone(),
            (Some(own @ Value::Object(_)), Value::Object(more)) => attach(own, more),
            _ => {}
        }
    }
}

/// For APIs whose answer is a list of typed elements. `own` is the same answer's text and calls as llmbench writes
/// them. Its calls have the ids that their results name, so each goes in the place of a given one.
pub fn with_own_calls(given: Vec<Value>, own: Vec<Value>, call_type: &str) -> Vec<Value> {
    let (calls, mut texts): (Vec<_>, Vec<_>) =
        own.into_iter().partition(|element| element["type"] == call_type);
    texts.retain(|text| given.iter().all(|element| element["type"] != text["type"]));
    let (mut calls, mut answer) = (calls.into_iter(), Vec::new());
    for element in given {
        let Value::Object(mut fields) = element else { continue };
        fields.retain(|_, value| !value.is_null());
        if fields.get("type").is_none_or(|kind| kind != call_type) {
            answer.push(fields.into());
        } else if let Some(Value::Object(call)) = calls.next() {
            fields.extend(call);
            answer.append(&mut texts);
            answer.push(fields.into());
        }
    }
    answer.into_iter().chain(texts).chain(calls).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn joined(field: &str, pieces: Value) -> Value {
        let mut whole = Map::new();
        for piece in pieces.as_array().unwrap() {
            join(&mut whole, Map::from_iter([(field.to_owned(), piece.clone())]));
        }
        whole[field].take()
    }

    #[test]
    fn text_grows_under_any_name_and_a_label_does_not() {
        assert_eq!(joined("content", json!(["ha", null, "ha"])), "haha");
        assert_eq!(joined("musing", json!([" so", " so", "."])), " so so.");
        assert_eq!(joined("channel", json!(["analysis", "analysis"])), "analysis");
    }

    #[test]
    fn a_signature_joins_the_text_that_it_signs_and_other_elements_stay_apart() {
        for index in [json!(0), Value::Null] {
            let text = |text| json!([{"type": "text", "text": text, "format": "v1", "index": index}]);
            let sealed = |id| json!([{"type": "sealed", "id": id, "data": "c2Vh", "index": index}]);
            let signature = json!([{"type": "text", "signature": "c2ln", "index": index}]);
            assert_eq!(
                joined("details", json!([text("a"), text("a"), signature, sealed("x"), sealed("y")])),
                json!([
                    {"type": "text", "text": "aa", "format": "v1", "index": index, "signature": "c2ln"},
                    sealed("x")[0],
                    sealed("y")[0],
                ])
            );
        }
    }

    #[test]
    fn typed_parts_and_bare_text_make_one_list() {
        let thinking = |text| json!([{"type": "thinking", "thinking": [{"type": "text", "text": text}]}]);
        assert_eq!(
            joined("content", json!(["", thinking("h"), thinking("m"), "Ye", "s"])),
            json!([thinking("hm")[0], {"type": "text", "text": "Yes"}])
        );
    }
}
