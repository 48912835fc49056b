//! What any layout may say of a request beside its text: its tools, its answer's format, and its blocks.

use serde_json::{Value, json};

use super::fields::{Field, Fields, pick};
use super::names;
use super::row::stable_hash;
use crate::load::constraints::Tools;

/// BFCL writes its schemas with Python's types.
const PYTHON_TYPES: [(&str, &str); 4] =
    [("dict", "object"), ("float", "number"), ("tuple", "array"), ("any", "string")];

pub fn tools(fields: &mut Fields) -> Result<Option<Box<Tools>>, String> {
    // Logs also keep a count, or the names of the tools that were used.
    let listed = |field: &Field| field.clone().list().ok().filter(|tools| tools.iter().all(Value::is_object));
    let Some(field) = fields.take_if(|field| {
        field.meaning.names == names::TOOLS && !field.is_placeholder() && listed(field).is_some()
    }) else {
        return Ok(None);
    };
    // Gemini lists all its functions in one tool.
    let functions = |tool: Value| {
        pick(&tool, "function_declarations").and_then(Value::as_array).cloned().unwrap_or_else(|| vec![tool])
    };
    let mut list: Vec<Value> = listed(&field).into_iter().flatten().flat_map(functions).collect();
    list.iter_mut().filter(|tool| tool["parameters"]["type"] == "dict").for_each(use_json_types);
    let choice = fields.take(names::TOOL_CHOICE).map(|choice| choice.value);
    let tools = Tools::parse(list, choice.as_ref()).map_err(|cause| format!("`{}`: {cause}", field.name))?;
    Ok(Some(Box::new(tools)))
}

fn use_json_types(schema: &mut Value) {
    if let Some((_, name)) = PYTHON_TYPES.iter().find(|(python, _)| schema["type"] == *python) {
        schema["type"] = (*name).into();
    }
    schema.as_object_mut().into_iter().flat_map(|object| object.values_mut()).for_each(use_json_types);
}

/// As OpenAI's `json_schema` object.
pub fn reply_format(fields: &mut Fields) -> Result<Option<Box<Value>>, String> {
    let Some(field) = fields.take(names::REPLY_FORMAT) else { return Ok(None) };
    let format =
        field.value.as_str().and_then(|cell| serde_json::from_str(cell).ok()).unwrap_or(field.value.clone());
    match pick(&format, "type").unwrap_or(&format).as_str() {
        Some("text") => Ok(None),
        Some("json_object" | "json") => {
            Ok(Some(json!({"name": "answer", "schema": {"type": "object"}}).into()))
        }
        _ if format["json_schema"]["schema"].is_object() => Ok(Some(format["json_schema"].clone().into())),
        _ => Err(field.is_not("text, json_object or a json_schema")),
    }
}

pub fn blocks(fields: &mut Fields) -> Result<Vec<u64>, String> {
    let id = |id: &Value| {
        let signed = id.as_i64().or(id.as_f64().filter(|id| id.fract() == 0.0).map(|id| id as i64));
        (id.as_u64().or(signed.map(i64::cast_unsigned)).or(id.as_str().map(stable_hash)))
            .ok_or_else(|| format!("`hash_ids` holds {id}, not an id"))
    };
    fields.take(names::BLOCK_IDS).map_or(Ok(Vec::new()), Field::list)?.iter().map(id).collect()
}

/// Stands in for a prompt that a recorder was told not to keep.
pub fn is_redacted(text: &str) -> bool {
    ["redacted-by-litellm", "__REDACTED__"].iter().any(|mark| text.contains(mark))
}
