//! Makes rows of a file's items, by the names of their fields.

use serde_json::Value;

use super::fields::{self, Field, Fields, Names};
use super::messages::{self, MessageReader};
use super::options::TimeUnit;
use super::row::{Input, Output, Row, RowTurn, dialogue_turns, stable_hash};
use super::times::TimeReader;
use crate::data::text;
use crate::data::units::{Micros, Span};
use crate::load::message::{Message, Part, Role};

pub struct RowParser {
    pub times: TimeReader,
    pub reader: MessageReader,
    /// The file is one JSON object.
    pub is_one_object: bool,
}

impl RowParser {
    pub fn new(times: TimeReader) -> Self {
        Self { times, reader: MessageReader::default(), is_one_object: false }
    }

    /// An item is one row, or an object around a list of rows.
    pub fn parse(&mut self, item: Value, on_row: &mut dyn FnMut(Row)) -> Result<(), String> {
        let mut fields = fields_of(item)?;
        let Some(list) = self.take_list_of_rows(&mut fields) else { return self.row(fields).map(on_row) };
        let shared: Vec<Field> = [fields::OUTPUT_LENGTH, fields::SYSTEM]
            .into_iter()
            .filter_map(|names| fields.take(names))
            .collect();
        self.reader.pass_over_rest(fields)?;
        let name = list.name.clone();
        for (item, number) in list.list()?.into_iter().zip(1_u64..) {
            let row = fields_of(item).and_then(|mut fields| {
                fields.0.extend(shared.iter().cloned());
                self.row(fields)
            });
            row.map(&mut *on_row).map_err(|cause| format!("item {number} of `{name}`: {cause}"))?;
        }
        Ok(())
    }

    fn take_list_of_rows(&self, fields: &mut Fields) -> Option<Field> {
        let is_only_field = self.is_one_object && fields.0.len() == 1;
        let place = fields.0.iter().position(|field| {
            let Some(first) = field.value.get(0) else { return false };
            let is_message = || first.get("role").or(first.get("from")).is_some();
            if field.is("prompts") {
                !is_message() && fields.get(fields::TEXT).is_some_and(|text| text.is("prompts"))
            } else if fields::is_prompt_column(&field.name) {
                is_only_field && first.is_string() && fields.has(fields::TEXT)
            } else {
                (is_only_field
                    || fields::is_list_name(&field.name)
                    || (self.is_one_object && first.is_object()))
                    && !fields.has_prompt()
                    && !fields.has(BODY)
            }
        })?;
        Some(fields.0.remove(place))
    }

    fn row(&mut self, mut fields: Fields) -> Result<Row, String> {
        let at = self.time(&mut fields)?;
        // `Chats` has used these.
        if fields.take(&["parentchatid"]).is_some() {
            fields.take(&["chatid"]);
        }
        let session = fields
            .take(&["sessionid"])
            .map(|id| id.value.as_str().map_or_else(|| id.value.to_string(), str::to_owned));
        if let Some(body) = take_object(&mut fields, BODY) {
            fields.0.splice(0..0, body.0);
        }
        // A log of replies.
        if !fields.has(fields::OUTPUT_LENGTH)
            && let Some(usage) = take_object(&mut fields, &["usage"])
        {
            fields.0.extend(usage.0);
        }
        let tools = messages::tools(&mut fields)?;
        let documents = documents(&mut fields)?;
        let turns = if let Some(dialogue) = fields.take(fields::DIALOGUE) {
            let system = fields.take(fields::SYSTEM).map(Field::text).transpose()?;
            let mut dialogue = with_system(system, self.reader.messages(dialogue.list()?)?);
            if let Some(first) = dialogue.iter_mut().find(|message| message.role == Role::User) {
                first.parts.extend(self.reader.media(&mut fields)?);
            }
            dialogue_turns(dialogue, false)
        } else if let Some(turns) = fields.take(fields::TURNS) {
            let shared = fields.take(fields::OUTPUT_LENGTH).map(|length| length.tokens()).transpose()?;
            turns.list()?.into_iter().map(|turn| self.listed_turn(turn, shared)).collect::<Result<_, _>>()?
        } else {
            vec![self.turn(&mut fields)?]
        };
        self.reader.pass_over_rest(fields)?;
        Ok(Row { at: at.or(turns.first().and_then(|turn| turn.at)), session, turns, tools, documents })
    }

