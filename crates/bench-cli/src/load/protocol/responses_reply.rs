//! The replies of OpenAI's Responses API.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::finish::finish_reason;
use super::given;
use super::interface::Parser;
use super::json::{self, LONGEST_LIST, Text};
use super::update::{CallPiece, Update, Usage, VllmReading};
use crate::data::record::{Fault, FaultKind};

/// The events that vLLM's client takes for tokens, between `response.` and `.delta`.
const TIMED_BY_VLLM: [&str; 6] = [
    "output_text",
    "reasoning_text",
    "function_call_arguments",
    "custom_tool_call_input",
    "mcp_call_arguments",
    "code_interpreter_call_code",
];

/// An event of a stream. A whole reply reads as one without a type.
#[derive(Deserialize)]
struct Event<'a> {
    #[serde(borrow, rename = "type")]
    kind: Option<Text<'a>>,
    #[serde(borrow)]
    delta: Option<Text<'a>>,
    #[serde(borrow)]
    response: Option<&'a RawValue>,
    #[serde(borrow)]
    item: Option<&'a RawValue>,
    output_index: Option<u32>,
    #[serde(borrow)]
    arguments: Option<Text<'a>>,
}

#[derive(Deserialize)]
struct Response<'a> {
    #[serde(borrow)]
    status: Option<Text<'a>>,
    #[serde(borrow)]
    incomplete_details: Option<Incomplete<'a>>,
    #[serde(borrow)]
    output: Option<Vec<Item<'a>>>,
    usage: Option<Counts>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Incomplete<'a> {
    #[serde(borrow)]
    reason: Option<Text<'a>>,
}

#[derive(Deserialize)]
struct Item<'a> {
    #[serde(borrow, rename = "type")]
    kind: Option<Text<'a>>,
    #[serde(borrow)]
    content: Option<Vec<Part<'a>>>,
    #[serde(borrow)]
    summary: Option<Vec<Part<'a>>>,
    #[serde(borrow)]
    arguments: Option<Text<'a>>,
    call_id: Option<String>,
    name: Option<String>,
}

impl Item<'_> {
    /// Other items with a name are of tools that the server runs itself.
    fn call(&self) -> Option<CallPiece> {
        let name =
            self.name.clone().filter(|_| self.kind.as_ref().is_none_or(|kind| kind.0 == "function_call"))?;
        let arguments = self.arguments.as_ref().map(|arguments| arguments.0.to_string()).unwrap_or_default();
        Some(CallPiece {
            id: self.call_id.clone().unwrap_or_default(),
            name,
            arguments,
            ..CallPiece::default()
        })
    }
}

#[derive(Deserialize)]
struct Part<'a> {
    #[serde(borrow)]
    text: Option<Text<'a>>,
    #[serde(borrow)]
    refusal: Option<Text<'a>>,
}

#[derive(Deserialize)]
struct Counts {
    input_tokens: Option<u32>,
    output_tokens: Option<u32>,
    input_tokens_details: Option<InputDetails>,
    output_tokens_details: Option<OutputDetails>,
}

#[derive(Deserialize)]
struct OutputDetails {
    reasoning_tokens: Option<u32>,
}

#[derive(Deserialize)]
struct InputDetails {
    cached_tokens: Option<u32>,
}

/// Keeps what has been streamed. The events that close a call or the response repeat it, and some servers say the
/// rest, or all of it, only there.
#[derive(Default)]
pub struct Reader {
    /// Each with the `output_index` of its item.
    calls: Vec<CallPiece>,
    has_text: bool,
}

impl Reader {
    /// The place of the call that an event is of, which for a new one is the end.
    fn place(&self, output_index: Option<u32>, id: &str) -> usize {
        let by_id = self.calls.iter().rposition(|call| !id.is_empty() && call.id == id);
        let by_index =
            || self.calls.iter().rposition(|call| output_index.is_none() || call.index == output_index);
        by_id.or_else(by_index).unwrap_or(self.calls.len())
    }

    fn add(&mut self, place: usize, piece: CallPiece, update: &mut Update) {
        if let Some(call) = self.calls.get_mut(place) {
            call.arguments += &piece.arguments;
            call.name += &piece.name;
        } else if place < LONGEST_LIST {
            self.calls.push(piece.clone());
        }
        update.add_call(CallPiece { index: Some(place as u32), ..piece });
    }

    /// Adds what the `whole` call holds beyond its pieces so far.
    fn complete(&mut self, place: usize, mut whole: CallPiece, update: &mut Update) {
        if let Some(streamed) = self.calls.get(place) {
            whole.arguments = whole.arguments.strip_prefix(&streamed.arguments).unwrap_or_default().into();
            if !streamed.name.is_empty() {
                (whole.name, whole.id) = Default::default();
            }
        }
        self.add(place, whole, update);
    }
}

