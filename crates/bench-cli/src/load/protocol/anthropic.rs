//! Anthropic's Messages API.

use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use url::Url;

use super::anthropic_messages;
use super::ask::Ask;
use super::discovery::{ListResult, ServedModel, Server, openai_models};
use super::finish::finish_reason;
use super::given::Gather;
use super::headers::bearer;
use super::interface::{Accepts, Parser, Protocol, Vendor};
use super::json::{self, Text, non_empty};
use super::update::{CallPiece, Update, Usage};
use crate::data::api::Dialect;
use crate::data::record::Fault;
use crate::load::constraints::{ToolChoice, Tools};

const ROUTE: &str = "/v1/messages";
const HOST: &str = "api.anthropic.com";

pub struct Messages;

impl Protocol for Messages {
    fn route(&self, _: &Ask) -> String {
        ROUTE.into()
    }

    fn body(&self, ask: &Ask) -> Value {
        let mut body = json!({"model": ask.model, "max_tokens": ask.output_tokens, "stream": ask.stream});
        ask.add_sampling(&mut body);
        anthropic_messages::add(&mut body, ask.messages);
        if let Some(tools) = ask.tools() {
            add_tools(&mut body, tools);
        }
        anthropic_messages::mark_for_cache(&mut body, ask);
        if let Some(format) = ask.format() {
            body["output_config"]["format"] = json!({"type": "json_schema", "schema": format["schema"]});
        }
        body
    }

    fn accepts(&self, _: &Dialect) -> Accepts {
        Accepts { tools: true, schema: true, images: true, audio: false, links: true }
    }

    fn headers(&self, url: &Url, key: Option<&HeaderValue>) -> HeaderMap {
        // Servers that imitate this API may know only the bearer; Anthropic takes that for another kind of key.
        let mut headers = bearer(key.filter(|_| url.host_str() != Some(HOST)));
        headers.insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
        if let Some(key) = key {
            headers.insert("x-api-key", key.clone());
        }
        headers
    }

    /// vLLM and SGLang drop the field here, and Anthropic rejects it.
    fn has_ignore_eos(&self, _: &Dialect) -> bool {
        false
    }

    fn parser(&self, _: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader::default())
    }

    fn gather(&self) -> Option<Gather> {
        Some(anthropic_messages::gather)
    }

    fn routes(&self) -> &'static [&'static str] {
        &[ROUTE]
    }

    fn host(&self) -> Option<&'static str> {
        Some(HOST)
    }

    fn vendor(&self) -> Vendor {
        Vendor { host: HOST, key_variable: "ANTHROPIC_API_KEY", base_url_variable: "ANTHROPIC_BASE_URL" }
    }

    /// The list is there, but wants the key in this API's header.
    fn openai_list_result(&self) -> ListResult {
        ListResult::Unauthorized
    }

    fn identify<'a>(&'a self, server: &'a dyn Server) -> BoxFuture<'a, Option<Vec<ServedModel>>> {
        Box::pin(async move { openai_models(server).await.ok().filter(|models| !models.is_empty()) })
    }
}

fn add_tools(body: &mut Value, tools: &Tools) {
    let tool = |function: &Value| {
        let mut tool = function.clone();
        let schema = tool.as_object_mut().and_then(|fields| fields.shift_remove("parameters"));
        tool["input_schema"] = schema.unwrap_or(json!({"type": "object"}));
        tool
    };
    body["tools"] = tools.functions.iter().map(tool).collect();
    body["tool_choice"] = match &tools.choice {
        None => return,
        Some(ToolChoice::None) => json!({"type": "none"}),
        Some(ToolChoice::Auto) => json!({"type": "auto"}),
        Some(ToolChoice::Required) => json!({"type": "any"}),
        Some(ToolChoice::Named(name)) => json!({"type": "tool", "name": name}),
    };
}

/// An event of a stream, or a whole message.
#[derive(Deserialize)]
struct Reply<'a> {
    #[serde(borrow, rename = "type")]
    kind: Option<Text<'a>>,
    #[serde(borrow)]
    delta: Option<Block<'a>>,
    #[serde(borrow)]
    content_block: Option<Block<'a>>,
    #[serde(borrow)]
    content: Option<Vec<Block<'a>>>,
    #[serde(borrow)]
    stop_reason: Option<Text<'a>>,
    index: Option<u32>,
    message: Option<Start>,
    usage: Option<Counts>,
    error: Option<IgnoredAny>,
}

/// A block of content, or a change to one or to the message.
#[derive(Deserialize)]
struct Block<'a> {
    #[serde(borrow, rename = "type")]
    kind: Option<Text<'a>>,
    #[serde(borrow)]
    text: Option<Text<'a>>,
    #[serde(borrow)]
    thinking: Option<Text<'a>>,
    #[serde(borrow)]
    partial_json: Option<Text<'a>>,
    /// Of a tool.
    #[serde(borrow)]
    name: Option<Text<'a>>,
    id: Option<String>,
    input: Option<serde_json::Map<String, Value>>,
    #[serde(borrow)]
    stop_reason: Option<Text<'a>>,
}

