//! SGLang's own API.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::ask::Ask;
use super::cumulative::NewText;
use super::discovery::{Answer, ServedModel, Server, page};
use super::interface::{ModelField, Parser, Protocol};
use super::json::{self, Text, non_empty};
use super::metrics::{Quantity, Series};
use super::origin::Origin;
use super::update::{Update, Usage};
use crate::data::api::Dialect;
use crate::data::plan::TargetPlan;
use crate::data::record::{Fault, FaultKind};

const ROUTE: &str = "/generate";

pub struct Generate;

impl Protocol for Generate {
    fn route(&self, _: &Ask) -> String {
        ROUTE.into()
    }

    fn body(&self, ask: &Ask) -> Value {
        let mut sampling = json!({"max_new_tokens": ask.output_tokens});
        ask.add_sampling(&mut sampling);
        json!({"stream": ask.stream, "sampling_params": sampling, "text": ask.prompt()})
    }

    fn parser(&self, dialect: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader(NewText::new(dialect.cumulative.unwrap_or(true))))
    }

    fn routes(&self) -> &'static [&'static str] {
        &[ROUTE]
    }

    fn model_field(&self) -> ModelField {
        ModelField::Absent
    }

    fn models<'a>(&'a self, server: &'a dyn Server) -> Answer<'a, Vec<ServedModel>> {
        Box::pin(async move {
            let info = info_page(server, "model_info").await?;
            Ok(ServedModel::read(&info["model_path"], None).into_iter().collect())
        })
    }

    fn configure<'a>(&'a self, server: &'a dyn Server, plan: &'a mut TargetPlan, _: bool) -> Answer<'a, ()> {
        Box::pin(async move {
            let info = info_page(server, "server_info").await.unwrap_or_default();
            plan.dialect.cumulative = info["incremental_streaming_output"].as_bool().map(|deltas| !deltas);
            Ok(())
        })
    }

    fn quantity(&self, series: &Series) -> Option<Quantity> {
        Some(match series.name_after("sglang")? {
            "prompt_tokens_total" => Quantity::PromptTokens,
            "cached_tokens_total" => Quantity::CachedTokens,
            "uncached_prompt_tokens_histogram_sum" => Quantity::UncachedTokens,
            "spec_verify_calls_total" => Quantity::Verifications,
            "generation_tokens_total" => Quantity::OutputTokens,
            "num_requests_total" => Quantity::EndedRequests,
            // The scheduler's series for one priority repeats part of its total.
            _ if series.label("priority").is_some_and(|priority| !priority.is_empty()) => return None,
            // A request is in one of these at a time. `num_decode_host_receive_queue_reqs` is part of the last.
            "num_queue_reqs"
            | "num_grammar_queue_reqs"
            | "num_prefill_bootstrap_queue_reqs"
            | "num_prefill_prealloc_queue_reqs"
            | "num_prefill_inflight_queue_reqs"
            | "num_decode_prealloc_queue_reqs"
            | "num_decode_transfer_queue_reqs" => Quantity::Queued,
            "num_running_reqs" => Quantity::Running,
            "token_usage" => Quantity::KvUse,
            "spec_accept_rate" => Quantity::AcceptRate,
            "spec_accept_length" => Quantity::AcceptLength,
            "num_retracted_requests_total" => Quantity::Preemptions,
            _ => return None,
        })
    }
}

/// Older releases have `get_` before the name.
pub(super) async fn info_page(server: &dyn Server, name: &str) -> Result<Value, Fault> {
    match page(server, &format!("/{name}")).await? {
        Value::Null => page(server, &format!("/get_{name}")).await,
        found => Ok(found),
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
    reasoning_tokens: Option<u32>,
    dp_rank: Option<u32>,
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
                reasoning: meta.reasoning_tokens,
            },
            origin: meta.dp_rank.map(Origin::of_rank),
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
