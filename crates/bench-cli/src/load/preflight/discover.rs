//! Asks a server what it serves, in the words of its API.

use serde_json::Value;

use super::{Needs, triton};
use crate::data::api::Api;
use crate::data::record::{Fault, FaultKind};
use crate::load::endpoint::Endpoint;
use crate::load::transport::{self, Transport};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServedModel {
    pub name: String,
    pub context_tokens: Option<u32>,
    pub simulated: bool,
}

impl ServedModel {
    /// Ollama lists a model with a tag that requests may leave out.
    pub fn answers_to(&self, name: &str) -> bool {
        self.name == name || self.name.strip_suffix(":latest") == Some(name)
    }

    fn read(name: &Value, context_tokens: Option<u32>) -> Option<Self> {
        Some(Self { name: name.as_str()?.to_owned(), context_tokens, simulated: false })
    }
}

/// The models that the server lists. Not every server has a list: that is an empty one, not a fault.
pub async fn models(endpoint: &Endpoint) -> Result<Vec<ServedModel>, Fault> {
    let (api, transport) = (endpoint.plan.api, &*endpoint.transport);
    let mut own = own_listing(api, transport).await?;
    if api == Api::TritonGrpc {
        return Ok(own);
    }
    match openai_listing(transport).await {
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

/// OpenAI's list, whose shape Anthropic's shares.
pub async fn openai_listing(transport: &dyn Transport) -> Result<Vec<ServedModel>, Fault> {
    const CONTEXT: [&str; 5] =
        ["/max_model_len", "/meta/n_ctx", "/context_length", "/context_window", "/max_input_tokens"];
    let model = |entry: &Value| {
        let context_tokens = CONTEXT.iter().find_map(|pointer| tokens(entry.pointer(pointer)?));
        let simulated = entry["owned_by"] == "llmbench-simulated";
        Some(ServedModel { simulated, ..ServedModel::read(&entry["id"], context_tokens)? })
    };
    let mut models: Vec<ServedModel> =
        entries(&page(transport, "/v1/models").await?["data"]).filter_map(model).collect();
    // Triton's OpenAI frontend lists the parts of a pipeline too.
    models.sort_by_key(|model| triton::rank(&model.name));
    Ok(models)
}

/// From the page that only a server of this API has.
pub async fn own_listing(api: Api, transport: &dyn Transport) -> Result<Vec<ServedModel>, Fault> {
    let only_model = match api {
        Api::OpenaiChat | Api::OpenaiCompletions | Api::OpenaiResponses | Api::Anthropic => None,
        Api::Triton | Api::TritonGrpc => return triton::models(api, transport).await,
        Api::Ollama => {
            let tags = page(transport, "/api/tags").await?;
            return Ok(entries(&tags["models"])
                .filter_map(|entry| ServedModel::read(&entry["name"], None))
                .collect());
        }
        Api::Llamacpp => {
            let props = page(transport, "/props").await?;
            let name = props.get("model_alias").unwrap_or(&props["model_path"]);
            // A router of several models has no context of its own, and lists them in OpenAI's way.
            ServedModel::read(name, tokens(&props["default_generation_settings"]["n_ctx"]))
                .filter(|_| props["role"] != "router")
        }
        Api::Tgi => {
            let info = page(transport, "/info").await?;
            ServedModel::read(&info["model_id"], tokens(&info["max_total_tokens"]))
        }
        Api::Sglang => ServedModel::read(&sglang_page(transport, "model_info").await?["model_path"], None),
    };
    Ok(only_model.into_iter().collect())
}

/// Learns what decides the form of requests and replies, where the API leaves that to the server.
pub async fn dialect(endpoint: &mut Endpoint, needs: Needs) -> Result<(), Fault> {
    match endpoint.plan.api {
        Api::Triton | Api::TritonGrpc => triton::describe(endpoint, needs).await?,
        Api::Sglang => {
            let info = sglang_page(&*endpoint.transport, "server_info").await.unwrap_or_default();
            endpoint.plan.dialect.cumulative =
                info["incremental_streaming_output"].as_bool().map(|deltas| !deltas);
        }
        _ => {}
    }
    Ok(())
}

/// Ollama settles a model's context when it loads it.
pub async fn after_first_use(endpoint: &mut Endpoint) {
    if endpoint.plan.api == Api::Ollama
        && let Ok(loaded) = page(&*endpoint.transport, "/api/ps").await
        && let Some(model) = entries(&loaded["models"]).find(|model| model["name"] == *endpoint.plan.model)
    {
        endpoint.plan.context_tokens = tokens(&model["context_length"]);
    }
}

/// Older releases have `get_` before the name.
async fn sglang_page(transport: &dyn Transport, name: &str) -> Result<Value, Fault> {
    match page(transport, &format!("/{name}")).await? {
        Value::Null => page(transport, &format!("/get_{name}")).await,
        found => Ok(found),
    }
}

/// A page of JSON; `null` if the server has none there.
pub async fn page(transport: &dyn Transport, route: &str) -> Result<Value, Fault> {
    Ok(if_served(transport::get(transport, route).await)?
        .and_then(|body| serde_json::from_slice(&body).ok())
        .unwrap_or_default())
}

/// `None` for the statuses by which servers say that they have no such thing.
pub fn if_served<T>(answer: Result<T, Fault>) -> Result<Option<T>, Fault> {
    match answer {
        Err(Fault { kind: FaultKind::Http(400 | 404 | 405 | 500 | 501), .. }) => Ok(None),
        other => other.map(Some),
    }
}

pub fn entries(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn tokens(count: &Value) -> Option<u32> {
    count.as_u64()?.try_into().ok().filter(|tokens| *tokens > 0)
}
