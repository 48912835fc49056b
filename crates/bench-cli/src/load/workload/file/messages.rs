//! A file's messages with their images, audio and tool calls, as the common APIs and data sets spell them.

use std::collections::VecDeque;

use itertools::Itertools;
use serde_json::Value;

use super::fields::{Field, Fields, pick, plain};
use super::names::{self, Names, is_among};
use crate::data::text;
use crate::load::media::{Media, MediaFolders, MediaKind};
use crate::load::message::{Message, Part, Role, ToolCall};

/// Enough to name every column of a table, and a bound where each row has keys of its own.
const MOST_NAMES: usize = 40;

const ROLES: [(Role, Names); 4] = [
    (Role::System, "system developer"),
    (Role::User, "user human"),
    (Role::Tool, "tool function observation ipython"),
    (Role::Assistant, "assistant gpt chatgpt bing bard model ai function_call"),
];

// The kinds of a message's parts, by their `type` or else by a key.
const IMAGE: Names = "image image_url input_image image_path";
const SOUND: Names = "audio audio_url input_audio audio_path";
/// Its modality or media type says what it is.
const FILE: Names = "blob uri file input_file inline_data file_data document video video_url input_video";
const CALL: Names = "tool_use tool_call function_call";
const RESULT: Names = "tool_result tool_call_response function_call_output function_response";
const REASONING: Names = "thinking reasoning redacted_thinking";
/// The work of a tool that the server ran itself. The model reads it again, but no client answers it.
const HOSTED: Names = "server_tool_call server_tool_call_response server_tool_use web_search_call \
    web_search_tool_result code_interpreter_call file_search_call";

/// Where a part or a field has its image or sound. The bytes come before the name of their file.
const SOURCES: Names = "image_url audio_url input_audio source image audio bytes data url uri file_uri path \
    image_path audio_path content value";

pub struct MessageReader {
    pub folders: MediaFolders,
    /// The names of the fields that were not used, as they first came.
    pub unused: Vec<String>,
    /// The images, sounds and other files that parts have named, whether or not they could be read.
    pub media_met: u64,
}

impl MessageReader {
    pub fn messages(&mut self, list: Vec<Value>) -> Result<Vec<Message>, String> {
        let mut messages: Vec<Message> = Vec::new();
        for item in list {
            for message in self.message(item)? {
                // The Responses API lists each call as an item of its own.
                let is_only_calls = message.calls().count() == message.parts.len();
                match (&mut messages[..], message.role) {
                    ([.., last], Role::Assistant) if last.role == Role::Assistant && is_only_calls => {
                        last.parts.extend(message.parts)
                    }
                    // A result's image must not stand between results.
                    ([.., result, shown], Role::Tool)
                        if result.role == Role::Tool && shown.text().is_empty() =>
                    {
                        messages.insert(messages.len() - 1, message)
                    }
                    _ => messages.push(message),
                }
            }
        }
        pair_calls(&mut messages);
        Ok(messages)
    }

    /// Several, where it holds the results of tools.
    fn message(&mut self, item: Value) -> Result<Vec<Message>, String> {
        if item.get("role").is_none() && matches!(kind_of(&item).0, CALL | RESULT | REASONING | HOSTED) {
            return Ok(split_results(Role::Assistant, self.part(&item)?));
        }
        let Value::Object(object) = item else {
            return Err("a message is not an object with a role and a content".to_owned());
        };
        let mut fields = Fields::new(object);
        // LangChain keeps an answer's calls there.
        if let Some(Value::Object(more)) = fields.take_named("additional_kwargs").map(|more| more.value) {
            fields.0.extend(Fields::new(more).0);
        }
        let speaker =
            fields.take_named("role from speaker type").ok_or("a message has no `role` or `from`")?;
        let name = speaker.value.as_str().unwrap_or_default();
        // Some recorders write a tool's name in place of its role.
        let of_tool = fields.has_named("tool_call_id").then_some(Role::Tool);
        let role = ROLES.iter().find(|(_, names)| is_among(name, names)).map(|(role, _)| *role).or(of_tool);
        let role = role.ok_or_else(|| speaker.is_not("system, user, assistant or tool"))?;
        let reasoning = fields.take_named("reasoning_content reasoning").and_then(|field| field.text().ok());
        let mut parts = Vec::from_iter(reasoning.filter(|text| !text.is_empty()).map(Part::Reasoning));
        let call_id = fields.take_named("tool_call_id").map(|id| plain(&id.value)).unwrap_or_default();
        match fields.take_named("content value text parts contents") {
            Some(call) if name == "function_call" => parts.extend(calls_in_text(call.text()?)),
            Some(result) if role == Role::Tool => parts.extend(self.result(call_id, &result.value)?),
            Some(content) => parts.extend(self.content(&content.value)?),
            None => {}
        }
        if let Some(calls) = fields.take_named("tool_calls function_call") {
            let calls = if calls.value.is_object() { vec![calls.value] } else { calls.list()? };
            parts.extend(calls.iter().map(call).collect::<Result<Vec<_>, _>>()?);
        }
        for result in fields.take_named("tool_results").map_or(Ok(Vec::new()), Field::list)? {
            parts.extend(self.result_part(&result)?);
        }
        parts.extend(self.media(&mut fields)?);
        if parts.is_empty() {
            return Err("a message has no `content` or `value`".into());
        }
        self.pass_over_rest(fields)?;
        Ok(split_results(role, parts))
    }

