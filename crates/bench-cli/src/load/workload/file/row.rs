//! One item of any known format, as the requests that it stands for.

use serde::Serialize;
use serde_json::Value;

use super::fields::{self, Field, Fields};
use crate::data::units::{MILLISECOND, Micros, SECOND, Span};
use crate::load::message::{Message, Role};

/// The requests of one conversation, or a part of them where rows share a session.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Row {
    /// In microseconds from any origin.
    pub at: Option<i64>,
    pub session: Option<String>,
    pub turns: Vec<RowTurn>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RowTurn {
    /// After the answer before it.
    pub delay: Micros,
    pub input: Input,
    pub output: Output,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Input {
    /// What is added to the conversation.
    Messages(Vec<Message>),
    /// The whole prompt's length, history included, and the ids of its blocks.
    Length { tokens: u32, blocks: Vec<u64> },
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Output {
    Tokens(u32),
    /// As long as this answer.
    Like(String),
    Unknown,
}

impl Row {
    /// `number_unit` is what a bare timestamp counts in unless the row's fields say otherwise.
    pub fn parse(item: Value, number_unit: Micros) -> Result<Self, String> {
        let mut fields = fields_of(item)?;
        let unit = match () {
            () if fields.has(&["requesttokens", "contexttokens"]) => SECOND,
            () if fields.has(&["timestampms", "inputlength"]) => MILLISECOND,
            () => number_unit,
        };
        let at = fields.take(fields::TIME).map(|time| time.moment(unit as f64)).transpose()?;
        let session = fields
            .take(&["sessionid"])
            .map(|id| id.value.as_str().map_or_else(|| id.value.to_string(), str::to_owned));
        // A line of an OpenAI batch file.
        if let Some(Field { value: Value::Object(body), .. }) = fields.take(&["body", "payload"]) {
            fields.0.extend(body);
        }
        let turns = if let Some(dialogue) = fields.take(fields::DIALOGUE) {
            let system = fields.take(fields::SYSTEM).map(Field::text).transpose()?;
            dialogue_turns(with_system(system, messages(dialogue)?))
        } else if let Some(turns) = fields.take(fields::TURNS) {
            let shared = fields.take(fields::OUTPUT_LENGTH).map(|length| length.tokens()).transpose()?;
            let or_shared = |turn: RowTurn| match (&turn.output, shared) {
                (Output::Unknown, Some(tokens)) => RowTurn { output: Output::Tokens(tokens), ..turn },
                _ => turn,
            };
            turns
                .list()?
                .into_iter()
                .map(|turn| single_turn(fields_of(turn)?).map(or_shared))
                .collect::<Result<_, _>>()?
        } else {
            vec![single_turn(fields)?]
        };
        Ok(Self { at, session, turns })
    }

    /// Logs record a failed request with no tokens, and chat exports hold conversations in which no user speaks.
    pub fn asks_nothing(&self) -> bool {
        let is_void = |turn: &RowTurn| {
            turn.output == Output::Tokens(0) || matches!(turn.input, Input::Length { tokens: 0, .. })
        };
        self.turns.is_empty() || self.turns.iter().any(is_void)
    }

    /// Roughly, in bytes of memory.
    pub fn size(&self) -> usize {
        let input = |input: &Input| match input {
            Input::Messages(messages) => {
                messages.iter().map(|message| size_of::<Message>() + message.content.len()).sum()
            }
            Input::Length { blocks, .. } => size_of_val(&blocks[..]),
        };
        let output = |output: &Output| if let Output::Like(answer) = output { answer.len() } else { 0 };
        size_of::<Self>()
            + self
                .turns
                .iter()
                .map(|turn| size_of::<RowTurn>() + input(&turn.input) + output(&turn.output))
                .sum::<usize>()
    }
}

fn fields_of(item: Value) -> Result<Fields, String> {
    let only = |name: &str, value| Fields([(name.to_owned(), value)].into_iter().collect());
    match item {
        Value::Object(fields) => Ok(Fields(fields)),
        Value::String(_) => Ok(only("prompt", item)),
        Value::Array(_) => Ok(only("messages", item)),
        other => Err(format!("{other} is not an object or a text")),
    }
}

fn with_system(system: Option<String>, messages: Vec<Message>) -> Vec<Message> {
    let system =
        system.filter(|content| !content.is_empty()).map(|content| Message { role: Role::System, content });
    system.into_iter().chain(messages).collect()
}

fn single_turn(mut fields: Fields) -> Result<RowTurn, String> {
    let names: Vec<String> = fields.0.keys().take(12).cloned().collect();
    let delay = fields
        .take(&["delay"])
        .map(|delay| delay.number().ok_or_else(|| delay.is_not("a number of milliseconds")))
        .transpose()?;
    let system = fields.take(fields::SYSTEM).map(Field::text).transpose()?;
    let mut answer = fields.take(fields::ANSWER).and_then(|answer| answer.text().ok());
    let is_dialogue = |field: &Field| field.is("messages") || field.value[0].get("role").is_some();
    let input = match (
        fields.take(fields::MESSAGES).or_else(|| fields.take(fields::TEXT)),
        fields.take(fields::INPUT_LENGTH),
    ) {
        (Some(list), _) if is_dialogue(&list) => {
            let mut messages = messages(list)?;
            // A training example ends in its answer.
            answer = messages.pop_if(|last| last.role == Role::Assistant).map(|last| last.content).or(answer);
            if !messages.iter().any(|message| message.role == Role::User) {
                return Err("`messages` holds no user's message".into());
            }
            Input::Messages(with_system(system, messages))
        }
        (Some(text), _) => {
            let context = if text.is("instruction") { fields.take(&["input", "context"]) } else { None };
            let name = text.name.clone();
            let parts = [Some(text), context]
                .into_iter()
                .flatten()
                .map(Field::text)
                .collect::<Result<Vec<_>, _>>()?;
            let parts: Vec<String> = parts.into_iter().filter(|part| !part.trim().is_empty()).collect();
            if parts.is_empty() {
                return Err(format!("`{name}` is empty"));
            }
            Input::Messages(with_system(system, vec![Message::user(parts.join("\n\n"))]))
        }
        (None, Some(length)) => {
            Input::Length { tokens: length.tokens()?, blocks: blocks(fields.take(&["hashids"]))? }
        }
        (None, None) => {
            return Err(format!("it has no prompt, only {}; {}", names.join(", "), fields::EXPECTED));
        }
    };
    let output = match (fields.take(fields::OUTPUT_LENGTH), answer) {
        (Some(length), _) => Output::Tokens(length.tokens()?),
        (None, Some(answer)) => Output::Like(answer),
        (None, None) if matches!(input, Input::Length { .. }) => {
            return Err("it has an input length but no output length".into());
        }
        (None, None) => Output::Unknown,
    };
    Ok(RowTurn { delay: ((delay.unwrap_or(0.0) * 1e3) as Micros).min(Span::LONGEST), input, output })
}

fn blocks(ids: Option<Field>) -> Result<Vec<u64>, String> {
    let id = |id: &Value| {
        id.as_u64()
            .or(id
                .as_i64()
                .or(id.as_f64().filter(|id| id.fract() == 0.0).map(|id| id as i64))
                .map(i64::cast_unsigned))
            .or(id.as_str().map(super::sample::stable_hash))
            .ok_or_else(|| format!("`hash_ids` holds {id}, not an id"))
    };
    ids.map_or(Ok(Vec::new()), Field::list)?.iter().map(id).collect()
}

fn messages(list: Field) -> Result<Vec<Message>, String> {
    let message = |item: Value| {
        let Value::Object(fields) = item else {
            return Err("a message is not an object with a role and a content".to_owned());
        };
        let mut fields = Fields(fields);
        let speaker = fields.take(&["role", "from"]).ok_or("a message has no `role` or `from`")?;
        let role = match speaker.value.as_str().unwrap_or_default().trim().to_lowercase().as_str() {
            "system" | "developer" => Role::System,
            // A tool's result is input like a user's; the call before it is not replayed.
            "user" | "human" | "tool" | "function" | "observation" => Role::User,
            "assistant" | "gpt" | "chatgpt" | "bing" | "bard" | "model" | "function_call" => Role::Assistant,
            _ => return Err(speaker.is_not("system, user or assistant")),
        };
        let content = match (fields.take(&["content", "value", "text"]), fields.take(&["toolcalls"])) {
            (Some(content), _) => content.text()?,
            (None, Some(calls)) => calls.value.to_string(),
            (None, None) => return Err("a message has no `content` or `value`".into()),
        };
        Ok(Message { role, content })
    };
    list.list()?.into_iter().map(message).collect()
}

/// Each of the user's turns is a request, as long as the answer that followed it.
fn dialogue_turns(dialogue: Vec<Message>) -> Vec<RowTurn> {
    let (mut turns, mut pending) = (Vec::new(), Vec::<Message>::new());
    let mut close = |pending: &mut Vec<Message>, output| {
        // An export may begin in the middle, with an answer.
        if pending.iter().any(|message| message.role == Role::User) {
            turns.push(RowTurn { delay: 0, input: Input::Messages(std::mem::take(pending)), output });
        }
    };
    for message in dialogue.into_iter().filter(|message| !message.content.trim().is_empty()) {
        match (message.role, pending.last_mut()) {
            (Role::Assistant, _) => close(&mut pending, Output::Like(message.content)),
            (role, Some(last)) if last.role == role => last.content.extend(["\n\n", &message.content]),
            _ => pending.push(message),
        }
    }
    close(&mut pending, Output::Unknown);
    turns
}
