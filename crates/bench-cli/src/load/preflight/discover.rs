//! Asks a server what it serves, through its protocol.

use bytes::Bytes;
use futures_util::future::BoxFuture;

use crate::data::api::{Api, Task};
use crate::data::record::Fault;
use crate::load::endpoint::Endpoint;
use crate::load::protocol::{self, ServedModel, Server};
use crate::load::transport;

/// Lets a protocol call an endpoint's server.
pub struct Calls<'a>(pub &'a Endpoint);

impl Server for Calls<'_> {
    fn call<'a>(&'a self, route: &'a str, body: Option<Bytes>) -> BoxFuture<'a, Result<Vec<u8>, Fault>> {
        Box::pin(transport::call(&*self.0.transport, self.0.plan.dialect.route(route), body))
    }
}

/// The models that the server lists. Not every server has a list: that is an empty one, not a fault.
pub async fn models(endpoint: &Endpoint) -> Result<Vec<ServedModel>, Fault> {
    let protocol = endpoint.plan.api.protocol();
    let mut own = protocol.models(&Calls(endpoint)).await?;
    if protocol.is_grpc() {
        return Ok(own);
    }
    match openai_listing(endpoint).await {
        listed if own.is_empty() => return listed,
        // Where a server has both lists, OpenAI's may say more.
        Ok(listed) => {
            for fuller in listed {
                if let Some(model) = own.iter_mut().find(|model| model.name == fuller.name) {
                    *model = ServedModel {
                        context_tokens: model.context_tokens.or(fuller.context_tokens),
                        ..fuller
                    };
                }
            }
        }
        Err(_) => {}
    }
    Ok(own)
}

/// Servers of any API may have this list, so every protocol has a say in its order.
pub async fn openai_listing(endpoint: &Endpoint) -> Result<Vec<ServedModel>, Fault> {
    let mut models = protocol::openai_models(&Calls(endpoint)).await?;
    models.sort_by_key(|model| {
        Api::all().find_map(|api| api.protocol().model_rank(&model.name)).unwrap_or(usize::MAX)
    });
    Ok(models)
}

/// Lists mix in models for other tasks, and tell them apart only by name.
pub fn task_by_name(model: &ServedModel) -> Option<Task> {
    const WORDS: [(&[&str], Option<Task>); 4] = [
        (&["rerank"], Some(Task::Rerank)),
        (&["embed", "minilm", "bge-"], Some(Task::Embed)),
        (&["whisper", "transcribe"], Some(Task::Transcribe)),
        (&["tts", "moderation", "dall-e"], None),
    ];
    let name = model.name.to_lowercase();
    let known = WORDS.iter().find(|(words, _)| words.iter().any(|word| name.contains(word)));
    known.map_or(Some(Task::Generate), |(_, task)| *task)
}

pub async fn configure(endpoint: &mut Endpoint, streaming: bool) -> Result<(), Fault> {
    let (protocol, mut plan) = (endpoint.plan.api.protocol(), endpoint.plan.clone());
    protocol.configure(&Calls(endpoint), &mut plan, streaming).await?;
    let by_user = endpoint.extra_body.as_ref().is_some_and(|extra| extra["ignore_eos"] == true);
    plan.dialect.lacks_ignore_eos = !protocol.has_ignore_eos(&plan.dialect) && !by_user;
    endpoint.plan = plan;
    Ok(())
}

pub async fn after_first_use(endpoint: &mut Endpoint) {
    let loaded = endpoint.plan.api.protocol().loaded_context(&Calls(endpoint), &endpoint.plan.model).await;
    endpoint.plan.context_tokens = loaded.or(endpoint.plan.context_tokens);
}