    fn time(&mut self, fields: &mut Fields) -> Result<Option<i64>, String> {
        if self.times.is_trace {
            return self.times.take(fields);
        }
        let Some((name, at)) = self.times.take_for_fingerprint(fields)? else { return Ok(None) };
        self.reader.pass_over(name);
        Ok(Some(at))
    }

    fn listed_turn(&mut self, item: Value, shared_length: Option<u32>) -> Result<RowTurn, String> {
        let mut fields = fields_of(item)?;
        let at = if self.times.is_trace { self.times.take(&mut fields)? } else { None };
        let mut turn = RowTurn { at, ..self.turn(&mut fields)? };
        if let (Output::Unknown, Some(tokens)) = (&turn.output, shared_length) {
            turn.output = Output::Tokens(tokens);
        }
        self.reader.pass_over_rest(fields)?;
        Ok(turn)
    }

    fn turn(&mut self, fields: &mut Fields) -> Result<RowTurn, String> {
        if self.times.is_trace {
            name_bare_lengths(fields);
        }
        let delay = fields.take_with_unit(&["delay"]).map_or(Ok(0.0), |(delay, unit)| {
            let unit = unit.unwrap_or(TimeUnit::Milliseconds);
            let number = delay.number().ok_or_else(|| delay.is_not(&format!("a number of {}", unit.name())));
            number.map(|number| number * unit.micros())
        })?;
        let (input, last_answer) = self.input(fields)?;
        let answer = |fields: &mut Fields| {
            let answer = fields.get(fields::ANSWER)?.clone().text().ok()?;
            fields.take(fields::ANSWER).map(|_| answer)
        };
        let output = match fields.take(fields::OUTPUT_LENGTH) {
            Some(length) => Output::Tokens(length.tokens()?),
            None => last_answer.or_else(|| answer(fields)).map_or(Output::Unknown, Output::Like),
        };
        if output == Output::Unknown && matches!(input, Input::Length { .. }) {
            return Err(format!("it has an input length but no output length{}", only(fields)));
        }
        Ok(RowTurn { delay: (delay as Micros).min(Span::LONGEST), ..RowTurn::new(input, output) })
    }

    /// Gives also the answer in which a training example ends.
    fn input(&mut self, fields: &mut Fields) -> Result<(Input, Option<String>), String> {
        let has_length = fields.has(fields::INPUT_LENGTH);
        let is_content = |field: &Field| !(has_length && (field.is_placeholder() || is_redacted(field)));
        let prompt = fields
            .take(fields::MESSAGES)
            .filter(is_content)
            .or_else(|| fields.take(fields::TEXT).filter(is_content));
        let Some(prompt) = prompt else {
            let Some(length) = fields.take(fields::INPUT_LENGTH) else {
                let (missing, parts) = (no_prompt(fields), self.reader.media(fields)?);
                let message =
                    (!parts.is_empty()).then_some(Message { role: Role::User, parts }).ok_or(missing)?;
                return Ok((Input::Messages(vec![message]), None));
            };
            // In TraceLab's tables the input length is only the part after the prefix.
            let prefix = if fields.has(&["roundidx"]) { fields.take(&["prefixlen"]) } else { None };
            let tokens = length.tokens()? + prefix.map_or(Ok(0), |prefix| prefix.tokens())?;
            let (blocks, sharing) = (blocks(fields.take(&["hashids"]))?, None);
            return Ok((Input::Length { tokens, blocks, sharing }, None));
        };
        let media = self.reader.media(fields)?;
        let system = fields.take(fields::SYSTEM).map(Field::text).transpose()?;
        if prompt.is("messages") || prompt.value[0].get("role").is_some() {
            let mut messages = self.reader.messages(prompt.list()?)?;
            let answer = messages.pop_if(|last| last.role == Role::Assistant).map(|last| last.text().into());
            if !messages.iter().any(|message| matches!(message.role, Role::User | Role::Tool)) {
                return Err("`messages` holds no user's message".into());
            }
            match messages.iter_mut().find(|message| message.role == Role::User) {
                Some(first) => first.parts.extend(media),
                None => {
                    messages.extend((!media.is_empty()).then_some(Message { role: Role::User, parts: media }))
                }
            }
            return Ok((Input::Messages(with_system(system, messages)), answer));
        }
        let context = if prompt.is("instruction") { fields.take(&["input", "context"]) } else { None };
        let name = prompt.name.clone();
        let mut parts =
            [Some(prompt), context].into_iter().flatten().map(Field::text).collect::<Result<Vec<_>, _>>()?;
        parts.retain(|part| !part.trim().is_empty());
        if parts.is_empty() && media.is_empty() {
            return Err(format!("`{name}` is empty"));
        }
        let parts =
            (!parts.is_empty()).then(|| Part::Text(parts.join("\n\n"))).into_iter().chain(media).collect();
        Ok((Input::Messages(with_system(system, vec![Message { role: Role::User, parts }])), None))
    }
}

