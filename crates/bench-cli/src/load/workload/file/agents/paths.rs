//! Finds a layout's fields in a record, however the record nests them.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::load::workload::file::fields::{pick, plain};
use crate::load::workload::file::names::{is_among, key};

/// No convention has more dots in a name.
const DEEPEST: usize = 16;
/// Where a span has its attributes.
const ATTRIBUTES: &str = "attributes tags span_attributes";
/// OpenInference wraps each item of a list in one of these.
const WRAPPERS: &str = "message message_content tool_call tool json_schema";

/// A path's steps have dots between. A step is a name, `one|other`, `*` for each item of a list, `*word` for each
/// field with that word in its name, or `name=value` to go on only where a field has that value.
pub fn select<'a>(value: &'a Value, path: &str) -> Vec<&'a Value> {
    // Not `str::split`, whose search takes longer to set up than these short paths take to read.
    let field = |value: &'a Value, names: &str| names.split(['|']).find_map(|name| pick(value, name));
    let Some(step) = path.split(['.']).next().filter(|step| !step.is_empty()) else { return vec![value] };
    let rest = path[step.len()..].trim_start_matches('.');
    // Most steps are a plain name, which needs no list.
    if !step.bytes().any(|byte| byte == b'*' || byte == b'=') {
        return field(value, step).map_or_else(Vec::new, |inner| select(inner, rest));
    }
    let found: Vec<&Value> = match (step.strip_prefix('*'), step.split_once(['='])) {
        (Some(""), _) => value.as_array().into_iter().flatten().collect(),
        (Some(word), _) => {
            let fields = value.as_object().into_iter().flatten();
            fields
                .filter(|(name, value)| name.contains(word) && !value.is_null())
                .map(|(_, value)| value)
                .collect()
        }
        (_, Some((names, wanted))) => {
            let has = |own: String| wanted.split('|').any(|wanted| key(wanted).eq(key(&own)));
            Vec::from_iter(field(value, names).map(plain).is_some_and(has).then_some(value))
        }
        _ => Vec::new(),
    };
    found.into_iter().flat_map(|value| select(value, rest)).collect()
}

/// A record as one tree: its attributes beside its fields, dotted names nested, and JSON in a text read.
pub fn tree(record: &Value) -> Value {
    let mut entries = Vec::new();
    for (name, value) in record.as_object().into_iter().flatten() {
        if is_among(name, ATTRIBUTES) {
            entries.splice(0..0, pairs(&decoded(name, value.clone())));
        } else {
            entries.push((name.trim_start_matches("attributes.").to_owned(), value.clone()));
        }
    }
    nest(entries, 0)
}

/// OTLP and Jaeger list an object's entries, and OTLP has each value under the name of its type.
fn pairs(object: &Value) -> Vec<(String, Value)> {
    fn untyped(typed: &Value) -> Value {
        match typed.as_object().and_then(|typed| typed.iter().next()) {
            Some((kind, list)) if is_among(kind, "array_value") => {
                select(list, "values.*").into_iter().map(untyped).collect()
            }
            Some((kind, object)) if is_among(kind, "kvlist_value") => {
                pairs(&object["values"]).into_iter().collect()
            }
            other => other.map_or(typed, |(_, value)| value).clone(),
        }
    }
    let listed = select(object, "*").into_iter().map(|pair| (plain(&pair["key"]), untyped(&pair["value"])));
    listed.chain(object.as_object().cloned().into_iter().flatten()).collect()
}

/// Names that are numbers make a list.
fn nest(entries: Vec<(String, Value)>, depth: usize) -> Value {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in entries.into_iter().filter(|(_, value)| !value.is_null()) {
        let (head, rest) = name.split_once('.').filter(|_| depth < DEEPEST).unwrap_or((&name, ""));
        groups.entry((head.parse::<u32>().ok(), head.to_owned())).or_default().push((rest.to_owned(), value));
    }
    let is_list = groups.keys().all(|(index, _)| index.is_some());
    let fields = groups.into_iter().map(|((_, name), mut group)| {
        let value = match group.iter().position(|(rest, _)| rest.is_empty()) {
            Some(whole) => decoded(&name, group.swap_remove(whole).1),
            None => nest(group, depth + 1),
        };
        (name, value)
    });
    if is_list { fields.map(|(_, item)| unwrapped(item)).collect() } else { fields.collect() }
}

/// What a message says stays text, unless it is a list of parts.
fn decoded(name: &str, value: Value) -> Value {
    let Some(text) = value.as_str().map(str::trim_start) else { return with_lists_unwrapped(value) };
    let is_json = text.starts_with("[{\"type\"")
        || text.starts_with(['[', '{', '"']) && !is_among(name, "content text arguments");
    match is_json.then(|| serde_json::from_str(text).ok()).flatten() {
        Some(inner) => decoded(name, inner),
        None => value,
    }
}

/// Phoenix keeps lists as lists, with the wrappers around their items or in front of their items' names.
fn with_lists_unwrapped(value: Value) -> Value {
    let is_dotted = |name: &String| name.split_once('.').is_some_and(|(head, _)| is_among(head, WRAPPERS));
    match value {
        Value::Array(items) => items.into_iter().map(|item| unwrapped(with_lists_unwrapped(item))).collect(),
        Value::Object(object) if object.keys().any(is_dotted) => nest(object.into_iter().collect(), 0),
        Value::Object(object) => {
            object.into_iter().map(|(name, value)| (name, with_lists_unwrapped(value))).collect()
        }
        other => other,
    }
}

fn unwrapped(item: Value) -> Value {
    match pick(&item, WRAPPERS).filter(|_| item.as_object().is_some_and(|item| item.len() == 1)) {
        Some(inner) => unwrapped(decoded("", inner.clone())),
        None => item,
    }
}
