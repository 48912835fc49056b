//! What the protocols' tests share.

use bytes::Bytes;

use super::ask::Ask;
use super::decoder::Decoder;
use super::reply::Reply;
use crate::data::api::{Api, Dialect};
use crate::data::record::{FaultKind, Outcome};
use crate::load::message::Message;

/// What a request's record keeps of a reply.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    /// The reasoning, and then the rest.
    pub text: String,
    pub chunks: usize,
    pub input: Option<u32>,
    pub cached: Option<u32>,
    pub output: Option<u32>,
    pub finish_reason: Option<String>,
}

impl Answer {
    pub fn of(text: &str, chunks: usize) -> Self {
        Self { text: text.into(), chunks, ..Self::default() }
    }

    pub fn counts(self, input: u32, output: u32) -> Self {
        Self { input: Some(input), ..self.output(output) }
    }

    pub fn output(self, output: u32) -> Self {
        Self { output: Some(output), ..self }
    }

    pub fn cached(self, cached: u32) -> Self {
        Self { cached: Some(cached), ..self }
    }

    pub fn because(self, reason: &str) -> Self {
        Self { finish_reason: Some(reason.into()), ..self }
    }
}

/// A reply recorded from a real server: a file of `fixtures/captures`, whose first line is `ROUTE MODE STATUS`.
pub struct Capture {
    pub route: String,
    pub stream: bool,
    pub status: u16,
    /// Without HTTP's chunking. A gRPC message is one line of hexadecimal digits.
    pub body: String,
}

pub const CAPTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/captures");

pub fn capture(name: &str) -> Capture {
    let text = std::fs::read_to_string(format!("{CAPTURES}/{name}.txt")).unwrap();
    let (head, body) = text.split_once('\n').unwrap();
    let head: Vec<&str> = head.split(' ').collect();
    Capture {
        route: head[0].into(),
        stream: head[1] == "stream",
        status: head[2].parse().unwrap(),
        body: body.into(),
    }
}

pub fn unhex(digits: &str) -> Vec<u8> {
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}

pub fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

pub fn events(messages: &[&str]) -> String {
    messages.iter().map(|message| format!("data: {message}\n\n")).collect()
}

pub fn read(api: Api, stream: bool, body: impl AsRef<[u8]>) -> Result<Answer, FaultKind> {
    read_in(api, &Dialect::default(), stream, body)
}

pub fn read_in(
    api: Api,
    dialect: &Dialect,
    stream: bool,
    body: impl AsRef<[u8]>,
) -> Result<Answer, FaultKind> {
    let (mut decoder, mut reply) = (Decoder::new(api, dialect, stream), Reply::default());
    let ending = decoder
        .feed(body.as_ref(), |update| reply.take(update, 0))
        .and_then(|()| decoder.finish(|update| reply.take(update, 0)));
    reply.conclude(ending.map(|()| Outcome::Ok), 0);
    let record = reply.record;
    let answer = Answer {
        text: reply.reasoning + &reply.text,
        chunks: record.chunks_us.len(),
        input: record.input_tokens,
        cached: record.cached_tokens,
        output: record.output_tokens,
        finish_reason: record.finish_reason,
    };
    record.error.map_or(Ok(answer), |fault| Err(fault.kind))
}

/// The route and body that ask the model `ensemble` for three tokens after "Hello".
pub fn request(api: Api, dialect: &Dialect, stream: bool) -> (String, Bytes) {
    let ask = Ask {
        model: "ensemble",
        messages: &[Message::user("Hello")],
        output_tokens: 3,
        stream,
        dialect,
        constraints: None,
        repeats: Default::default(),
    };
    let protocol = api.protocol();
    (protocol.route(&ask), protocol.encode(&ask, protocol.body(&ask)))
}
