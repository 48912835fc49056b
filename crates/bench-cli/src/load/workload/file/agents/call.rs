//! One record of any layout, as the call to a model that it stands for.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::layouts::{self, Layout, Records};
use super::paths::{select, tree};
use crate::data::units::{Lengths, Micros};
use crate::load::message::{Message, Role};
use crate::load::workload::file::dates::{date, duration};
use crate::load::workload::file::fields::{Field, Fields, pick, plain};
use crate::load::workload::file::messages::MessageReader;
use crate::load::workload::file::names::{self, Meaning, Names};
use crate::load::workload::file::options::TimeUnit;
use crate::load::workload::file::parse::{RowParser, with_system};
use crate::load::workload::file::request;
use crate::load::workload::file::row::{Input, Output, RowTurn, Sharing};
use crate::load::workload::file::times::unit_of_epoch;

/// A token has at least a byte. A prompt with this many more tokens than its record has bytes was recorded only in
/// part; a template and unrecorded tools account for fewer.
const MOST_UNRECORDED_TOKENS: usize = 2048;

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub id: String,
    pub round: u32,
    /// In microseconds.
    pub start: Option<i64>,
    pub end: Option<i64>,
    pub pause: Micros,
    /// The tokens in and out, as the recorder counted them.
    pub counts: [Option<u32>; 2],
    /// Its input has the length 0 if the record has neither a prompt nor a count.
    pub turn: RowTurn,
    /// It has text, which is not the whole prompt.
    pub is_text_replaced: bool,
}

/// The fields of a record under their meanings.
pub fn fields_of(record: &Value, layout: &Layout) -> Fields {
    let nested = (layout.records != Records::Messages).then(|| tree(record));
    let mut fields = Fields::default();
    for &(names, paths) in layout.fields {
        let at = |path: &str| {
            let meaning = Meaning { names, ..Meaning::default() };
            let field = |value: &Value| Field { name: path.into(), meaning, value: value.clone() };
            let found = select(nested.as_ref().unwrap_or(record), path).into_iter().map(field);
            found.filter(|field| !field.is_placeholder()).collect_vec()
        };
        fields.0.extend(paths.split(' ').map(at).find(|found| !found.is_empty()).unwrap_or_default());
    }
    fields
}

pub fn take_id(fields: &mut Fields, names: Names) -> String {
    fields.take(names).map(|id| plain(&id.value)).unwrap_or_default()
}

impl Call {
    pub fn read(
        id: String,
        record: &Value,
        mut fields: Fields,
        layout: &Layout,
        parser: &mut RowParser,
    ) -> Result<Self, String> {
        let required = |fields: &Fields, names: Names| {
            let path = layout
                .fields
                .iter()
                .find(|(own, _)| *own == names)
                .and_then(|(_, paths)| paths.split(' ').next());
            if fields.has(names) { Ok(()) } else { Err(format!("it has no `{}`", path.unwrap_or_default())) }
        };
        let needed: &[Names] = match layout.records {
            Records::Messages => &[names::SESSION, layouts::ROUND],
            Records::Rounds => &[names::SESSION, layouts::ROUND, names::INPUT_LENGTH, names::OUTPUT_LENGTH],
            Records::Spans => &[names::TIME],
        };
        needed.iter().try_for_each(|names| required(&fields, names))?;
        let mut latest =
            |names| fields.take_all(names).iter().map(moment).process_results(|times| times.max());
        let (mut start, end) = (latest(names::TIME)?, latest(names::END)?);
        if start.is_none() && layout.records == Records::Rounds {
            start = parser.times.take(&mut Fields::new(record.as_object().cloned().unwrap_or_default()))?;
        }
        let mut longest = |names| {
            fields
                .take_all(names)
                .iter()
                .map(|field| duration(field, layout.unit))
                .process_results(|all| all.max())
        };
        let (pause, lasted) = (longest(names::DELAY)?, longest(layouts::DURATION).unwrap_or_default());
        let mut sum = |names| {
            fields
                .take_all(names)
                .iter()
                .map(Field::tokens)
                .process_results(|all| all.reduce(u32::saturating_add))
        };
        let [input, cached, output, limit] = [
            sum(names::INPUT_LENGTH)?,
            sum(names::CACHED)?,
            sum(names::OUTPUT_LENGTH)?,
            // Some write -1 for no limit.
            sum(names::OUTPUT_LIMIT).unwrap_or_default(),
        ];
        // Some recorders count the cached part apart, and some write 0 for a count that they lack.
        let input =
            input.map(
                |input| if cached > Some(input) { input.saturating_add(cached.unwrap_or(0)) } else { input },
            );
        let counts = [input, output]
            .map(|count| count.filter(|count| *count > 0).map(|count| count.min(Lengths::LONGEST)));
        let answer = fields
            .take(names::ANSWER)
            .filter(|_| counts[1].is_none())
            .map(|answer| answer_text(answer, &mut parser.reader));
        let output = (counts[1].map(Output::Tokens).or(answer.map(Output::Like)))
            .or(limit.filter(|limit| *limit > 0).or(output.map(|_| 1)).map(Output::Tokens));
        if layout.records == Records::Messages {
            fields.0.push(Field::new("messages".into(), vec![record.clone()].into()));
        }
        let has_text = fields.has(names::MESSAGES);
        let messages = prompt(&mut fields, counts[0], &mut parser.reader)?;
        let is_text_replaced = has_text && messages.is_none();
        let length = || {
            let tokens = counts[0].unwrap_or((layout.records == Records::Rounds).into());
            Input::Length { tokens, blocks: Vec::new(), sharing: cached.map(Sharing::Prefix) }
        };
        let turn = RowTurn {
            tools: request::tools(&mut fields)?.filter(|_| messages.is_some()),
            format: request::reply_format(&mut fields)?,
            ..RowTurn::new(messages.map_or_else(length, Input::Messages), output.unwrap_or(Output::Unknown))
        };
        let round = fields.take_tokens(layouts::ROUND)?.unwrap_or(0);
        parser.reader.pass_over_rest(fields)?;
        let end = end.or(start.zip(lasted).map(|(start, lasted)| start.saturating_add_unsigned(lasted)));
        Ok(Self { id, round, start, end, pause: pause.unwrap_or(0), counts, turn, is_text_replaced })
    }
}

