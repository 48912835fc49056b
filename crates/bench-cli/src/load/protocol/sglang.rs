//! SGLang's own API.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::cumulative::NewText;
use super::json::{self, Text, non_empty};
use super::{Ask, Dialect, Parser, Protocol, Update, Usage};
use crate::data::record::{Fault, FaultKind};

pub struct Generate;

impl Protocol for Generate {
    fn route(&self, _: &Ask) -> String {
        "/generate".into()
    }

    fn body(&self, ask: &Ask) -> Value {
        let mut sampling = json!({"max_new_tokens": ask.output_tokens});
        ask.add_sampling(&mut sampling);
        json!({"stream": ask.stream, "sampling_params": sampling, "text": ask.prompt()})
    }

    fn parser(&self, dialect: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader(NewText::new(dialect.cumulative.unwrap_or(true))))
    }
}

#[derive(Deserialize)]
struct Reply<'a> {
    #[serde(borrow)]
    text: Option<Text<'a>>,
    #[serde(borrow)]
    meta_info: Option<Meta<'a>>,
    error: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
struct Meta<'a> {
    prompt_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    cached_tokens: Option<u32>,
    #[serde(borrow)]
    finish_reason: Option<Finish<'a>>,
}

#[derive(Default, Deserialize)]
struct Finish<'a> {
    #[serde(borrow, rename = "type")]
    kind: Option<Text<'a>>,
    message: Option<String>,
}

struct Reader(NewText);

impl Parser for Reader {
    fn parse<'a>(&mut self, message: &'a str) -> Result<Update<'a>, Fault> {
        if json::is_done(message) {
            return Ok(Update::end());
        }
        let reply: Reply = json::parse(message)?;
        if reply.error.is_some() {
            return Err(json::stream_error(message));
        }
        let meta = reply.meta_info.unwrap_or_default();
        let finish = meta.finish_reason.unwrap_or_default();
        let finish_reason = non_empty(finish.kind);
        if finish_reason.as_deref() == Some("abort") {
            let words = finish.message.as_deref().unwrap_or("the server aborted the request");
            return Err(Fault::new(FaultKind::StreamError, words));
        }
        Ok(Update {
            text: self.0.of(json::text(reply.text)),
            usage: Usage {
                input: meta.prompt_tokens,
                cached: meta.cached_tokens,
                output: meta.completion_tokens,
            },
            finish_reason,
            ..Update::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::data::api::{Api, Dialect};
    use crate::data::record::FaultKind;
    use crate::load::protocol::testing::{Answer, events, read, read_in};

    fn stream(second_text: &str, finish: &str) -> String {
        let second = format!(
            r#"{{"text":"{second_text}","meta_info":{{"prompt_tokens":5,"completion_tokens":2,"cached_tokens":4,"finish_reason":{finish}}}}}"#
        );
        events(&[
            r#"{"text":" a","meta_info":{"completion_tokens":1,"finish_reason":null}}"#,
            &second,
            "[DONE]",
        ])
    }

    #[test]
    fn cumulative_and_incremental_streams_give_the_same_answer() {
        let (finish, expected) =
            (r#"{"type":"length"}"#, Answer::of(" a a", 2).counts(5, 2).cached(4).because("length"));
        assert_eq!(read(Api::Sglang, true, stream(" a a", finish)), Ok(expected.clone()));
        let incremental = Dialect { cumulative: Some(false), ..Dialect::default() };
        assert_eq!(read_in(Api::Sglang, &incremental, true, stream(" a", finish)), Ok(expected));
    }

    #[test]
    fn an_abort_is_a_failure_though_done_follows() {
        let abort = r#"{"type":"abort","message":"The request queue is full.","status_code":503}"#;
        assert_eq!(read(Api::Sglang, true, stream(" a", abort)), Err(FaultKind::StreamError));
    }
}
