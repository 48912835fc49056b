//! Makes rows of a file's items, by the names of their fields.

use itertools::Itertools;
use serde_json::Value;

use super::dates::duration;
use super::fields::{Field, Fields, pick, plain};
use super::messages::MessageReader;
use super::names::{self, Names};
use super::options::TimeUnit;
use super::request;
use super::row::{ChatIds, Input, Output, Row, RowTurn, Sharing, dialogue_turns, stable_hash};
use super::times::TimeReader;
use crate::data::class::class_name;
use crate::data::text;
use crate::load::media::MediaFolders;
use crate::load::message::{Message, Part, Role};

/// Beside a list of rows or of turns, these hold for each that has none of its own.
const SHARED: [Names; 5] =
    [names::OUTPUT_LENGTH, names::OUTPUT_LIMIT, names::SYSTEM, names::TOOLS, names::REPLY_FORMAT];

pub struct RowParser {
    pub times: TimeReader,
    pub reader: MessageReader,
    /// The file is one JSON object.
    pub is_one_object: bool,
}

impl RowParser {
    pub fn new(times: TimeReader, folders: MediaFolders) -> Self {
        Self {
            times,
            reader: MessageReader { folders, unused: Vec::new(), media_met: 0 },
            is_one_object: false,
        }
    }

    /// An item is one row, or an object around a list of rows.
    pub fn parse(&mut self, item: Value) -> Result<Vec<(Row, Option<ChatIds>)>, String> {
        let mut fields = fields_of(item)?;
        let Some(list) = self.take_list_of_rows(&mut fields) else { return Ok(vec![self.row(fields)?]) };
        self.each_of(list, &mut fields, Self::row)
            .and_then(|rows| self.reader.pass_over_rest(fields).map(|()| rows))
    }

    /// Takes the fields beside a list whose rows have been read already.
    pub fn pass_over_beside_list(&mut self, fields: Fields) -> Result<(), String> {
        match SHARED.into_iter().find_map(|names| fields.get(names)) {
            Some(field) => Err(format!(
                "`{}` stands beside a list of over 256 KiB; move it into the list's rows",
                field.name
            )),
            None => self.reader.pass_over_rest(fields),
        }
    }

    fn each_of<T>(
        &mut self,
        list: Field,
        beside: &mut Fields,
        read: fn(&mut Self, Fields) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        let (name, shared) =
            (list.name.clone(), SHARED.into_iter().filter_map(|names| beside.take(names)).collect_vec());
        let is_length =
            |field: &Field| matches!(field.meaning.names, names::OUTPUT_LENGTH | names::OUTPUT_LIMIT);
        let item = |(item, number): (Value, u64)| {
            let read = fields_of(item).and_then(|mut fields| {
                let has_length = fields.0.iter().any(is_length);
                let lacks =
                    |field: &&Field| !(fields.has(field.meaning.names) || has_length && is_length(field));
                fields.0.extend(shared.iter().filter(lacks).cloned().collect_vec());
                read(self, fields)
            });
            read.map_err(|cause| format!("item {number} of `{name}`: {cause}"))
        };
        list.list()?.into_iter().zip(1..).map(item).collect()
    }

    fn take_list_of_rows(&self, fields: &mut Fields) -> Option<Field> {
        let is_only_field = self.is_one_object && fields.0.len() == 1;
        let place = fields.0.iter().position(|field| {
            let Some(first) = field.value.get(0) else { return false };
            if field.is("prompts") {
                !is_message(first) && fields.get(names::TEXT).is_some_and(|text| text.is("prompts"))
            } else if names::PROMPTS.contains(&field.meaning.names) {
                is_only_field && first.is_string() && fields.has(names::TEXT)
            } else {
                let is_list =
                    is_only_field || field.is(names::LISTS) || (self.is_one_object && first.is_object());
                is_list
                    && field.meaning.names != names::TOOLS
                    && !fields.has_prompt()
                    && !fields.has(names::BODY)
            }
        })?;
        Some(fields.0.remove(place))
    }