/// `None` where words of the `counted` length are nearer to the prompt than what the record holds. They cannot
/// stand for an image or a sound.
fn prompt(
    fields: &mut Fields,
    counted: Option<u32>,
    reader: &mut MessageReader,
) -> Result<Option<Vec<Message>>, String> {
    let system =
        fields.take(names::SYSTEM).map(|system| system.clone().text().unwrap_or(plain(&system.value)));
    let (media_before, mut failure) = (reader.media_met, None);
    for recorded in fields.take_all(names::MESSAGES) {
        let name = recorded.name.clone();
        let read = messages_of(recorded).and_then(|list| {
            // Langfuse lists LangChain's tools among the messages.
            let (tools, list): (Vec<_>, _) =
                list.into_iter().partition(|item| item["content"]["function"].is_object());
            fields
                .0
                .push(Field::new("tools".into(), tools.iter().map(|tool| tool["content"].clone()).collect()));
            reader.messages(list)
        });
        let has_media = reader.media_met > media_before;
        match read.map(|messages| with_system(system.clone(), messages)) {
            Ok(messages) => {
                let (text, tools) = (
                    Message::joined(&messages),
                    fields.get(names::TOOLS).map_or(0, |tools| plain(&tools.value).len()),
                );
                let is_partial = counted
                    .is_some_and(|tokens| tokens as usize > text.len() + tools + MOST_UNRECORDED_TOKENS);
                let is_asked = messages.iter().any(|message| message.role != Role::System);
                if has_media || is_asked && !is_partial && !request::is_redacted(&text) || name == "messages"
                {
                    return Ok(Some(messages));
                }
            }
            Err(cause) if has_media => return Err(format!("`{name}`: {cause}")),
            Err(cause) => failure = failure.or(Some(format!("`{name}`: {cause}"))),
        }
    }
    failure.filter(|_| counted.is_none()).map_or(Ok(None), Err)
}

/// A list of messages, one message, or a text. A text that begins like JSON was cut short.
fn messages_of(field: Field) -> Result<Vec<Value>, String> {
    match field.value {
        Value::String(text) if !text.starts_with("[{") && !text.starts_with('{') => {
            Ok(vec![serde_json::json!({"role": "user", "content": text})])
        }
        one if pick(&one, "role").is_some() => Ok(vec![one]),
        value => Field { value, ..field }.list(),
    }
}

fn answer_text(answer: Field, reader: &mut MessageReader) -> String {
    let messages = messages_of(answer.clone()).and_then(|list| reader.messages(list));
    messages.map_or_else(|_| plain(&answer.value), |messages| Message::joined(&messages))
}

/// A date, or Unix time in any unit. A smaller number counts seconds, unless its name says nanoseconds.
pub fn moment(field: &Field) -> Result<i64, String> {
    let Some(number) = field.number() else { return date(field) };
    let named = if field.name.ends_with("nano") { TimeUnit::NANOSECONDS } else { TimeUnit::SECONDS };
    Ok(unit_of_epoch(number).filter(|_| named == TimeUnit::SECONDS).unwrap_or(named).to_micros(number))
}
