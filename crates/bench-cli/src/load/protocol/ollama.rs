//! Ollama's own API: `/api/chat`, or `/api/generate` where the URL names that.

use futures_util::future::BoxFuture;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::ask::Ask;
use super::chat_messages;
use super::discovery::{Answer, ServedModel, Server, entries, page, tokens};
use super::framing::Framing;
use super::given::Gather;
use super::interface::{Accepts, Parser, Protocol};
use super::json::{self, Text, non_empty};
use super::openai_reply::{ToolCall, add_calls};
use super::update::{Update, Usage};
use crate::data::api::Dialect;
use crate::data::record::Fault;
use crate::load::media::Media;
use crate::load::message::Message;

const CHAT: &str = "/api/chat";
const GENERATE: &str = "/api/generate";

pub struct Ollama;

impl Protocol for Ollama {
    fn route(&self, ask: &Ask) -> String {
        if ask.dialect.single_prompt { GENERATE } else { CHAT }.into()
    }

    fn body(&self, ask: &Ask) -> Value {
        let mut body =
            json!({"model": ask.model, "stream": ask.stream, "options": {"num_predict": ask.output_tokens}});
        if let Some(temperature) = ask.dialect.temperature {
            body["options"]["temperature"] = temperature.into();
        }
        if ask.dialect.single_prompt {
            body["prompt"] = ask.prompt().into();
            add_images(&mut body, ask.messages.iter().flat_map(Message::media));
        } else {
            body["messages"] = ask.messages.iter().map(message).collect();
        }
        // The API has no way to demand a call.
        if let Some(tools) = ask.tools().filter(|_| !ask.dialect.single_prompt) {
            body["tools"] = chat_messages::tools(tools);
        }
        if let Some(format) = ask.format() {
            body["format"] = format["schema"].clone();
        }
        body
    }

    fn accepts(&self, dialect: &Dialect) -> Accepts {
        Accepts { tools: !dialect.single_prompt, schema: true, images: true, ..Accepts::default() }
    }

    fn framing(&self) -> Framing {
        Framing::Lines
    }

    fn has_ignore_eos(&self, _: &Dialect) -> bool {
        false
    }

    fn parser(&self, _: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader)
    }

    fn gather(&self) -> Option<Gather> {
        Some(|answer, message| {
            if let Ok(Value::Object(mut reply)) = serde_json::from_str(message)
                && let Some(Value::Object(piece)) = reply.swap_remove("message")
            {
                chat_messages::gather_piece(answer, piece);
            }
        })
    }

    fn routes(&self) -> &'static [&'static str] {
        &[CHAT, GENERATE]
    }

    fn single_prompt_route(&self) -> Option<&'static str> {
        Some(GENERATE)
    }

    fn models<'a>(&'a self, server: &'a dyn Server) -> Answer<'a, Vec<ServedModel>> {
        Box::pin(async move {
            let tags = page(server, "/api/tags").await?;
            // The newest comes first, which may be an embedding model. Most of those are of a BERT family.
            let mut listed: Vec<&Value> = entries(&tags["models"]).collect();
            listed.sort_by_key(|entry| {
                entry["details"]["family"].as_str().is_some_and(|family| family.contains("bert"))
            });
            Ok(listed.into_iter().filter_map(|entry| ServedModel::read(&entry["name"], None)).collect())
        })
    }

    fn loaded_context<'a>(&'a self, server: &'a dyn Server, model: &'a str) -> BoxFuture<'a, Option<u32>> {
        Box::pin(async move {
            let loaded = page(server, "/api/ps").await.ok()?;
            let entry = entries(&loaded["models"]).find(|entry| entry["name"] == model)?;
            tokens(&entry["context_length"])
        })
    }
}

fn message(message: &Message) -> Value {
    let mut json = json!({"role": message.role, "content": message.said()});
    add_images(&mut json, message.media());
    if let Some(call_id) = message.answered_call() {
        json["tool_call_id"] = call_id.into();
    }
    chat_messages::add_calls(
        &mut json,
        message,
        |call| json!({"id": call.id, "function": {"name": call.name, "arguments": chat_messages::arguments(call)}}),
    );
    chat_messages::add_given(&mut json, message);
    json
}

fn add_images<'a>(json: &mut Value, images: impl Iterator<Item = &'a Media>) {
    let images: Vec<String> = images.map(Media::base64).collect();
    if !images.is_empty() {
        json["images"] = images.into();
    }
}

#[derive(Deserialize)]
struct Reply<'a> {
    #[serde(borrow)]
    message: Option<Content<'a>>,
    #[serde(borrow)]
    response: Option<Text<'a>>,
    #[serde(borrow)]
    thinking: Option<Text<'a>>,
    done: Option<bool>,
    #[serde(borrow)]
    done_reason: Option<Text<'a>>,
    prompt_eval_count: Option<u32>,
    eval_count: Option<u32>,
    error: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
struct Content<'a> {
    #[serde(borrow)]
    content: Option<Text<'a>>,
    #[serde(borrow)]
    thinking: Option<Text<'a>>,
    tool_calls: Option<Vec<ToolCall>>,
}

struct Reader;

impl Parser for Reader {
    fn parse<'a>(&mut self, message: &'a str) -> Result<Update<'a>, Fault> {
        let reply: Reply = json::parse(message)?;
        if reply.error.is_some() {
            return Err(json::stream_error(message));
        }
        let content = reply.message.unwrap_or_default();
        let mut update = Update {
            text: json::text(content.content.or(reply.response)),
            reasoning: json::text(content.thinking.or(reply.thinking)),

            usage: Usage { input: reply.prompt_eval_count, output: reply.eval_count, ..Usage::default() },
            finish_reason: non_empty(reply.done_reason),
            end: reply.done == Some(true),
            ..Update::default()
        };
        add_calls(&mut update, content.tool_calls.unwrap_or_default());
        Ok(update)
    }
}
