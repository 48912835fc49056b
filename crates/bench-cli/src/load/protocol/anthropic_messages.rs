//! A conversation as Anthropic's API spells it, and its marks for the prompt cache.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::ask::Ask;
use super::{chat_messages, given};
use crate::load::message::{Message, Part, Role};

pub fn add(body: &mut Value, messages: &[Message]) {
    let (system, turns): (Vec<_>, Vec<_>) = messages.iter().partition(|message| message.role == Role::System);
    if !system.is_empty() {
        let texts: Vec<String> = system.iter().map(|message| message.said()).collect();
        body["system"] = texts.join("\n\n").into();
    }
    let answers = messages.iter().filter(|message| message.has_given());
    let servers_ids: HashSet<&str> = answers.flat_map(Message::calls).map(|call| call.id.as_str()).collect();
    // An id from a file may have letters that the API refuses.
    let id = |id: &str| match servers_ids.contains(id) {
        true => id.to_owned(),
        false => id.replace(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-', "_"),
    };
    // The results of an answer's calls share the one message that follows it.
    body["messages"] = turns
        .chunk_by(|one, next| one.role == Role::Tool && next.role != Role::Assistant)
        .map(|group| message(group, &id))
        .collect();
}

fn message(group: &[&Message], id: &dyn Fn(&str) -> String) -> Value {
    let mut json =
        json!({"role": if group[0].role == Role::Assistant { Role::Assistant } else { Role::User }});
    let blocks = || group.iter().flat_map(|message| &message.parts).filter_map(|part| block(part, id));
    json["content"] = match (group.len(), &group[0].parts[..], group[0].given()) {
        (_, _, Some(Value::Array(given))) => as_given(given, blocks().collect()).into(),
        (1, [Part::Text(text)], _) => text.as_str().into(),
        _ => blocks().collect(),
    };
    json
}

/// A file's reasoning is left out, since the API takes it back only with its signature.
fn block(part: &Part, id: &dyn Fn(&str) -> String) -> Option<Value> {
    Some(match part {
        Part::Text(text) if !text.is_empty() => json!({"type": "text", "text": text}),
        Part::Media(image) => match image.link() {
            Some(url) => json!({"type": "image", "source": {"type": "url", "url": url}}),
            None => {
                json!({"type": "image", "source": {"type": "base64", "media_type": image.mime_type(), "data": image.base64()}})
            }
        },
        Part::ToolCall(call) => {
            json!({"type": "tool_use", "id": id(&call.id), "name": call.name, "input": chat_messages::arguments(call)})
        }
        Part::ToolResult { call_id, text } => {
            json!({"type": "tool_result", "tool_use_id": id(call_id), "content": text})
        }
        _ => return None,
    })
}

fn as_given(mut given: Vec<Value>, own: Vec<Value>) -> Vec<Value> {
    // The API refuses a text that is blank, though its models write them.
    given.retain(|block| {
        block["type"] != "text" || block["text"].as_str().is_some_and(|text| !text.trim().is_empty())
    });
    for block in given.iter_mut().filter_map(Value::as_object_mut) {
        block.shift_remove("index");
        let input = block.shift_remove("partial_json");
        if let Some(input) = input.and_then(|input| serde_json::from_str(input.as_str()?).ok()) {
            block.insert("input".into(), input);
        }
    }
    given::with_own_calls(given, own, "tool_use")
}

/// Keeps the blocks of content, each with its `index` while it is streamed.
pub fn gather(answer: &mut Value, message: &str) {
    #[derive(Deserialize)]
    struct Event {
        #[serde(rename = "type", default)]
        kind: String,
        #[serde(default)]
        index: Value,
        content: Option<Vec<Value>>,
        content_block: Option<Map<String, Value>>,
        delta: Option<Map<String, Value>>,
    }
    let Ok(event) = serde_json::from_str::<Event>(message) else { return };
    let blocks = given::elements(answer);
    blocks.extend(event.content.into_iter().flatten());
    if let Some(mut block) = event.content_block {
        block.insert("index".into(), event.index);
        blocks.push(block.into());
    } else if let Some(mut delta) = event.delta.filter(|_| event.kind == "content_block_delta") {
        delta.shift_remove("type");
        if let Some(citation) = delta.shift_remove("citation") {
            delta.insert("citations".into(), json!([citation]));
        }
        let mut open = blocks.iter_mut().rev().take(given::MOST_OPEN_ELEMENTS);
        if let Some(Value::Object(block)) = open.find(|block| block["index"] == event.index) {
            given::join(block, delta);
        }
    }
}

/// Anthropic caches a prompt only up to a `cache_control`, and charges more for what it writes. So a mark ends each
/// part that the workload repeats, and no other. That takes three of the four marks that a request may have.
pub fn mark_for_cache(body: &mut Value, ask: &Ask) {
    let repeats = ask.repeats;
    let has_shared_system = repeats.start && body.get("system").is_some();
    if let Some(head) = body.get_mut(if has_shared_system { "system" } else { "tools" }) {
        mark_end(head);
    }
    let Some(messages) = body["messages"].as_array_mut() else { return };
    if let Some(first) = messages.first_mut().filter(|_| repeats.prefix_bytes > 0) {
        mark_prefix(blocks(&mut first["content"]), repeats.prefix_bytes);
    }
    // The cache is searched backwards from a mark, so the last turn needs one too.
    let follows_a_turn = repeats.start && ask.messages.iter().any(|message| message.role == Role::Assistant);
    if let Some(last) = messages.last_mut().filter(|_| repeats.whole || follows_a_turn) {
        mark_end(&mut last["content"]);
    }
}

fn blocks(content: &mut Value) -> &mut Vec<Value> {
    if content.is_string() {
        let mut block = json!({"type": "text"});
        block["text"] = content.take();
        given::elements(content).push(block);
    }
    given::elements(content)
}

fn mark(block: &mut Value) {
    given::fields(block).entry("cache_control").or_insert(json!({"type": "ephemeral"}));
}

fn mark_end(content: &mut Value) {
    if *content != ""
        && let Some(last) = blocks(content).last_mut()
    {
        mark(last);
    }
}

/// The prefix becomes a block of its own, since only a block can be marked.
fn mark_prefix(blocks: &mut Vec<Value>, bytes: usize) {
    let Some((prefix, rest)) =
        blocks.first().and_then(|first| first["text"].as_str()?.split_at_checked(bytes))
    else {
        return;
    };
    if !rest.trim().is_empty() {
        let halves = [prefix, rest].map(|text| json!({"type": "text", "text": text}));
        blocks.splice(..1, halves);
    }
    mark(&mut blocks[0]);
}
