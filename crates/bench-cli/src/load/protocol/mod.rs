//! Wire protocols. Each is one file that builds a request and reads one message of a reply; none does I/O.

mod anthropic;
#[cfg(test)]
mod capture_tests;
mod cumulative;
mod decoder;
mod framing;
mod headers;
mod json;
pub mod kserve;
mod llamacpp;
mod ollama;
mod openai;
mod responses;
mod sglang;
#[cfg(test)]
pub mod testing;
mod tgi;
mod triton;
mod triton_grpc;

use std::borrow::Cow;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use serde_json::Value;
use url::Url;

use crate::data::api::{Api, Dialect};
use crate::data::record::{Fault, FaultKind};
use crate::load::message::Message;
pub use decoder::Decoder;
pub use framing::{Framing, SIZE_LIMIT};
pub use json::error_text;

/// Stands for the model of a server that names none and needs none.
pub const UNNAMED_MODEL: &str = "unnamed";
/// The finish reason of an answer that reached its limit, whatever the API calls that.
const AT_LIMIT: &str = "length";

impl Api {
    pub fn protocol(self) -> &'static dyn Protocol {
        match self {
            Self::OpenaiChat => &openai::Chat,
            Self::OpenaiCompletions => &openai::Completions,
            Self::OpenaiResponses => &responses::Responses,
            Self::Anthropic => &anthropic::Messages,
            Self::Triton => &triton::Generate,
            Self::TritonGrpc => &triton_grpc::StreamInfer,
            Self::Llamacpp => &llamacpp::Completion,
            Self::Ollama => &ollama::Ollama,
            Self::Tgi => &tgi::Generate,
            Self::Sglang => &sglang::Generate,
        }
    }

    /// Whether a request must name a model. The others' servers hold only one.
    pub fn needs_model(self) -> bool {
        !matches!(self, Self::Llamacpp | Self::Tgi | Self::Sglang)
    }

    pub fn is_triton(self) -> bool {
        matches!(self, Self::Triton | Self::TritonGrpc)
    }
}

/// What one request asks for, in no protocol's terms.
pub struct Ask<'a> {
    pub model: &'a str,
    pub messages: &'a [Message],
    pub output_tokens: u32,
    pub stream: bool,
    pub dialect: &'a Dialect,
}

impl Ask<'_> {
    /// The conversation as one text, for APIs without roles.
    pub fn prompt(&self) -> String {
        Message::joined(self.messages)
    }

    /// Adds the two settings that most APIs name alike.
    fn add_sampling(&self, fields: &mut Value) {
        if let Some(temperature) = self.dialect.temperature {
            fields["temperature"] = temperature.into();
        }
        if self.dialect.ignore_eos {
            fields["ignore_eos"] = true.into();
        }
    }
}

pub trait Protocol: Sync {
    /// The path to post to, below the server's root.
    fn route(&self, ask: &Ask) -> String;
    fn body(&self, ask: &Ask) -> Value;
    /// The bytes of `body`, after `--extra-body` has been merged into it.
    fn encode(&self, _: &Ask, body: Value) -> Bytes {
        body.to_string().into()
    }
    /// What every request to the server at `url` carries, the API key included.
    fn headers(&self, _url: &Url, key: Option<&HeaderValue>) -> HeaderMap {
        headers::bearer(key)
    }
    /// Whether requests are gRPC calls, which need HTTP/2 and carry their status in trailers.
    fn is_grpc(&self) -> bool {
        self.framing() == Framing::Grpc
    }
    /// The lowest output limit that the API allows.
    fn fewest_tokens(&self) -> u32 {
        1
    }
    /// Whether the end of the body is the only end that a stream has.
    fn ends_unmarked(&self) -> bool {
        false
    }
    /// How a streamed reply is cut into messages.
    fn framing(&self) -> Framing {
        Framing::Sse
    }
    fn parser(&self, dialect: &Dialect) -> Box<dyn Parser>;
}

/// Reads the messages of one reply, in order. A reply that is not streamed is a single message.
pub trait Parser: Send {
    fn parse<'a>(&mut self, message: &'a str) -> Result<Update<'a>, Fault>;

    /// The same for a binary framing.
    fn parse_frame(&mut self, frame: &[u8]) -> Result<Update<'static>, Fault> {
        Err(Fault::new(FaultKind::BadResponse, format!("{} bytes came where text was due", frame.len())))
    }
}

/// What one message says. However many kinds of output it holds, it is one chunk.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Update<'a> {
    pub text: Cow<'a, str>,
    pub reasoning: Cow<'a, str>,
    pub tool_call: Cow<'a, str>,
    pub usage: Usage,
    /// After this, a cleanly ended body is a success.
    pub finish_reason: Option<Cow<'a, str>>,
    /// The protocol's own end marker.
    pub end: bool,
}

impl Update<'_> {
    fn end() -> Self {
        Self { end: true, ..Self::default() }
    }

    pub fn has_output(&self) -> bool {
        !(self.text.is_empty() && self.reasoning.is_empty() && self.tool_call.is_empty())
    }
}

/// Gives `at_limit`, the API's word for an answer that reached its limit, the name that all APIs share.
fn finish_reason<'a>(reason: Option<json::Text<'a>>, at_limit: &str) -> Option<Cow<'a, str>> {
    json::non_empty(reason).map(|reason| if reason == at_limit { AT_LIMIT.into() } else { reason })
}

/// The server's running totals; absent means unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The whole prompt, its cached part included.
    pub input: Option<u32>,
    pub cached: Option<u32>,
    pub output: Option<u32>,
}
