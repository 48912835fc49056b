//! A file's messages with their images, audio and tool calls, as the common APIs and data sets spell them.

use std::collections::VecDeque;
use std::path::PathBuf;

use serde_json::Value;

use super::fields::{self, Field, Fields};
use crate::data::text;
use crate::load::constraints::Tools;
use crate::load::media::{Media, MediaKind};
use crate::load::message::{Message, Part, Role, ToolCall};

/// Enough to name every column of a table, and a bound where each row has keys of its own.
const MOST_NAMES: usize = 40;

#[derive(Default)]
pub struct MessageReader {
    /// Where the paths of images and audio count from.
    pub folder: PathBuf,
    /// The names of the fields that were not used, as they first came.
    pub unused: Vec<String>,
}

impl MessageReader {
    pub fn messages(&mut self, list: Vec<Value>) -> Result<Vec<Message>, String> {
        let mut messages: Vec<Message> = Vec::new();
        for item in list {
            for message in self.message(item)? {
                // The Responses API lists each call as an item of its own.
                let is_only_calls = message.calls().count() == message.parts.len();
                match messages.last_mut().filter(|last| {
                    last.role == Role::Assistant && message.role == Role::Assistant && is_only_calls
                }) {
                    Some(last) => last.parts.extend(message.parts),
                    None => messages.push(message),
                }
            }
        }
        pair_calls(&mut messages);
        Ok(messages)
    }

    /// Several, where it holds the results of tools.
    fn message(&mut self, item: Value) -> Result<Vec<Message>, String> {
        let Value::Object(object) = item else {
            return Err("a message is not an object with a role and a content".to_owned());
        };
        if !object.contains_key("role") && object.contains_key("call_id") {
            return Ok(split_results(Role::Assistant, self.part(&object.into())?.into_iter().collect()));
        }
        let mut fields = Fields::new(object);
        let speaker = fields.take(&["role", "from"]).ok_or("a message has no `role` or `from`")?;
        let name = speaker.value.as_str().unwrap_or_default().trim().to_lowercase();
        let role = match &*name {
            "system" | "developer" => Role::System,
            "user" | "human" => Role::User,
            "tool" | "function" | "observation" => Role::Tool,
            "assistant" | "gpt" | "chatgpt" | "bing" | "bard" | "model" | "function_call" => Role::Assistant,
            _ => return Err(speaker.is_not("system, user, assistant or tool")),
        };
        let reasoning = fields.take(&["reasoningcontent"]).map(Field::text).transpose()?;
        let mut parts: Vec<Part> =
            reasoning.filter(|text| !text.is_empty()).map(Part::Reasoning).into_iter().collect();
        match fields.take(&["content", "value", "text", "parts"]) {
            Some(call) if name == "function_call" => parts.extend(calls_in_text(call)?),
            Some(result) if role == Role::Tool && result.value.is_object() => {
                parts.push(Part::Text(result.value.to_string()))
            }
            Some(content) => parts.extend(self.content(content)?),
            None => {}
        }
        if let Some(calls) = fields.take(&["toolcalls", "functioncall"]) {
            let calls = if calls.value.is_object() { vec![calls.value] } else { calls.list()? };
            parts.extend(calls.iter().map(call).collect::<Result<Vec<_>, _>>()?);
        }
        for result in fields.take(&["toolresults"]).map_or(Ok(Vec::new()), Field::list)? {
            parts.push(tool_result(&result));
        }
        parts.extend(self.media(&mut fields)?);
        if parts.is_empty() {
            return Err("a message has no `content` or `value`".into());
        }
        let call_id = fields.take(&["toolcallid"]).map(|id| plain(&id.value)).unwrap_or_default();
        self.pass_over_rest(fields)?;
        let mut messages = split_results(role, parts);
        if let Some(result) =
            messages.pop_if(|last| last.role == Role::Tool && last.answered_call().is_none())
        {
            messages.push(Message::tool_result(call_id, result.said()));
        }
        Ok(messages)
    }