    fn row(&mut self, mut fields: Fields) -> Result<(Row, Option<ChatIds>), String> {
        let at = if self.times.is_trace {
            self.times.take(&mut fields)?
        } else {
            self.times.for_fingerprint(&fields)
        };
        let id =
            |id: Field| id.number().map_or_else(|| stable_hash(&plain(&id.value)), |number| number as u64);
        let chat = fields
            .take_named("parent_chat_id")
            .and_then(|parent| Some((id(fields.take_named("chat_id")?), id(parent))));
        open_objects(&mut fields);
        // A gateway answered it from its own cache, so no model was called.
        let is_hit =
            |field: &Field| field.is("cache_hit") && plain(&field.value).eq_ignore_ascii_case("true");
        if fields.0.iter().any(is_hit) && fields.has_named("call_type") {
            return Ok((Row::default(), None));
        }
        // A whole conversation continues no other row, and nor does a logged call, which has its whole prompt.
        let has_turns =
            fields.has(names::DIALOGUE) || fields.has(names::TURNS) || fields.has(names::MESSAGES);
        let is_logged = self.times.is_trace
            && fields.has(names::END)
            && fields.get(names::MESSAGES).is_some_and(|list| !list.is_placeholder());
        let session =
            fields.take(names::SESSION).filter(|id| !(is_logged || has_turns && id.is("conversation_id")));
        let (tools, documents) = (request::tools(&mut fields)?, documents(&mut fields)?);
        // BFCL has a list of messages for each turn.
        let listed = |field: &Field| {
            field.meaning.names == names::TURNS || field.is("question") && is_message(&field.value[0][0])
        };
        let turns = if let Some(dialogue) = fields.take(names::DIALOGUE) {
            let system = fields.take(names::SYSTEM).map(Field::text).transpose()?;
            let mut dialogue = with_system(system, self.reader.messages(dialogue.list()?)?);
            if let Some(first) = dialogue.iter_mut().find(|message| message.role == Role::User) {
                first.parts.extend(self.reader.media(&mut fields)?);
            }
            let (length, format) = (output_length(&mut fields)?, request::reply_format(&mut fields)?);
            let stated = |turn: RowTurn| RowTurn {
                output: length.clone().unwrap_or(turn.output),
                format: format.clone(),
                ..turn
            };
            dialogue_turns(dialogue, false).into_iter().map(stated).collect()
        } else if let Some(turns) = fields.take_if(listed) {
            self.each_of(turns, &mut fields, Self::listed_turn)?
        } else {
            vec![self.turn(&mut fields, session.is_none())?]
        };
        // In a dataset it is more often the label of an example.
        let class = self.times.is_trace.then(|| fields.take(names::CLASS)).flatten();
        let class = class
            .filter(|name| !name.is_placeholder())
            .map(|name| class_name(&plain(&name.value)))
            .transpose()?;
        self.reader.pass_over_rest(fields)?;
        let (at, session) =
            (at.or(turns.first().and_then(|turn| turn.at)), session.map(|id| plain(&id.value)));
        Ok((Row { at, session, turns, tools, documents, class }, chat))
    }

    fn listed_turn(&mut self, mut fields: Fields) -> Result<RowTurn, String> {
        let (at, tools) = (self.times.take(&mut fields)?, request::tools(&mut fields)?);
        let turn = RowTurn { at, tools, ..self.turn(&mut fields, false)? };
        self.reader.pass_over_rest(fields).map(|()| turn)
    }

