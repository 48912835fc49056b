//! MLPerf's agentic conversations: a message a row, with real text and tool calls.

use serde_json::{Map, Value};

use super::timeline::{required, time};
use crate::data::units::{Micros, SECOND, Span};
use crate::load::constraints::Tools;
use crate::load::message::{Message, Role};
use crate::load::workload::file::fields::{self, Field, Fields};
use crate::load::workload::file::messages::{self, MessageReader};
use crate::load::workload::file::row::{Row, dialogue_turns};

pub fn conversation_of(item: &Value) -> Option<&Value> {
    item.get("conversation_id").filter(|_| item.get("role").is_some() && item.get("turn").is_some())
}

pub struct Line {
    turn: u32,
    messages: Vec<Message>,
    delay: Micros,
    tools: Option<Box<Tools>>,
}

pub fn line(mut fields: Fields, reader: &mut MessageReader) -> Result<Line, String> {
    fields.take(&["conversationid"]);
    let turn = required(&mut fields, &["turn"], "turn")?.tokens()?;
    let (delay, tools) =
        (time(fields.take(&["delayseconds"]), SECOND)?.unwrap_or(0), messages::tools(&mut fields)?);
    let system = fields.take(fields::SYSTEM).map(Field::text).transpose()?.filter(|text| !text.is_empty());
    let rest: Map<String, Value> = fields.0.into_iter().map(|field| (field.name, field.value)).collect();
    let mut messages = reader.messages(vec![rest.into()])?;
    messages.splice(0..0, system.map(|text| Message::new(Role::System, text)));
    Ok(Line { turn, messages, delay, tools })
}

/// Every recorded answer stays in the history, so that the rows after it still fit.
pub fn session(mut lines: Vec<Line>) -> Row {
    lines.sort_by_key(|line| line.turn);
    let tools = lines.iter_mut().find_map(|line| line.tools.take());
    // The pause before each request: that of the rows between two answers.
    let is_answer = |line: &Line| line.messages.last().is_some_and(|last| last.role == Role::Assistant);
    let asked = lines.split(is_answer).filter(|lines| !lines.is_empty());
    let delays: Vec<Micros> =
        asked.map(|lines| lines.iter().map(|line| line.delay.min(Span::LONGEST)).sum()).collect();
    let mut messages: Vec<Message> = Vec::new();
    for message in lines.into_iter().flat_map(|line| line.messages) {
        if message.role != Role::System || messages.first() != Some(&message) {
            messages.push(message);
        }
    }
    let mut turns = dialogue_turns(messages, true);
    for (place, turn) in turns.iter_mut().enumerate() {
        turn.delay = delays.get(place).copied().unwrap_or(0);
        turn.after = Some((place as u32).checked_sub(1).into_iter().collect());
    }
    Row { turns, tools, ..Row::default() }
}
