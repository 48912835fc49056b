//! OpenAI's chat completions and completions, whose one shape of reply `openai_reply.rs` reads.

use http::{HeaderMap, HeaderValue};
use serde_json::{Value, json};
use url::Url;

use super::ask::Ask;
use super::chat_messages;
use super::given::Gather;
use super::headers::bearer;
use super::interface::{Accepts, Parser, Protocol};
use super::metrics::{Quantity, Series};
use super::openai_metrics;
use super::openai_reply::Reader;
use crate::data::api::{Api, Dialect, LimitField};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
/// In an Azure URL, the name after this stands for the model.
const DEPLOYMENTS: &str = "/openai/deployments/";

pub struct Chat;
pub struct Completions;

impl Protocol for Chat {
    fn route(&self, _: &Ask) -> String {
        CHAT.into()
    }

    fn body(&self, ask: &Ask) -> Value {
        let messages = ask.messages.iter().map(chat_messages::message).collect();
        let mut body = body(ask, "messages", messages, ask.dialect.limit_field.name());
        if let Some(tools) = ask.tools() {
            body["tools"] = chat_messages::tools(tools);
            if let Some(choice) = &tools.choice {
                let named = |name: &str| json!({"type": "function", "function": {"name": name}});
                body["tool_choice"] = chat_messages::tool_choice(choice, named);
            }
        }
        body
    }

    fn accepts(&self, _: &Dialect) -> Accepts {
        Accepts { tools: true, schema: true, images: true, audio: true, links: true }
    }

    fn headers(&self, url: &Url, key: Option<&HeaderValue>) -> HeaderMap {
        headers(url, key)
    }

    fn parser(&self, _: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader::of_chat())
    }

    fn gather(&self) -> Option<Gather> {
        Some(chat_messages::gather)
    }

    fn routes(&self) -> &'static [&'static str] {
        &[CHAT]
    }

    fn model_in_path<'a>(&self, path: &'a str) -> Option<&'a str> {
        path.split_once(DEPLOYMENTS)?.1.split('/').next()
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

    /// vLLM and llama.cpp take a schema here too.
    fn accepts(&self, _: &Dialect) -> Accepts {
        Accepts { schema: true, ..Accepts::default() }
    }

    fn headers(&self, url: &Url, key: Option<&HeaderValue>) -> HeaderMap {
        headers(url, key)
    }

    fn parser(&self, _: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader::default())
    }

    fn routes(&self) -> &'static [&'static str] {
        &[COMPLETIONS]
    }
}

/// Azure takes a key in `api-key`, and a token of Entra ID as the bearer. Which of the two the user has is unknown.
pub fn headers(url: &Url, key: Option<&HeaderValue>) -> HeaderMap {
    const HOSTS: [&str; 4] = [".azure.com", ".azure.us", ".azure.cn", ".azure-api.net"];
    let is_azure = url.path().contains(DEPLOYMENTS)
        || url.query_pairs().any(|(name, _)| name == "api-version")
        || url.host_str().is_some_and(|host| HOSTS.iter().any(|ending| host.ends_with(ending)));
    let mut headers = bearer(key);
    if let Some(key) = key.filter(|_| is_azure) {
        headers.insert("api-key", key.clone());
    }
    headers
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
    if ask.dialect.asks_for_workers {
        body["nvext"]["extra_fields"] = json!(["worker_id", "timing"]);
    }
    if let Some(format) = ask.format() {
        body["response_format"] = json!({"type": "json_schema", "json_schema": format});
    }
    body[input_field] = input;
    body
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::message::Message;

    #[test]
    fn a_plain_request_has_only_standard_fields() {
        let messages = [Message::user("Hi")];
        let dialect = Dialect { limit_field: LimitField::MaxCompletionTokens, ..Dialect::default() };
        let ask = Ask {
            model: "m",
            messages: &messages,
            output_tokens: 2,
            stream: true,
            dialect: &dialect,
            constraints: None,
            repeats: Default::default(),
        };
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
        let ask = |stream| Ask {
            model: "m",
            messages: &[],
            output_tokens: 2,
            stream,
            dialect: &dialect,
            constraints: None,
            repeats: Default::default(),
        };
        assert_eq!(Chat.body(&ask(true))["stream_options"], json!({"include_usage": true}));
        assert!(Chat.body(&ask(false)).get("stream_options").is_none());
    }
}
