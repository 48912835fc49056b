//! OpenTelemetry's GenAI spans: flat, or in OTLP's envelope. A trace is a session, and a model call a request.

use serde_json::{Map, Value};

use super::timeline::Timeline;
use crate::load::constraints::Tools;
use crate::load::message::{Message, Role};
use crate::load::workload::file::fields::{self, Field, Fields};
use crate::load::workload::file::messages::{MessageReader, plain};
use crate::load::workload::file::row::{Input, Output, Row, RowTurn};
use crate::load::workload::file::times::date;

const MODEL_CALLS: [&str; 3] = ["chat", "text_completion", "generate_content"];

/// The spans that an item is or holds, if it is of this format.
pub fn spans_in(item: &Value) -> Option<Vec<&Value>> {
    fn list(value: &Value) -> impl Iterator<Item = &Value> {
        value.as_array().into_iter().flatten()
    }
    if let Some(resources) = item.get("resourceSpans") {
        Some(
            list(resources)
                .flat_map(|resource| list(&resource["scopeSpans"]))
                .flat_map(|scope| list(&scope["spans"]))
                .collect(),
        )
    } else if item["spans"][0].get("attributes").is_some() {
        Some(list(&item["spans"]).collect())
    } else {
        let has_id =
            ["span_id", "spanId"].iter().any(|name| item.get(name).or(item["context"].get(name)).is_some());
        (has_id && item.get("attributes").is_some()).then(|| vec![item])
    }
}

pub fn trace_of(span: &Value) -> String {
    plain(span.get("trace_id").or(span.get("traceId")).unwrap_or(&span["context"]["trace_id"]))
}

pub struct Call {
    times: (i64, i64),
    turn: RowTurn,
    tools: Option<Tools>,
}

/// `None` for a span that is no model call, or one that failed.
pub fn call(span: &Value, reader: &mut MessageReader) -> Result<Option<Call>, String> {
    let mut attributes = Fields::new(attributes(&span["attributes"]));
    let operation = attributes.take(&["genaioperationname"]).map(|name| plain(&name.value));
    if operation.is_some_and(|name| !MODEL_CALLS.contains(&&*name)) || attributes.has(&["errortype"]) {
        return Ok(None);
    }
    let mut count = |names: fields::Names| {
        attributes
            .take(names)
            .map(|count| count.tokens())
            .transpose()
            .map(|count| count.filter(|count| *count > 0))
    };
    let input_tokens = count(&["genaiusageinputtokens", "genaiusageprompttokens"])?;
    let output_tokens = count(&["genaiusageoutputtokens", "genaiusagecompletiontokens"])?;
    let limit = count(&["genairequestmaxtokens"])?;
    let input = match (
        attributes.take(&["genaiinputmessages"]).filter(|list| !list.is_placeholder()),
        input_tokens,
    ) {
        (Some(list), _) => {
            let system = attributes.take(&["genaisysteminstructions"]).map(instructions);
            let system = system.map(|text| Message::new(Role::System, text));
            Input::Messages(system.into_iter().chain(reader.messages(list.list()?)?).collect())
        }
        (None, Some(tokens)) => Input::Length { tokens, blocks: Vec::new(), sharing: None },
        (None, None) => return Ok(None),
    };
    let answer = match attributes.take(&["genaioutputmessages"]).filter(|_| output_tokens.is_none()) {
        Some(list) => Some(Message::joined(&reader.messages(list.list()?)?)),
        None => attributes.take(&["genaioutputtext"]).map(|text| plain(&text.value)),
    };
    let output = output_tokens.map(Output::Tokens).or(answer.map(Output::Like)).or(limit.map(Output::Tokens));
    let tools = attributes.take(&["genaitooldefinitions"]).filter(|list| !list.is_placeholder());
    Ok(Some(Call {
        times: (
            moment(span, "start_time", "startTimeUnixNano")?,
            moment(span, "end_time", "endTimeUnixNano")?,
        ),
        turn: RowTurn::new(input, output.unwrap_or(Output::Unknown)),
        tools: tools.map(|list| Tools::parse(list.list()?, None)).transpose()?,
    }))
}

/// A text, or a list of parts.
fn instructions(field: Field) -> String {
    let text = |part: &Value| plain(part.get("content").unwrap_or(part));
    field
        .clone()
        .list()
        .map_or(plain(&field.value), |parts| parts.iter().map(text).collect::<Vec<_>>().join("\n"))
}

/// OTLP lists them as pairs, each value under the name of its type.
fn attributes(attributes: &Value) -> Map<String, Value> {
    fn value(typed: &Value) -> Value {
        match typed.as_object().and_then(|typed| typed.iter().next()) {
            Some((kind, list)) if kind == "arrayValue" => {
                list["values"].as_array().into_iter().flatten().map(value).collect()
            }
            Some((kind, pairs)) if kind == "kvlistValue" => self::attributes(&pairs["values"]).into(),
            other => other.map_or(Value::Null, |(_, value)| value.clone()),
        }
    }
    match attributes {
        Value::Array(pairs) => {
            pairs.iter().map(|pair| (plain(&pair["key"]), value(&pair["value"]))).collect()
        }
        other => other.as_object().cloned().unwrap_or_default(),
    }
}

/// A date, or Unix time. The protocol counts that in nanoseconds, and other exporters in seconds.
fn moment(span: &Value, flat: &str, otlp: &str) -> Result<i64, String> {
    /// As seconds this lies thousands of years ahead, and as nanoseconds two minutes after 1970.
    const SECONDS_BELOW: f64 = 1e11;
    let (name, value) = [flat, otlp]
        .into_iter()
        .find_map(|name| Some((name, span.get(name)?)))
        .ok_or_else(|| format!("it has no `{flat}`"))?;
    let field = Field::new(name.into(), value.clone());
    match field.number() {
        Some(seconds) if name == flat && seconds < SECONDS_BELOW => Ok((seconds * 1e6) as i64),
        Some(nanoseconds) => Ok((nanoseconds / 1e3).round() as i64),
        None => date(&field),
    }
}

/// A call waits for all that had ended when it began, so calls that overlapped do so again.
pub fn session(mut calls: Vec<Call>) -> Row {
    calls.sort_by_key(|call| call.times);
    let (at, tools) =
        (calls.first().map(|call| call.times.0), calls.iter_mut().find_map(|call| call.tools.take()));
    let (mut timeline, mut starts) = (Timeline::default(), Vec::new());
    // The calls that were under way at the last start, and the ended ones that no later ended one waited for.
    let (mut running, mut latest) = (Vec::<u32>::new(), Vec::<u32>::new());
    for Call { times, turn, .. } in calls {
        latest.extend(running.extract_if(.., |call| timeline.end_of(*call) <= times.0));
        if let Some(newest) = latest.iter().copied().max() {
            latest.retain(|call| *call == newest || timeline.end_of(*call) > starts[newest as usize]);
        }
        running.push(timeline.push(turn, latest.clone(), times, None));
        starts.push(times.0);
    }
    Row { at, turns: timeline.turns, tools: tools.map(Box::new), ..Row::default() }
}