    /// Texts that follow each other become one.
    fn content(&mut self, content: &Value) -> Result<Vec<Part>, String> {
        let mut parts = Vec::new();
        for item in content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice) {
            for part in self.part(item)? {
                match (part, parts.last_mut()) {
                    (Part::Text(more), Some(Part::Text(text))) => text.extend(["\n", &more]),
                    (part, _) => parts.push(part),
                }
            }
        }
        Ok(if parts.is_empty() { vec![Part::Text(String::new())] } else { parts })
    }

    fn part(&mut self, part: &Value) -> Result<Vec<Part>, String> {
        let (kind, inner) = kind_of(part);
        let text =
            pick(part, "text content value thinking refusal").unwrap_or(part).as_str().map(str::to_owned);
        let is_not = |what| format!("{} is not {what}", text::excerpt(&part.to_string(), 80));
        match kind {
            IMAGE | SOUND | FILE => {
                self.media_met += 1;
                let media_type = pick(inner, "modality mime_type media_type").map(plain).unwrap_or_default();
                let media_kind = match (kind, media_type.split('/').next()) {
                    (IMAGE, _) | (_, Some("image")) => MediaKind::Image,
                    (SOUND, _) | (_, Some("audio")) => MediaKind::Audio,
                    _ => return Err(is_not("an image or audio; video and other files cannot be sent")),
                };
                match source(inner) {
                    Some(source) => Ok(vec![Media::named(media_kind, source, &self.folders)?.into()]),
                    None if pick(part, "file_id file id").is_some() => Err(is_not("the file, only its id")),
                    // In some data sets it only marks the place of the row's image.
                    None => Ok(Vec::new()),
                }
            }
            CALL => pick(part, "value")
                .map_or_else(|| Ok(vec![call(inner)?]), |json| Ok(calls_in_text(plain(json)))),
            RESULT => self.result_part(inner),
            REASONING => Ok(Vec::from_iter(text.map(Part::Reasoning))),
            HOSTED => Ok(vec![Part::Text(part.to_string())]),
            _ => Ok(vec![Part::Text(text.ok_or_else(|| is_not("text, an image, audio or a tool call"))?)]),
        }
    }

    fn result_part(&mut self, part: &Value) -> Result<Vec<Part>, String> {
        let call_id = pick(part, "tool_call_id tool_use_id call_id id").map(plain).unwrap_or_default();
        self.result(call_id, pick(part, "content output response result value").unwrap_or(&"".into()))
    }

    /// A tool's result, and then what it shows. Any other JSON that a tool returns is its text.
    fn result(&mut self, call_id: String, content: &Value) -> Result<Vec<Part>, String> {
        let is_part = |item: &Value| {
            let is_text =
                item.is_string() || item["type"].as_str().is_some_and(|kind| kind.ends_with("text"));
            is_text || item["type"] == "blob" || matches!(kind_of(item).0, IMAGE | SOUND | RESULT)
        };
        if !content.as_array().is_some_and(|items| items.iter().all(is_part)) {
            return Ok(vec![Part::ToolResult { call_id, text: plain(content) }]);
        }
        let (said, rest): (Vec<_>, Vec<_>) =
            self.content(content)?.into_iter().partition(|part| matches!(part, Part::Text(_)));
        let text = Message { role: Role::Tool, parts: said }.said();
        let holds_results = rest.iter().any(|part| matches!(part, Part::ToolResult { .. }));
        Ok((!holds_results).then_some(Part::ToolResult { call_id, text }).into_iter().chain(rest).collect())
    }

    /// The images and audio that a row or a message names in fields of their own.
    pub fn media(&self, fields: &mut Fields) -> Result<Vec<Part>, String> {
        let mut parts = Vec::new();
        for (kind, names) in [(MediaKind::Image, names::IMAGES), (MediaKind::Audio, names::AUDIO)] {
            for field in std::iter::from_fn(|| fields.take(names)).filter(names_a_file) {
                for item in field.clone().list().unwrap_or_else(|_| vec![field.value.clone()]) {
                    let source = source(&item).ok_or_else(|| field.is_not("a path, a URL or base64"))?;
                    let media = Media::named(kind, source, &self.folders);
                    parts.push(media.map_err(|cause| format!("`{}` is {cause}", field.name))?.into());
                }
            }
        }
        Ok(parts)
    }

    /// Without a field that bears on its load a request is another request, so that is refused.
    pub fn pass_over_rest(&mut self, fields: Fields) -> Result<(), String> {
        for field in fields.0 {
            let is_set = || names_a_file(&field) || field.value == true || field.number() > Some(0.0);
            let why = match field.meaning.names {
                names::VIDEO if names_a_file(&field) => "video is not supported",
                names::IMAGES | names::AUDIO if names_a_file(&field) => {
                    "media are sent only from the row of their text"
                }
                names::COPIES if field.number() > Some(1.0) => "a row is one request for one answer",
                names::UNSENDABLE if is_set() => "llmbench cannot send it",
                _ if field.value["bytes"].is_object() => "media are sent only from `image` and `audio`",
                _ => {
                    if self.unused.len() < MOST_NAMES && !self.unused.contains(&field.name) {
                        self.unused.push(field.name);
                    }
                    continue;
                }
            };
            let (name, value) = (field.name, text::excerpt(&field.value.to_string(), 200));
            return Err(format!(
                "`{name}` is {value}, which would be missing from the load: {why}. Remove the field to send the rest"
            ));
        }
        Ok(())
    }
}

