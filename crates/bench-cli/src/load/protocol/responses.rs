//! OpenAI's Responses API.

use http::{HeaderMap, HeaderValue};
use serde_json::{Value, json};
use url::Url;

use super::ask::Ask;
use super::discovery::{Answer, Server, openai_models};
use super::given::{self, Gather};
use super::interface::{Accepts, Parser, Protocol};
use super::responses_reply::{self, Reader};
use super::{chat_messages, openai};
use crate::data::api::Dialect;
use crate::data::plan::TargetPlan;
use crate::data::server_notes::Software;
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
        Box::new(Reader::default())
    }

    fn gather(&self) -> Option<Gather> {
        Some(responses_reply::gather)
    }

    /// SGLang's request has no `ignore_eos`, and drops one without a word, so no probe can tell.
    fn configure<'a>(&'a self, server: &'a dyn Server, plan: &'a mut TargetPlan, _: bool) -> Answer<'a, ()> {
        Box::pin(async move {
            let models = openai_models(server).await.unwrap_or_default();
            plan.dialect.lacks_ignore_eos =
                models.iter().any(|model| model.software == Some(Software::Sglang));
            Ok(())
        })
    }

    fn has_ignore_eos(&self, dialect: &Dialect) -> bool {
        !dialect.lacks_ignore_eos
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
    let own = said.into_iter().chain(calls).collect();
    match message.given() {
        Some(Value::Array(items)) => given::with_own_calls(items, own, "function_call"),
        _ => own,
    }
}