impl Parser for Reader {
    fn parse<'a>(&mut self, message: &'a str) -> Result<Update<'a>, Fault> {
        // Not this API's end, though some servers send it after theirs.
        if json::is_done(message) {
            return Ok(Update::default());
        }
        let event: Event = json::parse(message)?;
        let (delta, response) = (json::text(event.delta), event.response.map_or("{}", RawValue::get));
        let (kind, index) = (json::text(event.kind), event.output_index);
        let call_in_item =
            || json::parse::<Item>(event.item.map_or("{}", RawValue::get)).map(|item| item.call());
        let piece = |arguments: String| CallPiece { index, arguments, ..CallPiece::default() };
        let mut update = Update::default();
        match &*kind {
            "response.output_text.delta" | "response.refusal.delta" => update.text = delta,
            "response.reasoning_text.delta" | "response.reasoning_summary_text.delta" => {
                update.reasoning = delta
            }
            "response.output_item.added" => {
                if let Some(call) = call_in_item()? {
                    self.add(
                        self.calls.len(),
                        CallPiece { index, arguments: String::new(), ..call },
                        &mut update,
                    );
                }
            }
            "response.function_call_arguments.delta" => {
                self.add(self.place(index, ""), piece(delta.into()), &mut update)
            }
            "response.function_call_arguments.done" => {
                self.complete(self.place(index, ""), piece(json::text(event.arguments).into()), &mut update)
            }
            "response.output_item.done" => {
                if let Some(call) = call_in_item()? {
                    self.complete(self.place(index, &call.id), CallPiece { index, ..call }, &mut update);
                }
            }
            "response.completed" | "response.incomplete" => {
                let Update { text, calls, usage, finish_reason, .. } = whole(response)?;
                let text = if self.has_text || !self.calls.is_empty() { Default::default() } else { text };
                update = Update { text, usage, finish_reason, ..Update::end() };
                calls
                    .into_iter()
                    .enumerate()
                    .for_each(|(place, call)| self.complete(place, call, &mut update));
            }
            "response.failed" => return Err(json::stream_error(response)),
            "error" => return Err(json::stream_error(message)),
            "" => update = whole(message)?,
            _ => {}
        }
        self.has_text |= !update.text.is_empty();
        let streamed = kind.strip_prefix("response.").and_then(|kind| kind.strip_suffix(".delta"));
        let is_timed = streamed.is_some_and(|streamed| TIMED_BY_VLLM.contains(&streamed));
        update.vllm = Some(VllmReading { is_timed, output_tokens: update.usage.output, needs_end: true });
        Ok(update)
    }
}

fn whole(message: &str) -> Result<Update<'_>, Fault> {
    let response: Response = json::parse(message)?;
    if response.error.is_some() {
        return Err(json::stream_error(message));
    }
    if let Some(status @ ("failed" | "cancelled")) = response.status.as_ref().map(|status| &*status.0) {
        return Err(Fault::new(FaultKind::StreamError, format!("the response has the status \"{status}\"")));
    }
    let reason = response.incomplete_details.and_then(|details| details.reason).or(response.status);
    let mut update = Update {
        usage: response.usage.map_or_else(Usage::default, |counts| Usage {
            input: counts.input_tokens,
            cached: counts.input_tokens_details.and_then(|details| details.cached_tokens),
            output: counts.output_tokens,
            reasoning: counts.output_tokens_details.and_then(|details| details.reasoning_tokens),
        }),
        finish_reason: finish_reason(reason, "max_output_tokens"),
        ..Update::default()
    };
    for item in response.output.into_iter().flatten() {
        if let Some(call) = item.call() {
            update.add_call(call);
        }
        let text =
            if json::text(item.kind) == "reasoning" { &mut update.reasoning } else { &mut update.text };
        for part in item.summary.into_iter().chain(item.content).flatten() {
            *text += json::text(part.text.or(part.refusal));
        }
    }
    Ok(update)
}

/// Keeps the items of the output. A stream has them as each is done, or all in its last event, or both.
pub fn gather(answer: &mut Value, message: &str) {
    let Ok(event) = serde_json::from_str::<Event>(message) else { return };
    let read = |json: Option<&str>| json.and_then(|json| serde_json::from_str::<Value>(json).ok());
    let response = match &*json::text(event.kind) {
        "response.output_item.done" => {
            return given::elements(answer).extend(read(event.item.map(RawValue::get)));
        }
        "response.completed" | "response.incomplete" => read(event.response.map(RawValue::get)),
        "" => read(Some(message)),
        _ => None,
    };
    if let Some(Value::Object(mut response)) = response
        && let Some(Value::Array(items)) = response.swap_remove("output")
        && items.len() >= given::elements(answer).len()
    {
        *answer = items.into();
    }
}

#[cfg(test)]
mod tests {
    use crate::data::api::Api;
    use crate::data::record::FaultKind;
    use crate::load::protocol::testing::{Answer, events, read};

    const DELTA: &str = r#"{"type":"response.output_text.delta","delta":"Good"}"#;
    const RESPONSE: &str = r#"{"status":"incomplete","error":null,"incomplete_details":{"reason":"max_output_tokens"},"output":[{"type":"reasoning","summary":[{"text":"hm"}]},{"type":"message","content":[{"type":"output_text","text":"Good"}]}],"usage":{"input_tokens":9,"output_tokens":16}}"#;

    #[test]
    fn reaching_the_limit_is_a_normal_end_in_both_modes() {
        let stream = events(&[
            r#"{"type":"response.reasoning_summary_text.delta","delta":"hm"}"#,
            DELTA,
            r#"{"type":"response.output_text.done","text":"Good"}"#,
            &format!(r#"{{"type":"response.incomplete","response":{RESPONSE}}}"#),
        ]);
        let answer = |chunks| Ok(Answer::of("hmGood", chunks).counts(9, 16).because("length"));
        assert_eq!(read(Api::OpenaiResponses, true, stream), answer(2));
        assert_eq!(read(Api::OpenaiResponses, false, RESPONSE), answer(1));
    }

    #[test]
    fn only_a_terminal_event_is_a_success() {
        for (last, fault) in [
            (r#"{"type":"response.failed","response":{"error":{"message":"oom"}}}"#, FaultKind::StreamError),
            (r#"{"type":"error","code":"x","message":"oom"}"#, FaultKind::StreamError),
            (r#"{"error":{"message":"oom"}}"#, FaultKind::StreamError),
            ("[DONE]", FaultKind::Truncated),
        ] {
            assert_eq!(read(Api::OpenaiResponses, true, events(&[DELTA, last])), Err(fault), "{last}");
        }
    }
}