/// Which kind of part it is, or none for text, and what holds its fields.
fn kind_of(part: &Value) -> (Names, &Value) {
    let found =
        [IMAGE, SOUND, FILE, CALL, RESULT, REASONING, HOSTED].into_iter().find_map(|kind| match part["type"]
            .as_str()
        {
            Some(name) => is_among(name, kind).then_some((kind, part)),
            None => pick(part, kind).filter(|_| pick(part, "role from").is_none()).map(|inner| (kind, inner)),
        });
    found.unwrap_or(("", part))
}

/// Tables also have counts and flags under such names.
fn names_a_file(field: &Field) -> bool {
    !(field.is_placeholder() || field.value.is_boolean() || field.number().is_some())
}

fn source(holder: &Value) -> Option<&str> {
    holder.as_str().or_else(|| source(pick(holder, SOURCES)?))
}

fn call(call: &Value) -> Result<Part, String> {
    let function = pick(call, "function").unwrap_or(call);
    let name = pick(function, "name tool_name").map(plain).ok_or("a tool call has no `name`")?;
    let arguments = pick(function, "arguments input args").map(plain).filter(|json| !json.is_empty());
    let id = pick(call, "call_id tool_call_id tool_use_id id").map(plain).unwrap_or_default();
    Ok(Part::ToolCall(ToolCall {
        id,
        name,
        arguments: arguments.unwrap_or("{}".into()),
        ..ToolCall::default()
    }))
}

/// ShareGPT's `function_call` holds its calls as JSON in a text.
fn calls_in_text(text: String) -> Vec<Part> {
    let calls = match serde_json::from_str(&text).unwrap_or_default() {
        Value::Array(calls) => calls.iter().map(call).try_collect(),
        one => call(&one).map(|call| vec![call]),
    };
    calls.unwrap_or(vec![Part::Text(text)])
}

/// A message for each tool's result, and then one for the rest. Few APIs let a tool show an image, so the user does.
fn split_results(role: Role, parts: Vec<Part>) -> Vec<Message> {
    let (results, rest): (Vec<_>, Vec<_>) =
        parts.into_iter().partition(|part| matches!(part, Part::ToolResult { .. }));
    let role = if role == Role::Tool || matches!(rest[..], [Part::Media(_), ..]) && !results.is_empty() {
        Role::User
    } else {
        role
    };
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
