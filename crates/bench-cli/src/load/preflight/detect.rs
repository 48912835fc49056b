//! Works out the API from the server's answers, when neither `--api` nor the URL names it.

use super::discover::{self, Calls};
use crate::data::api::Api;
use crate::data::record::{Fault, FaultKind};
use crate::load::endpoint::Endpoint;
use crate::load::protocol::{ListResult, ModelField, ServedModel};

/// Switches `draft` to the API in which the server lists models, and gives the list. OpenAI's comes first, since
/// figures taken through it compare across servers.
pub async fn by_listing(draft: &mut Endpoint) -> Result<Vec<ServedModel>, Fault> {
    *draft = draft.speaking(Api::default());
    let listed = discover::openai_listing(draft).await;
    let result = match &listed {
        Ok(models) if models.is_empty() => ListResult::Empty,
        Err(Fault { kind: FaultKind::Reset | FaultKind::BadResponse, .. }) => ListResult::NotHttp1,
        Err(Fault { kind: FaultKind::Http(401), .. }) => ListResult::Unauthorized,
        _ => return listed,
    };
    for api in Api::generating() {
        if api.protocol().openai_list_result() != result {
            continue;
        }
        let other = draft.speaking(api);
        let identified = api.protocol().identify(&Calls(&other)).await;
        if let Some(models) = identified {
            *draft = other;
            return Ok(models);
        }
    }
    listed
}

/// The APIs worth a probe after one in `tried` met `fault`, or could not be sent for want of a model's name.
pub fn alternatives(tried: Api, fault: Option<&Fault>, model_is_unlisted: bool) -> Vec<Api> {
    if tried != Api::default() {
        return Vec::new();
    }
    let others = Api::generating().filter(|api| *api != tried && !api.protocol().is_grpc());
    let Some(fault) = fault else {
        return others.filter(|api| api.protocol().model_field() != ModelField::Required).collect();
    };
    let (words, fallback) = (fault.message.to_lowercase(), tried.protocol().fallback().into_iter());
    match fault.kind {
        // An API that ignores the model's name would hide a wrong one.
        FaultKind::Http(404 | 405) if !model_is_unlisted && !words.contains("model") => others.collect(),
        FaultKind::Http(404 | 405) => fallback.collect(),
        // A base model has no chat template.
        _ if words.contains("chat template") => fallback.collect(),
        _ => Vec::new(),
    }
}