    /// Texts that follow each other become one.
    fn content(&self, content: Field) -> Result<Vec<Part>, String> {
        let Value::Array(items) = &content.value else { return Ok(vec![Part::Text(content.text()?)]) };
        let mut parts = Vec::new();
        for item in items {
            match (self.part(item)?, parts.last_mut()) {
                (Some(Part::Text(more)), Some(Part::Text(text))) => text.extend(["\n", &more]),
                (part, _) => parts.extend(part),
            }
        }
        Ok(if parts.is_empty() { vec![Part::Text(String::new())] } else { parts })
    }

    fn part(&self, part: &Value) -> Result<Option<Part>, String> {
        let kind = part["type"].as_str().unwrap_or_default();
        let text = |names: &[&str]| {
            part.as_str().or_else(|| names.iter().find_map(|name| part[name].as_str())).map(str::to_owned)
        };
        let media = |media_kind| {
            let holders =
                ["image_url", "audio_url", "input_audio", "source", "image", "audio"].map(|name| &part[name]);
            let reference = holders.into_iter().chain([part]).find_map(reference);
            // In some data sets it only marks the place of the row's image.
            reference
                .map(|reference| Media::named(media_kind, reference, &self.folder).map(Part::from))
                .transpose()
        };
        match kind {
            "image" | "image_url" | "input_image" => media(MediaKind::Image),
            "audio" | "audio_url" | "input_audio" => media(MediaKind::Audio),
            "tool_use" | "tool_call" | "function_call" => call(part).map(Some),
            "tool_result" | "tool_call_response" | "function_call_output" => Ok(Some(tool_result(part))),
            "thinking" | "reasoning" | "redacted_thinking" => {
                Ok(text(&["thinking", "content", "text"]).map(Part::Reasoning))
            }
            _ => text(&["text", "content"]).map(|text| Some(Part::Text(text))).ok_or_else(|| {
                format!(
                    "{} is not text, an image, audio or a tool call",
                    text::excerpt(&part.to_string(), 60)
                )
            }),
        }
    }

    /// The images and audio that a row or a message names in fields of their own.
    pub fn media(&self, fields: &mut Fields) -> Result<Vec<Part>, String> {
        let mut parts = Vec::new();
        for (kind, names) in [(MediaKind::Image, fields::IMAGES), (MediaKind::Audio, fields::AUDIO)] {
            while let Some(field) = fields.take(names) {
                let items = field.clone().list().unwrap_or_else(|_| vec![field.value.clone()]);
                for item in items.iter().filter(|_| names_a_file(&field)) {
                    let reference = reference(item).ok_or_else(|| field.is_not("a path, a URL or base64"))?;
                    let media = Media::named(kind, reference, &self.folder);
                    parts.push(media.map_err(|cause| format!("`{}` is {cause}", field.name))?.into());
                }
            }
        }
        Ok(parts)
    }

    /// Without its media a request is another request, so what cannot be sent is refused.
    pub fn pass_over_rest(&mut self, mut fields: Fields) -> Result<(), String> {
        let unsent = [
            (fields::VIDEO, "video is not supported"),
            (fields::IMAGES, BESIDE_TEXT),
            (fields::AUDIO, BESIDE_TEXT),
        ];
        for (names, why) in unsent {
            if let Some(media) = std::iter::from_fn(|| fields.take(names)).find(names_a_file) {
                let (name, value) = (media.name, text::excerpt(&media.value.to_string(), 200));
                return Err(format!(
                    "`{name}` is {value}, which would be missing from the request: {why}. Remove the field to send the text alone"
                ));
            }
        }
        fields.0.into_iter().for_each(|field| self.pass_over(field.name));
        Ok(())
    }

    pub fn pass_over(&mut self, name: String) {
        if self.unused.len() < MOST_NAMES && !self.unused.contains(&name) {
            self.unused.push(name);
        }
    }
}

const BESIDE_TEXT: &str = "images and audio are sent only from the row of their text";