#[derive(Deserialize)]
struct Start {
    usage: Option<Counts>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Counts {
    /// Leaves out what the two cache counts hold.
    input_tokens: Option<u32>,
    cache_creation_input_tokens: Option<u32>,
    cache_read_input_tokens: Option<u32>,
    output_tokens: Option<u32>,
    output_tokens_details: Option<OutputDetails>,
}

#[derive(Clone, Copy, Deserialize)]
struct OutputDetails {
    thinking_tokens: Option<u32>,
}

/// Keeps the input counts, since a later event may replace some of them and leave out the rest.
#[derive(Default)]
struct Reader {
    new: Option<u32>,
    written: Option<u32>,
    cached: Option<u32>,
    /// The current block calls a tool that the server runs itself, so no result is owed for it.
    is_servers_call: bool,
}

impl Reader {
    fn usage(&mut self, counts: Counts) -> Usage {
        self.new = counts.input_tokens.or(self.new);
        self.written = counts.cache_creation_input_tokens.or(self.written);
        self.cached = counts.cache_read_input_tokens.or(self.cached);
        let input = [self.new, self.written, self.cached].into_iter().flatten().reduce(u32::saturating_add);
        let reasoning = counts.output_tokens_details.and_then(|details| details.thinking_tokens);
        Usage { input, cached: self.cached, output: counts.output_tokens, reasoning }
    }
}

impl Parser for Reader {
    fn parse<'a>(&mut self, message: &'a str) -> Result<Update<'a>, Fault> {
        if json::is_done(message) {
            return Ok(Update::end());
        }
        let reply: Reply = json::parse(message)?;
        let kind = json::text(reply.kind);
        if reply.error.is_some() || kind == "error" {
            return Err(json::stream_error(message));
        }
        // The opening event's output count is provisional.
        let opening = reply.message.and_then(|start| start.usage);
        let counts = reply.usage.or(opening.map(|counts| Counts { output_tokens: None, ..counts }));
        let mut update = Update {
            usage: counts.map(|counts| self.usage(counts)).unwrap_or_default(),
            end: kind == "message_stop",
            ..Update::default()
        };
        let mut stop_reason = reply.stop_reason;
        for block in reply.content.into_iter().flatten().chain(reply.content_block).chain(reply.delta) {
            let kind = json::text(block.kind);
            if !kind.is_empty() && !kind.ends_with("_delta") {
                self.is_servers_call = kind.ends_with("_tool_use");
            }
            update.text += json::text(block.text);
            update.reasoning += json::text(block.thinking);
            let whole =
                block.input.filter(|input| !input.is_empty()).map(|input| Value::Object(input).to_string());
            let (name, arguments) =
                (json::text(block.name), whole.or(non_empty(block.partial_json).map(Into::into)));
            if self.is_servers_call {
                update.tool_call.to_mut().extend([&*name, arguments.as_deref().unwrap_or_default()]);
            } else if !name.is_empty() || arguments.is_some() {
                let (id, arguments) = (block.id.unwrap_or_default(), arguments.unwrap_or_default());
                update.add_call(CallPiece {
                    index: reply.index,
                    id,
                    name: name.into(),
                    arguments,
                    ..CallPiece::default()
                });
            }
            stop_reason = block.stop_reason.or(stop_reason);
        }
        update.finish_reason = finish_reason(stop_reason, "max_tokens");
        Ok(update)
    }
}

#[cfg(test)]
mod tests {
    use crate::data::api::Api;
    use crate::data::record::FaultKind;
    use crate::load::protocol::testing::{Answer, events, read};

    const START: &str = r#"{"type":"message_start","message":{"content":[],"usage":{"input_tokens":2,"cache_creation_input_tokens":10,"cache_read_input_tokens":30,"output_tokens":1}}}"#;

    #[test]
    fn thinking_and_tool_calls_are_output_and_pings_and_signatures_are_not() {
        let stream = events(&[
            START,
            r#"{"type":"ping"}"#,
            r#"{"type":"content_block_delta","delta":{"type":"thinking_delta","thinking":"hm"}}"#,
            r#"{"type":"content_block_delta","delta":{"type":"signature_delta","signature":"c2ln"}}"#,
            r#"{"type":"content_block_start","content_block":{"type":"tool_use","name":"f","input":{}}}"#,
            r#"{"type":"content_block_delta","delta":{"type":"input_json_delta","partial_json":"{}"}}"#,
            r#"{"type":"message_delta","delta":{"stop_reason":"tool_use"},"usage":{"input_tokens":3,"output_tokens":9}}"#,
            r#"{"type":"message_stop"}"#,
        ]);
        let expected = Answer::of("hmf{}", 3).counts(43, 9).cached(30).because("tool_use");
        assert_eq!(read(Api::Anthropic, true, stream), Ok(expected));
    }

    #[test]
    fn a_whole_message_joins_its_blocks() {
        let reply = r#"{"type":"message","content":[{"type":"text","text":"a"},{"type":"text","text":"b"}],"stop_reason":"max_tokens","usage":{"input_tokens":5,"output_tokens":2}}"#;
        assert_eq!(
            read(Api::Anthropic, false, reply),
            Ok(Answer::of("ab", 1).counts(5, 2).because("length"))
        );
    }

    #[test]
    fn overload_after_status_200_is_a_failure() {
        let error = r#"{"type":"error","error":{"type":"overloaded_error","message":"busy"}}"#;
        assert_eq!(read(Api::Anthropic, true, events(&[START, error])), Err(FaultKind::StreamError));
    }
}
