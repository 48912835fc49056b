//! TraceLab's sessions, as JSONL or as its tables for replay: a model call a row, with its prefix as a length.

use serde_json::Value;

use super::timeline::{Timeline, required, time};
use crate::data::units::{Lengths, MILLISECOND, Micros};
use crate::load::workload::file::fields::{self, Field, Fields};
use crate::load::workload::file::row::{Input, Output, Row, RowTurn, Sharing};
use crate::load::workload::file::times::date;

pub fn session_of(item: &Value) -> Option<&Value> {
    let session = fields::find(item, "sessionid")?;
    let has = |keys: &[&str]| keys.iter().all(|key| fields::find(item, key).is_some());
    // A table with times of its own is replayed on those.
    (has(&["roundindex", "inputtokenstotal"]) || (has(&["roundidx", "prefixlen"]) && !has(&["timestamp"])))
        .then_some(session)
}

pub struct Round {
    number: u32,
    turn: RowTurn,
    /// From its last input to its last output, where the row has events.
    times: Option<(i64, i64)>,
    /// The longest that one of its tools took.
    tool_wait: Micros,
}

pub fn round(mut fields: Fields) -> Result<Round, String> {
    if let Some(id) = fields
        .take(&["sessionid"])
        .filter(|id| id.value.as_str().is_some_and(|id| id.trim().eq_ignore_ascii_case("total")))
    {
        return Err(id.is_not("a session; remove the row of totals"));
    }
    let number = required(&mut fields, &["roundindex", "roundidx"], "round_index")?.tokens()?;
    let prefix = fields.take(&["prefixtokens", "prefixlen"]).map_or(Ok(0), |prefix| prefix.tokens())?;
    let tokens = match fields.take(&["inputtokenstotal"]) {
        Some(total) => total.tokens()?,
        // In the tables it is only the part after the prefix.
        None => required(&mut fields, fields::INPUT_LENGTH, "input_len")?.tokens()? + prefix,
    };
    let output = required(&mut fields, fields::OUTPUT_LENGTH, "output_tokens")?.tokens()?;
    let input = Input::Length {
        tokens: tokens.clamp(1, Lengths::LONGEST),
        blocks: Vec::new(),
        sharing: Some(Sharing::Prefix(prefix)),
    };
    let mut list = |names| fields.take(names).map_or(Ok(Vec::new()), Field::list);
    let (events, tools) = (list(&["timingevents"])?, list(&["tools"])?);
    let slowest_ms =
        tools.iter().filter_map(|tool| tool["tool_wall_latency_ms"].as_f64()).fold(0.0, f64::max);
    let tool_wait =
        time(fields.take(&["toolwaitafterms"]), MILLISECOND)?.unwrap_or((slowest_ms * 1e3) as Micros);
    Ok(Round {
        number,
        turn: RowTurn::new(input, Output::Tokens(output.max(1))),
        times: times(&events)?,
        tool_wait,
    })
}

fn times(events: &[Value]) -> Result<Option<(i64, i64)>, String> {
    let (mut asked, mut answered) = (None, None);
    for event in events.iter().filter(|event| !event["timestamp"].is_null()) {
        let at = Some(date(&Field::new("timestamp".into(), event["timestamp"].clone()))?);
        match event["event_type"].as_str().unwrap_or_default() {
            "user_message" | "tool_result" => asked = asked.max(at),
            "reasoning" | "text" | "tool_call" => answered = answered.max(at),
            _ => {}
        }
    }
    Ok(asked.zip(answered))
}

pub fn session(mut rounds: Vec<Round>) -> Row {
    rounds.sort_by_key(|round| round.number);
    let at = rounds.iter().find_map(|round| round.times).map(|(start, _)| start);
    let (mut timeline, mut last) = (Timeline::default(), None);
    for Round { turn, times, tool_wait, .. } in rounds {
        let stated = last
            .filter(|(had_times, _): &(bool, Micros)| !had_times || times.is_none())
            .map(|(_, wait)| wait);
        timeline.push(turn, timeline.last(), times.unwrap_or_default(), stated);
        last = Some((times.is_some(), tool_wait));
    }
    Row { at, turns: timeline.turns, ..Row::default() }
}