/// Tables also have counts and flags under such names.
fn names_a_file(field: &Field) -> bool {
    !(field.is_placeholder() || field.value.is_boolean() || field.number().is_some())
}

fn reference(holder: &Value) -> Option<&str> {
    holder.as_str().or_else(|| ["url", "data", "bytes", "path"].iter().find_map(|name| holder[name].as_str()))
}

/// A row's `tools` and `tool_choice`.
pub fn tools(fields: &mut Fields) -> Result<Option<Box<Tools>>, String> {
    let Some(list) = fields.take(&["tools"]).filter(|list| !list.is_placeholder()) else { return Ok(None) };
    // Logs also keep a count, or the names of the tools that were used.
    if !list.clone().list().is_ok_and(|tools| tools.iter().all(Value::is_object)) {
        fields.0.push(list);
        return Ok(None);
    }
    let choice = fields.take(&["toolchoice"]).map(|choice| choice.value);
    let tools = Tools::parse(list.list()?, choice.as_ref()).map_err(|cause| format!("`tools`: {cause}"))?;
    Ok(Some(Box::new(tools)))
}

/// A string as it is, and anything else as JSON.
pub fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn first_of<'a>(object: &'a Value, names: &[&str]) -> &'a Value {
    names.iter().map(|name| &object[name]).find(|value| !value.is_null()).unwrap_or(&Value::Null)
}

fn call(call: &Value) -> Result<Part, String> {
    let function = if call["function"].is_object() { &call["function"] } else { call };
    let name = function["name"].as_str().ok_or("a tool call has no `name`")?.to_owned();
    let arguments = Some(plain(first_of(function, &["arguments", "input"]))).filter(|json| !json.is_empty());
    let id = plain(first_of(call, &["call_id", "id"]));
    Ok(Part::ToolCall(ToolCall { id, name, arguments: arguments.unwrap_or("{}".into()) }))
}

/// ShareGPT's `function_call` holds its calls as JSON in a text.
fn calls_in_text(field: Field) -> Result<Vec<Part>, String> {
    let text = field.text()?;
    let calls = match serde_json::from_str(&text).unwrap_or_default() {
        Value::Array(calls) => calls.iter().map(call).collect(),
        one => call(&one).map(|call| vec![call]),
    };
    Ok(calls.unwrap_or(vec![Part::Text(text)]))
}

fn tool_result(result: &Value) -> Part {
    let content = first_of(result, &["content", "output", "response", "result"]);
    let text = Field::new(String::new(), content.clone()).text().unwrap_or_else(|_| plain(content));
    Part::ToolResult {
        call_id: plain(first_of(result, &["tool_call_id", "tool_use_id", "call_id", "id"])),
        text,
    }
}

/// A message for each tool's result, and then one for the rest.
fn split_results(role: Role, parts: Vec<Part>) -> Vec<Message> {
    let (results, rest): (Vec<_>, Vec<_>) =
        parts.into_iter().partition(|part| matches!(part, Part::ToolResult { .. }));
    let results = results.into_iter().map(|result| Message { role: Role::Tool, parts: vec![result] });
    results.chain((!rest.is_empty()).then_some(Message { role, parts: rest })).collect()
}

/// Gives ids to calls and results that lack them. A result that can answer no call is the user's text.
fn pair_calls(messages: &mut [Message]) {
    let (mut open, mut calls) = (VecDeque::new(), 0);
    for message in messages {
        for part in &mut message.parts {
            match part {
                Part::ToolCall(call) => {
                    calls += 1;
                    if call.id.is_empty() {
                        call.id = ToolCall::id_for(calls);
                    }
                    open.push_back(call.id.clone());
                }
                Part::ToolResult { call_id, .. } if call_id.is_empty() => {
                    *call_id = open.pop_front().unwrap_or_default()
                }
                Part::ToolResult { call_id, .. } => open.retain(|id| id != call_id),
                _ => {}
            }
        }
        if message.answered_call() == Some("") {
            *message = Message::user(message.said());
        }
    }
}
