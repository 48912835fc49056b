//! What protocols share for asking a server about itself.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde_json::Value;

use crate::data::record::{Fault, FaultKind};
use crate::data::server_notes::Software;

/// OpenAI's list of models, whose shape Anthropic's shares, and which most servers have whatever else they speak.
pub const MODEL_LIST: &str = "/v1/models";

pub type Answer<'a, T> = BoxFuture<'a, Result<T, Fault>>;

/// A server, for calls off the timed path.
pub trait Server: Sync {
    /// The whole body of the reply to a POST, or without `body` to a GET.
    fn call<'a>(&'a self, route: &'a str, body: Option<Bytes>) -> Answer<'a, Vec<u8>>;
}

/// How a request for `MODEL_LIST` can fail to name a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListResult {
    Empty,
    /// The port does not speak HTTP/1.1.
    NotHttp1,
    Unauthorized,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServedModel {
    pub name: String,
    pub context_tokens: Option<u32>,
    pub simulated: bool,
    pub software: Option<Software>,
}

impl ServedModel {
    /// Ollama lists a model with a tag that requests may leave out.
    pub fn answers_to(&self, name: &str) -> bool {
        self.name == name || self.name.strip_suffix(":latest") == Some(name)
    }

    pub(super) fn read(name: &Value, context_tokens: Option<u32>) -> Option<Self> {
        Some(Self { name: name.as_str()?.to_owned(), context_tokens, ..Self::default() })
    }
}

pub async fn openai_models(server: &dyn Server) -> Result<Vec<ServedModel>, Fault> {
    let list = page(server, MODEL_LIST).await?;
    const CONTEXT: [&str; 5] =
        ["/max_model_len", "/meta/n_ctx", "/context_length", "/context_window", "/max_input_tokens"];
    let model = |entry: &Value| {
        let context_tokens = CONTEXT.iter().find_map(|pointer| tokens(entry.pointer(pointer)?));
        let simulated = entry["owned_by"] == "llmbench-simulated";
        let software = entry["owned_by"].as_str().and_then(Software::from_owner);
        Some(ServedModel { simulated, software, ..ServedModel::read(&entry["id"], context_tokens)? })
    };
    Ok(entries(&list["data"]).filter_map(model).collect())
}

/// A page of JSON; `null` if the server has none there.
pub async fn page(server: &dyn Server, route: &str) -> Result<Value, Fault> {
    Ok(if_served(server.call(route, None).await)?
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

pub fn tokens(count: &Value) -> Option<u32> {
    count.as_u64()?.try_into().ok().filter(|tokens| *tokens > 0)
}