/// Where a line of an OpenAI batch file, or a row of the hub's viewer, has the request.
const BODY: Names = &["body", "payload", "row"];

fn take_object(fields: &mut Fields, names: Names) -> Option<Fields> {
    fields.get(names).filter(|field| field.value.is_object())?;
    fields_of(fields.take(names)?.value).ok()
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
    let is_count = |names| fields.get(names).is_some_and(|field| field.tokens().is_ok());
    if is_count(&["input"]) && is_count(&["output"]) {
        for field in fields.0.iter_mut().filter(|field| field.is("input") || field.is("output")) {
            *field = Field::new(format!("{}_length", field.name), field.value.take());
        }
    }
}

/// LiteLLM writes this in place of messages that it is told not to log.
fn is_redacted(field: &Field) -> bool {
    const MARK: &str = "redacted-by-litellm";
    field.value[0]["content"] == MARK || field.value.as_str().is_some_and(|cell| cell.contains(MARK))
}

/// The texts beside a `query`.
fn documents(fields: &mut Fields) -> Result<Vec<String>, String> {
    let is_list = fields.has(&["query"])
        && fields.get(fields::DOCUMENTS).is_some_and(|list| list.clone().list().is_ok());
    let Some(list) = is_list.then(|| fields.take(fields::DOCUMENTS)).flatten() else { return Ok(Vec::new()) };
    let text = |item: Value| messages::plain(item.get("text").unwrap_or(&item));
    Ok(list.list()?.into_iter().map(text).collect())
}

fn no_prompt(fields: &Fields) -> String {
    format!("it has no prompt{}; {}", only(fields), fields::EXPECTED)
}

fn only(fields: &Fields) -> String {
    let names: Vec<&str> = fields.0.iter().map(|field| field.name.as_str()).collect();
    if names.is_empty() { String::new() } else { format!(", only {}", text::excerpt(&names.join(", "), 200)) }
}

fn with_system(system: Option<String>, messages: Vec<Message>) -> Vec<Message> {
    let system =
        system.filter(|content| !content.is_empty()).map(|content| Message::new(Role::System, content));
    system.into_iter().chain(messages).collect()
}

pub fn blocks(ids: Option<Field>) -> Result<Vec<u64>, String> {
    let id = |id: &Value| {
        id.as_u64()
            .or(id
                .as_i64()
                .or(id.as_f64().filter(|id| id.fract() == 0.0).map(|id| id as i64))
                .map(i64::cast_unsigned))
            .or(id.as_str().map(stable_hash))
            .ok_or_else(|| format!("`hash_ids` holds {id}, not an id"))
    };
    ids.map_or(Ok(Vec::new()), Field::list)?.iter().map(id).collect()
}
