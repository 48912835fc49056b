//! OpenAI's chat completions and completions, which share one shape of reply.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::ask::Ask;
use super::interface::{Parser, Protocol};
use super::json::{self, First, Text, non_empty};
use super::metrics::{Quantity, Series};
use super::openai_metrics;
use super::update::{Update, Usage};
use crate::data::api::{Api, Dialect, LimitField};
use crate::data::record::{Fault, FaultKind};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

pub struct Chat;
pub struct Completions;

impl Protocol for Chat {
    fn route(&self, _: &Ask) -> String {
        CHAT.into()
    }

    fn body(&self, ask: &Ask) -> Value {
        body(ask, "messages", json!(ask.messages), ask.dialect.limit_field.name())
    }

    fn parser(&self, _: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader)
    }

    fn routes(&self) -> &'static [&'static str] {
        &[CHAT]
    }

    fn other_limit_field(&self) -> Option<LimitField> {
        Some(LimitField::MaxCompletionTokens)
    }

    fn fallback(&self) -> Option<Api> {
        Some(Api::OpenaiCompletions)
    }

    fn quantity(&self, series: &Series) -> Option<Quantity> {
        openai_metrics::quantity(series)
    }
}

impl Protocol for Completions {
    fn route(&self, _: &Ask) -> String {
        COMPLETIONS.into()
    }

    fn body(&self, ask: &Ask) -> Value {
        body(ask, "prompt", ask.prompt().into(), "max_tokens")
    }

    fn parser(&self, _: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader)
    }

    fn routes(&self) -> &'static [&'static str] {
        &[COMPLETIONS]
    }
}

fn body(ask: &Ask, input_field: &str, input: Value, limit_field: &str) -> Value {
    let mut body = json!({"model": ask.model, limit_field: ask.output_tokens, "stream": ask.stream});
    ask.add_sampling(&mut body);
    if ask.stream && ask.dialect.stream_usage {
        body["stream_options"]["include_usage"] = true.into();
        if ask.dialect.chunk_usage {
            body["stream_options"]["continuous_usage_stats"] = true.into();
        }
    }
    body[input_field] = input;
    body
}

#[derive(Deserialize)]
struct Reply<'a> {
    #[serde(borrow)]
    choices: Option<First<Choice<'a>>>,
    usage: Option<Counts>,
    error: Option<IgnoredAny>,
    #[serde(borrow)]
    object: Option<Text<'a>>,
}

#[derive(Default, Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    delta: Option<Content<'a>>,
    #[serde(borrow)]
    message: Option<Content<'a>>,
    #[serde(borrow)]
    text: Option<Text<'a>>,
    #[serde(borrow)]
    finish_reason: Option<Text<'a>>,
}

#[derive(Default, Deserialize)]
struct Content<'a> {
    #[serde(borrow)]
    content: Option<Text<'a>>,
    #[serde(borrow)]
    refusal: Option<Text<'a>>,
    #[serde(borrow)]
    reasoning: Option<Text<'a>>,
    #[serde(borrow)]
    reasoning_content: Option<Text<'a>>,
    tool_calls: Option<Vec<ToolCall>>,
}

#[derive(Deserialize)]
pub struct ToolCall {
    function: Option<Function>,
}

#[derive(Deserialize)]
struct Function {
    name: Option<String>,
    arguments: Option<Value>,
}

#[derive(Deserialize)]
struct Counts {
    prompt_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Deserialize)]
struct PromptDetails {
    cached_tokens: Option<u32>,
}

struct Reader;

impl Parser for Reader {
    fn parse<'a>(&mut self, message: &'a str) -> Result<Update<'a>, Fault> {
        if json::is_done(message) {
            return Ok(Update::end());
        }
        let reply: Reply = json::parse(message)?;
        if reply.error.is_some() || reply.object.is_some_and(|object| object.0 == "error") {
            return Err(json::stream_error(message));
        }
        let choice = reply.choices.and_then(|choices| choices.0).unwrap_or_default();
        let finish_reason = non_empty(choice.finish_reason);
        if let Some(reason @ ("abort" | "error")) = finish_reason.as_deref() {
            return Err(Fault::new(
                FaultKind::StreamError,
                format!("the server finished with the reason \"{reason}\""),
            ));
        }
        let content = choice.delta.or(choice.message).unwrap_or_default();
        Ok(Update {
            text: non_empty(content.content)
                .or(non_empty(choice.text))
                .or(non_empty(content.refusal))
                .unwrap_or_default(),
            reasoning: non_empty(content.reasoning)
                .or(non_empty(content.reasoning_content))
                .unwrap_or_default(),
            tool_call: content.tool_calls.map_or(Cow::Borrowed(""), |calls| tool_call_text(calls).into()),
            usage: reply.usage.map_or_else(Usage::default, |counts| Usage {
                input: counts.prompt_tokens,
                cached: counts.prompt_tokens_details.and_then(|details| details.cached_tokens),
                output: counts.completion_tokens,
            }),
            finish_reason,
            end: false,
        })
    }
}

pub fn tool_call_text(calls: Vec<ToolCall>) -> String {
    let mut text = String::new();
    for function in calls.into_iter().filter_map(|call| call.function) {
        text.extend(function.name);
        match function.arguments {
            Some(Value::String(fragment)) => text += &fragment,
            Some(whole) => text += &whole.to_string(),
            None => {}
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::message::Message;

    #[test]
    fn a_plain_request_has_only_standard_fields() {
        let messages = [Message::user("Hi")];
        let dialect = Dialect { limit_field: LimitField::MaxCompletionTokens, ..Dialect::default() };
        let ask = Ask { model: "m", messages: &messages, output_tokens: 2, stream: true, dialect: &dialect };
        assert_eq!(
            Chat.body(&ask),
            json!({"model": "m", "max_completion_tokens": 2, "stream": true, "messages": [{"role": "user", "content": "Hi"}]})
        );
        assert_eq!(
            Completions.body(&ask),
            json!({"model": "m", "max_tokens": 2, "stream": true, "prompt": "Hi"})
        );
    }

    #[test]
    fn stream_options_go_only_with_a_stream() {
        let dialect = Dialect { stream_usage: true, ..Dialect::default() };
        let ask = |stream| Ask { model: "m", messages: &[], output_tokens: 2, stream, dialect: &dialect };
        assert_eq!(Chat.body(&ask(true))["stream_options"], json!({"include_usage": true}));
        assert!(Chat.body(&ask(false)).get("stream_options").is_none());
    }

    #[test]
    fn a_tool_call_is_output_once_it_has_a_name_or_arguments() {
        let call = |inner: &str| format!(r#"{{"choices":[{{"delta":{{"tool_calls":[{inner}]}}}}]}}"#);
        assert!(!Reader.parse(&call(r#"{"index":0}"#)).unwrap().has_output());
        assert_eq!(
            Reader.parse(&call(r#"{"function":{"name":"f","arguments":"{"}}"#)).unwrap().tool_call,
            "f{"
        );
    }

    #[test]
    fn an_abort_or_a_flat_error_is_a_failure() {
        for message in
            [r#"{"choices":[{"finish_reason":"abort"}]}"#, r#"{"object":"error","message":"full"}"#]
        {
            assert_eq!(Reader.parse(message).unwrap_err().kind, FaultKind::StreamError);
        }
    }
}