    fn turn(&mut self, fields: &mut Fields, is_alone: bool) -> Result<RowTurn, String> {
        if self.times.is_trace {
            name_bare_lengths(fields);
        }
        let delay = match fields.take(names::DELAY) {
            Some(wait) if wait.is("think_time") && wait.number() > Some(0.0) => {
                return Err("`think_time` has no unit; call it `think_time_s` or `think_time_ms`".into());
            }
            wait => wait.map_or(Ok(0), |wait| duration(&wait, TimeUnit::MILLISECONDS))?,
        };
        let (input, last_answer) = self.input(fields, is_alone)?;
        let answer = |fields: &mut Fields| {
            let answer = fields.get(names::ANSWER)?.clone().text().ok()?;
            fields.take(names::ANSWER).map(|_| answer)
        };
        let output =
            output_length(fields)?.or_else(|| last_answer.or_else(|| answer(fields)).map(Output::Like));
        if output.is_none() && matches!(input, Input::Length { .. }) {
            return Err(format!("it has an input length but no output length{}", only(fields)));
        }
        let format = request::reply_format(fields)?;
        Ok(RowTurn { delay, format, ..RowTurn::new(input, output.unwrap_or(Output::Unknown)) })
    }

    /// Gives also the answer in which a training example ends.
    fn input(&mut self, fields: &mut Fields, is_alone: bool) -> Result<(Input, Option<String>), String> {
        let has_length = fields.has(names::INPUT_LENGTH);
        let is_content = |field: &Field| {
            !(has_length && (field.is_placeholder() || request::is_redacted(&plain(&field.value))))
        };
        let prompt = [names::MESSAGES, names::TEXT]
            .into_iter()
            .find_map(|names| fields.take(names).filter(is_content));
        if prompt.is_none()
            && let Some(length) = fields.take(names::INPUT_LENGTH)
        {
            return Ok((length_input(&length, fields, is_alone)?, None));
        }
        if prompt.is_none() && !fields.has(names::IMAGES) && !fields.has(names::AUDIO) {
            return Err(format!("it has no prompt{}; {}", only(fields), names::EXPECTED));
        }
        let media = self.reader.media(fields)?;
        let system = fields.take(names::SYSTEM).map(Field::text).transpose()?;
        let listed = prompt.as_ref().and_then(|prompt| prompt.clone().list().ok());
        if let Some(list) = listed.filter(|list| list.first().is_some_and(is_message)) {
            let mut messages = self.reader.messages(list)?;
            let answer = messages.pop_if(|last| last.role == Role::Assistant).map(|last| last.text().into());
            match messages.iter().position(|message| message.role == Role::User) {
                Some(first) => messages[first].parts.extend(media),
                None if messages.iter().all(|message| message.role != Role::Tool) => {
                    return Err("`messages` holds no user's message".into());
                }
                None => {
                    messages.extend((!media.is_empty()).then_some(Message { role: Role::User, parts: media }))
                }
            }
            return Ok((Input::Messages(with_system(system, messages)), answer));
        }
        let name = prompt.as_ref().map_or("prompt", |prompt| &prompt.name).to_owned();
        let is_text = |field: &Field| field.clone().text().is_ok();
        let texts = match prompt {
            Some(list) if list.is("messages") => {
                return Err(list.is_not("a list of objects with a `role` and a `content`"));
            }
            Some(task) if task.is("instruction") => [Some(task), fields.take_named("input context")],
            // A question is asked about its context, where a `prompt` is whole.
            Some(question) if question.is("question query input") => {
                let is_context =
                    |field: &Field| matches!(field.meaning.names, names::CONTEXT | names::DOCUMENTS);
                [fields.take_if(|field| is_context(field) && is_text(field)), Some(question)]
            }
            prompt => [prompt, None],
        };
        let texts: Vec<String> = texts.into_iter().flatten().map(Field::text).try_collect()?;
        let text = texts.iter().filter(|text| !text.trim().is_empty()).join("\n\n");
        let parts = (!text.is_empty()).then_some(Part::Text(text)).into_iter().chain(media).collect_vec();
        if parts.is_empty() {
            return Err(format!("`{name}` is empty"));
        }
        Ok((Input::Messages(with_system(system, vec![Message { role: Role::User, parts }])), None))
    }
}

fn is_message(item: &Value) -> bool {
    pick(item, "role from speaker call_id").is_some()
        || item["type"].as_str().is_some_and(|kind| names::is_among(kind, "human system"))
}

fn output_length(fields: &mut Fields) -> Result<Option<Output>, String> {
    let length = fields.take(names::OUTPUT_LENGTH).or_else(|| fields.take(names::OUTPUT_LIMIT));
    length.map(|length| length.tokens().map(Output::Tokens)).transpose()
}

