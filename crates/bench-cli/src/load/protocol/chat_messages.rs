//! Messages, tools and schemas as OpenAI's chat API spells them. Other APIs borrow parts of that.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::given;
use super::json::List;
use crate::load::constraints::{ToolChoice, Tools};
use crate::load::media::MediaKind;
use crate::load::message::{Message, Part, ToolCall};

pub fn message(message: &Message) -> Value {
    let mut json = json!({"role": message.role});
    json["content"] = match (message.media().next(), message.said()) {
        (Some(_), _) => message.parts.iter().filter_map(part).collect(),
        (None, said) if said.is_empty() && message.calls().next().is_some() => Value::Null,
        (None, said) => said.into(),
    };
    for part in &message.parts {
        match part {
            Part::Reasoning(text) => json["reasoning_content"] = text.as_str().into(),
            Part::ToolResult { call_id, .. } => json["tool_call_id"] = call_id.as_str().into(),
            _ => {}
        }
    }
    add_calls(
        &mut json,
        message,
        |call| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}),
    );
    add_given(&mut json, message);
    json
}

/// `spell` writes what every call has.
pub fn add_calls(json: &mut Value, message: &Message, spell: fn(&ToolCall) -> Value) {
    let whole = |call: &ToolCall| {
        let mut json = spell(call);
        given::attach(&mut json, &call.attached);
        json
    };
    if message.calls().next().is_some() {
        json["tool_calls"] = message.calls().map(whole).collect();
    }
}

/// Adds whatever else the server gave with an answer.
pub fn add_given(json: &mut Value, message: &Message) {
    let Some(Value::Object(mut fields)) = message.given() else { return };
    // Replies have empty lists, such as `annotations`, that strict servers refuse in a request.
    fields.retain(|_, value| !value.as_array().is_some_and(Vec::is_empty));
    if let Some(parts) = fields.get("content").filter(|content| content.is_array()) {
        json["content"] = parts.clone();
    }
    given::attach(json, &fields);
}

pub fn gather(answer: &mut Value, message: &str) {
    #[derive(Deserialize)]
    struct Reply {
        choices: List<Choice>,
    }
    #[derive(Deserialize)]
    struct Choice {
        delta: Option<Map<String, Value>>,
        message: Option<Map<String, Value>>,
    }
    if let Ok(Reply { choices: List { first: Some(choice), .. } }) = serde_json::from_str(message) {
        gather_piece(answer, choice.delta.or(choice.message).unwrap_or_default());
    }
}

pub fn gather_piece(answer: &mut Value, mut piece: Map<String, Value>) {
    // Calls are joined apart, each with what is attached to it.
    piece.retain(|name, _| !["role", "tool_calls", "function_call"].contains(&name.as_str()));
    given::join(given::fields(answer), piece);
}

fn part(part: &Part) -> Option<Value> {
    let (kind, field, value) = match part {
        Part::Text(text) => return Some(json!({"type": "text", "text": text})),
        Part::Media(media) if media.kind == MediaKind::Image => ("image_url", "url", media.url()),
        // vLLM's addition.
        Part::Media(media) if media.link().is_some() => ("audio_url", "url", media.url()),
        Part::Media(media) => {
            return Some(
                json!({"type": "input_audio", "input_audio": {"data": media.base64(), "format": media.format}}),
            );
        }
        _ => return None,
    };
    // `json!` would copy the image.
    let mut json = json!({"type": kind});
    json[kind][field] = value.into();
    Some(json)
}

pub fn tools(tools: &Tools) -> Value {
    tools.functions.iter().map(|function| json!({"type": "function", "function": function})).collect()
}

/// `named` spells the choice of one tool, which is where APIs differ.
pub fn tool_choice(choice: &ToolChoice, named: fn(&str) -> Value) -> Value {
    match choice {
        ToolChoice::None => "none".into(),
        ToolChoice::Auto => "auto".into(),
        ToolChoice::Required => "required".into(),
        ToolChoice::Named(name) => named(name),
    }
}

/// For APIs that take a call's arguments as an object.
pub fn arguments(call: &ToolCall) -> Value {
    serde_json::from_str(&call.arguments).ok().filter(Value::is_object).unwrap_or(json!({}))
}
