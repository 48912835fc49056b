//! Messages, tools and schemas as OpenAI's chat API spells them. Other APIs borrow parts of that.

use serde_json::{Value, json};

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
    let call = |call: &ToolCall| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}});
    if message.calls().next().is_some() {
        json["tool_calls"] = message.calls().map(call).collect();
    }
    json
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
