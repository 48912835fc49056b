//! All that the rest of llmbench may ask of a protocol. Most methods have a default that suits most APIs.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue};
use serde_json::Value;
use url::Url;

use super::ask::Ask;
use super::discovery::{Answer, ListResult, ServedModel, Server};
use super::framing::Framing;
use super::given::Gather;
use super::headers;
use super::metrics::{METRICS_PATH, Quantity, Series};
use super::update::Update;
use crate::data::api::{Api, Dialect, LimitField};
use crate::data::plan::TargetPlan;
use crate::data::record::{Fault, FaultKind};

/// A hosted service, and the variables in which its clients look for a key and for another server.
#[derive(Clone, Copy)]
pub struct Vendor {
    pub host: &'static str,
    pub key_variable: &'static str,
    pub base_url_variable: &'static str,
}

/// Whether a request names a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelField {
    Required,
    /// Only a server that routes between several models reads it.
    Optional,
    Absent,
}

/// What a request can carry besides text.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accepts {
    pub tools: bool,
    pub schema: bool,
    pub images: bool,
    pub audio: bool,
    /// Images or audio by URL.
    pub links: bool,
}

pub trait Protocol: Sync {
    // Requests and replies.

    /// The path to post to, below the server's root.
    fn route(&self, ask: &Ask) -> String;

    fn body(&self, ask: &Ask) -> Value;

    /// The bytes of `body`, after `--extra-body` has been merged into it.
    fn encode(&self, _: &Ask, body: Value) -> Bytes {
        body.to_string().into()
    }

    /// Where the body is not JSON.
    fn content_type(&self) -> Option<&'static str> {
        None
    }

    fn accepts(&self, _: &Dialect) -> Accepts {
        Accepts::default()
    }

    /// What every request to the server at `url` carries, the API key included.
    fn headers(&self, _url: &Url, key: Option<&HeaderValue>) -> HeaderMap {
        headers::bearer(key)
    }

    /// Whose key the API's own clients send.
    fn vendor(&self) -> Vendor {
        Vendor {
            host: "api.openai.com",
            key_variable: "OPENAI_API_KEY",
            base_url_variable: "OPENAI_BASE_URL",
        }
    }

    fn model_field(&self) -> ModelField {
        ModelField::Required
    }

    /// The lowest output limit that the API allows.
    fn fewest_tokens(&self) -> u32 {
        1
    }

    /// Whether the API's servers can be told to go on past the model's end token.
    fn has_ignore_eos(&self, _: &Dialect) -> bool {
        true
    }

    /// How many answers a request asks for, given the user's `--extra-body`.
    fn choices(&self, extra_body: &Value) -> u64 {
        extra_body["n"].as_u64().unwrap_or(1).max(1)
    }

    /// Another name for the output limit, for servers that refuse or ignore the usual one.
    fn other_limit_field(&self) -> Option<LimitField> {
        None
    }

    /// How a streamed reply is cut into messages.
    fn framing(&self) -> Framing {
        Framing::Sse
    }

    /// Whether requests are gRPC calls, which need HTTP/2 and carry their status in trailers.
    fn is_grpc(&self) -> bool {
        self.framing() == Framing::Grpc
    }

    /// Whether the end of the body is the only end that a stream has.
    fn ends_unmarked(&self) -> bool {
        false
    }

    fn parser(&self, dialect: &Dialect) -> Box<dyn Parser>;

    /// In an API that has conversations, what keeps an answer in the form in which `body` sends it back.
    fn gather(&self) -> Option<Gather> {
        None
    }

    // Recognising the API in a URL.

    /// The whole routes that a user may give as the URL. Gateways may put another name in place of `/v1`.
    fn routes(&self) -> &'static [&'static str];

    /// If `path` ends in one of this API's routes: what stands before it, and whether that takes the place of `/v1`.
    fn strip_route<'a>(&self, path: &'a str) -> Option<(&'a str, bool)> {
        self.routes().iter().find_map(|route| match route.strip_prefix("/v1") {
            Some(ending) => Some((path.strip_suffix(ending)?, true)),
            None => Some((path.strip_suffix(route)?, false)),
        })
    }

    /// The route for one text, in an API that also has one for conversations.
    fn single_prompt_route(&self) -> Option<&'static str> {
        None
    }

    /// The model that a URL's path names, still percent-encoded.
    fn model_in_path<'a>(&self, _path: &'a str) -> Option<&'a str> {
        None
    }

    /// The host of a service that is known to speak this API.
    fn host(&self) -> Option<&'static str> {
        None
    }

    // Asking the server.

    /// The models on a page that only servers of this API have.
    fn models<'a>(&'a self, _: &'a dyn Server) -> Answer<'a, Vec<ServedModel>> {
        Box::pin(async { Ok(Vec::new()) })
    }

    /// Sorts the models that this API's servers are usually called through before the others, the lowest first.
    fn model_rank(&self, _name: &str) -> Option<usize> {
        None
    }

    /// How a server that has only this API answers a request for OpenAI's model list.
    fn openai_list_result(&self) -> ListResult {
        ListResult::Empty
    }

    /// The server's models, if its pages show that it speaks this API.
    fn identify<'a>(&'a self, server: &'a dyn Server) -> BoxFuture<'a, Option<Vec<ServedModel>>> {
        Box::pin(async move { self.models(server).await.ok().filter(|models| !models.is_empty()) })
    }

    /// An API of the same servers with the same replies, for a model that has no chat template.
    fn fallback(&self) -> Option<Api> {
        None
    }

    /// An API of other servers that has the same route, and another request.
    fn shares_route_with(&self) -> Option<Api> {
        None
    }

    /// Learns what decides the form of requests and replies, where the API leaves that to the server.
    fn configure<'a>(&'a self, _: &'a dyn Server, _: &'a mut TargetPlan, _streaming: bool) -> Answer<'a, ()> {
        Box::pin(async { Ok(()) })
    }

    /// The context length, from a server that settles it only when it loads the model.
    fn loaded_context<'a>(&'a self, _: &'a dyn Server, _model: &'a str) -> BoxFuture<'a, Option<u32>> {
        Box::pin(async { None })
    }

    /// What to tell a user whose server answers in another protocol altogether.
    fn wrong_port_advice(&self) -> Option<&'static str> {
        None
    }

    // The server's metrics.

    /// Where the server's own port may have a Prometheus page. trtllm-serve has JSON at the first.
    fn metrics_paths(&self) -> &'static [&'static str] {
        &[METRICS_PATH, "/prometheus/metrics", "/engine_metrics"]
    }

    /// How far above the server's own port its metrics are, if it has a port for them.
    fn metrics_port_offset<'a>(&'a self, _: &'a dyn Server) -> BoxFuture<'a, Option<u16>> {
        Box::pin(async { None })
    }

    /// What a series of this API's servers measures. A page is read with the names of every protocol, since
    /// most servers speak several.
    fn quantity(&self, _: &Series) -> Option<Quantity> {
        None
    }
}

/// Reads the messages of one reply, in order. A reply that is not streamed is a single message.
pub trait Parser: Send {
    fn parse<'a>(&mut self, message: &'a str) -> Result<Update<'a>, Fault>;

    /// The same for a binary framing.
    fn parse_frame(&mut self, frame: &[u8]) -> Result<Update<'static>, Fault> {
        Err(Fault::new(FaultKind::BadResponse, format!("{} bytes came where text was due", frame.len())))
    }
}
