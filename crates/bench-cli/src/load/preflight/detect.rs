//! Works out the API from the server's answers, when neither `--api` nor the URL names it.

use super::discover::{self, ServedModel};
use super::triton;
use crate::data::api::Api;
use crate::data::record::{Fault, FaultKind};
use crate::load::endpoint::Endpoint;

/// Switches `draft` to the API in which the server lists models, and gives the list. OpenAI's comes first, since
/// figures taken through it compare across servers.
pub async fn by_listing(draft: &mut Endpoint) -> Result<Vec<ServedModel>, Fault> {
    *draft = draft.speaking(Api::OpenaiChat);
    let listed = discover::openai_listing(&*draft.transport).await;
    let others: &[Api] = match &listed {
        Ok(models) if models.is_empty() => &[Api::Triton, Api::Ollama, Api::Llamacpp, Api::Tgi, Api::Sglang],
        // What a gRPC port makes of HTTP/1.1.
        Err(Fault { kind: FaultKind::Reset | FaultKind::BadResponse, .. }) => &[Api::TritonGrpc],
        Err(Fault { kind: FaultKind::Http(401), .. }) => &[Api::Anthropic],
        _ => &[],
    };
    for &api in others {
        let other = draft.speaking(api);
        if api.is_triton() && triton::server_name(api, &*other.transport).await.is_none() {
            continue;
        }
        let models = match api {
            Api::Anthropic => discover::openai_listing(&*other.transport).await,
            _ => discover::own_listing(api, &*other.transport).await,
        };
        let models = models.unwrap_or_default();
        if api.is_triton() || !models.is_empty() {
            *draft = other;
            return Ok(models);
        }
    }
    listed
}

/// The APIs worth a probe after one in `tried` met `fault`, or could not be sent for want of a model's name.
pub fn alternatives(tried: Api, fault: Option<&Fault>, model_is_unlisted: bool) -> Vec<Api> {
    const REST: [Api; 8] = [
        Api::OpenaiCompletions,
        Api::OpenaiResponses,
        Api::Anthropic,
        Api::Llamacpp,
        Api::Ollama,
        Api::Triton,
        Api::Sglang,
        Api::Tgi,
    ];
    if tried != Api::OpenaiChat {
        return Vec::new();
    }
    let Some(fault) = fault else { return REST.into_iter().filter(|api| !api.needs_model()).collect() };
    let words = fault.message.to_lowercase();
    match fault.kind {
        // An API that ignores the model's name would hide a wrong one.
        FaultKind::Http(404 | 405) if !model_is_unlisted && !words.contains("model") => REST.into(),
        FaultKind::Http(404 | 405) => vec![Api::OpenaiCompletions],
        // A base model has no chat template.
        _ if words.contains("chat template") => vec![Api::OpenaiCompletions],
        _ => Vec::new(),
    }
}