fn length_input(length: &Field, fields: &mut Fields, is_alone: bool) -> Result<Input, String> {
    // Anthropic's and TraceLab's input lengths leave out the part that a cache had or took.
    let is_apart = |part: &Field| {
        length.is("input_tokens")
            && part.is("cache_read_input_tokens cache_creation_input_tokens cache_write_input_tokens")
            || part.is("prefix_len") && fields.has_named("round_idx")
    };
    let apart: Vec<u32> = fields.0.iter().filter(|part| is_apart(part)).map(Field::tokens).try_collect()?;
    let tokens = apart.into_iter().fold(length.tokens()?, u32::saturating_add);
    fields.take(names::CACHE_WRITTEN);
    let (blocks, cached) = (request::blocks(fields)?, fields.take_tokens(names::CACHED)?);
    // A session's prompts begin alike as it is.
    let sharing = if blocks.is_empty() {
        cached.filter(|cached| is_alone && *cached > 0).map(Sharing::Prefix)
    } else {
        fields.take_tokens(names::BLOCK_SIZE)?.map(|size| Sharing::BlockTokens(size.max(1)))
    };
    Ok(Input::Length { tokens, blocks, sharing })
}

/// Brings up the fields of a batch file's `body`, of a log's `usage` and of their like.
fn open_objects(fields: &mut Fields) {
    let usage = fields.get(names::ANSWER).and_then(|reply| pick(&reply.value, "usage")).cloned();
    fields.0.extend(usage.map(|usage| Field::new("usage".into(), usage)));
    let object = |field: &Field| match &field.value {
        _ if !matches!(field.meaning.names, names::BODY | names::DETAILS) => None,
        Value::String(cell) => serde_json::from_str(cell).ok(),
        other => other.as_object().cloned(),
    };
    while let Some((place, inner)) =
        fields.0.iter().enumerate().find_map(|(place, field)| Some((place, object(field)?)))
    {
        let at = if fields.0.remove(place).meaning.names == names::BODY { 0 } else { fields.0.len() };
        fields.0.splice(at..at, Fields::new(inner).0);
    }
}

fn fields_of(item: Value) -> Result<Fields, String> {
    let only = |name: &str, value| Fields(vec![Field::new(name.to_owned(), value)]);
    match item {
        Value::Object(object) => Ok(Fields::new(object)),
        Value::String(_) => Ok(only("prompt", item)),
        Value::Array(_) => Ok(only("messages", item)),
        other => Err(format!("{other} is not an object or a text")),
    }
}

/// In a trace, numbers under both `input` and `output` are lengths, not a prompt and its answer.
fn name_bare_lengths(fields: &mut Fields) {
    if fields.0.iter().filter(|field| field.is("input output") && field.tokens().is_ok()).count() == 2 {
        for field in fields.0.iter_mut().filter(|field| field.is("input output")) {
            *field = Field::new(format!("{}_length", field.name), field.value.take());
        }
    }
}

/// The texts beside a `query`.
fn documents(fields: &mut Fields) -> Result<Vec<String>, String> {
    let is_list = |field: &Field| field.is("documents passages texts") && field.clone().list().is_ok();
    let Some(list) = fields.has_named("query").then(|| fields.take_if(is_list)).flatten() else {
        return Ok(Vec::new());
    };
    Ok(list.list()?.iter().map(|item| plain(item.get("text").unwrap_or(item))).collect())
}

fn only(fields: &Fields) -> String {
    let names = fields.0.iter().map(|field| &field.name).join(", ");
    if names.is_empty() { names } else { format!(", only {}", text::excerpt(&names, 200)) }
}

pub fn with_system(system: Option<String>, messages: Vec<Message>) -> Vec<Message> {
    let system = system.filter(|text| !text.is_empty()).map(|text| Message::new(Role::System, text));
    system.filter(|system| messages.first() != Some(system)).into_iter().chain(messages).collect()
}
