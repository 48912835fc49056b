//! OpenAI's Responses API.

use http::{HeaderMap, HeaderValue};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use url::Url;

use super::ask::Ask;
use super::chat_messages;
use super::finish::finish_reason;
use super::interface::{Accepts, Parser, Protocol};
use super::json::{self, Text};
use super::openai;
use super::update::{CallPiece, Update, Usage};
use crate::data::api::Dialect;
use crate::data::record::{Fault, FaultKind};
use crate::load::message::{self, Message, Role};

const ROUTE: &str = "/v1/responses";

pub struct Responses;

impl Protocol for Responses {
    fn route(&self, _: &Ask) -> String {
        ROUTE.into()
    }

    fn body(&self, ask: &Ask) -> Value {
        let mut body =
            json!({"model": ask.model, "max_output_tokens": ask.output_tokens, "stream": ask.stream});
        ask.add_sampling(&mut body);
        body["input"] = match ask.messages {
            [only] if only.role == Role::User && only.media().next().is_none() => only.said().into(),
            messages => messages.iter().flat_map(items).collect(),
        };
        if let Some(tools) = ask.tools() {
            body["tools"] = tools.functions.iter().map(|function| typed("function", function)).collect();
            if let Some(choice) = &tools.choice {
                body["tool_choice"] =
                    chat_messages::tool_choice(choice, |name| json!({"type": "function", "name": name}));
            }
        }
        if let Some(format) = ask.format() {
            body["text"]["format"] = typed("json_schema", format);
        }
        body
    }

    fn accepts(&self, _: &Dialect) -> Accepts {
        Accepts { tools: true, schema: true, images: true, audio: false, links: true }
    }

    fn fewest_tokens(&self) -> u32 {
        16
    }

    fn headers(&self, url: &Url, key: Option<&HeaderValue>) -> HeaderMap {
        openai::headers(url, key)
    }

    fn parser(&self, _: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader)
    }

    fn routes(&self) -> &'static [&'static str] {
        &[ROUTE]
    }
}

fn typed(kind: &str, object: &Value) -> Value {
    let mut object = object.clone();
    object["type"] = kind.into();
    object
}

/// A call is an item of its own, and so is its result.
fn items(message: &Message) -> Vec<Value> {
    if let Some(call_id) = message.answered_call() {
        return vec![json!({"type": "function_call_output", "call_id": call_id, "output": message.said()})];
    }
    let part = |part: &message::Part| match part {
        message::Part::Text(text) => Some(json!({"type": "input_text", "text": text})),
        message::Part::Media(image) => {
            Some(json!({"type": "input_image", "image_url": image.url(), "detail": "auto"}))
        }
        _ => None,
    };
    // llama.cpp takes an assistant's message only if it has a type.
    let mut said = json!({"type": "message", "role": message.role});
    said["content"] = if message.media().next().is_some() {
        message.parts.iter().filter_map(part).collect()
    } else {
        message.said().into()
    };
    let said = Some(said).filter(|said| said["content"] != "" || message.calls().next().is_none());
    let calls = message.calls().map(|call| json!({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}));
    said.into_iter().chain(calls).collect()
}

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

struct Reader;

impl Parser for Reader {
    fn parse<'a>(&mut self, message: &'a str) -> Result<Update<'a>, Fault> {
        // Not this API's end, though some servers send it after theirs.
        if json::is_done(message) {
            return Ok(Update::default());
        }
        let event: Event = json::parse(message)?;
        let (delta, response) = (json::text(event.delta), event.response.map_or("{}", RawValue::get));
        let mut update = Update::default();
        Ok(match &*json::text(event.kind) {
            "response.output_text.delta" | "response.refusal.delta" => Update { text: delta, ..update },
            "response.reasoning_text.delta" | "response.reasoning_summary_text.delta" => {
                Update { reasoning: delta, ..update }
            }
            "response.output_item.added" => {
                let item: Item = json::parse(event.item.map_or("{}", RawValue::get))?;
                if let Some(name) = item.name {
                    let id = item.call_id.unwrap_or_default();
                    update.add_call(CallPiece {
                        index: event.output_index,
                        id,
                        name,
                        arguments: String::new(),
                    });
                }
                update
            }
            "response.function_call_arguments.delta" => {
                update.add_call(CallPiece {
                    index: event.output_index,
                    arguments: delta.into(),
                    ..CallPiece::default()
                });
                update
            }
            "response.completed" | "response.incomplete" => {
                // It repeats the text of the deltas.
                let Update { usage, finish_reason, .. } = whole(response)?;
                Update { usage, finish_reason, ..Update::end() }
            }
            "response.failed" => return Err(json::stream_error(response)),
            "error" => return Err(json::stream_error(message)),
            "" => whole(message)?,
            _ => update,
        })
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
        if let Some(arguments) = item.arguments {
            let (id, name) = (item.call_id.unwrap_or_default(), item.name.unwrap_or_default());
            update.add_call(CallPiece { index: None, id, name, arguments: arguments.0.into() });
        }
        let text =
            if json::text(item.kind) == "reasoning" { &mut update.reasoning } else { &mut update.text };
        for part in item.summary.into_iter().chain(item.content).flatten() {
            *text += json::text(part.text.or(part.refusal));
        }
    }
    Ok(update)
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
