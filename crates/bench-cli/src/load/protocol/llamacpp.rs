//! llama.cpp's own completion API.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::ask::{Ask, UNNAMED_MODEL};
use super::discovery::{Answer, ServedModel, Server, page, tokens};
use super::finish::finish_reason;
use super::interface::{Accepts, ModelField, Parser, Protocol};
use super::json::{self, Text};
use super::metrics::{Quantity, Series};
use super::update::{Update, Usage};
use crate::data::api::Dialect;
use crate::data::record::Fault;

const ROUTE: &str = "/completion";

pub struct Completion;

impl Protocol for Completion {
    fn route(&self, _: &Ask) -> String {
        ROUTE.into()
    }

    fn body(&self, ask: &Ask) -> Value {
        let mut body = json!({"n_predict": ask.output_tokens, "stream": ask.stream});
        if ask.model != UNNAMED_MODEL {
            body["model"] = ask.model.into();
        }
        ask.add_sampling(&mut body);
        if let Some(format) = ask.format() {
            body["json_schema"] = format["schema"].clone();
        }
        body["prompt"] = ask.prompt().into();
        body
    }

    fn accepts(&self, _: &Dialect) -> Accepts {
        Accepts { schema: true, ..Accepts::default() }
    }

    fn parser(&self, _: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader)
    }

    fn routes(&self) -> &'static [&'static str] {
        &[ROUTE]
    }

    fn model_field(&self) -> ModelField {
        ModelField::Optional
    }

    fn models<'a>(&'a self, server: &'a dyn Server) -> Answer<'a, Vec<ServedModel>> {
        Box::pin(async move {
            let props = page(server, "/props").await?;
            let name = props.get("model_alias").unwrap_or(&props["model_path"]);
            let model = ServedModel::read(name, tokens(&props["default_generation_settings"]["n_ctx"]));
            // A router of several models has no context of its own, and lists them in OpenAI's way.
            Ok(model.filter(|_| props["role"] != "router").into_iter().collect())
        })
    }

    fn quantity(&self, series: &Series) -> Option<Quantity> {
        Some(match series.name_after("llamacpp")? {
            "requests_deferred" => Quantity::Queued,
            "requests_processing" => Quantity::Running,
            "kv_cache_usage_ratio" => Quantity::KvUse,
            "prompt_tokens_cached_total" => Quantity::CachedTokens,
            "prompt_tokens_total" => Quantity::UncachedTokens,
            name => return Quantity::of_speculation(name),
        })
    }
}

#[derive(Deserialize)]
struct Reply<'a> {
    #[serde(borrow)]
    content: Option<Text<'a>>,
    stop: Option<bool>,
    #[serde(borrow)]
    stop_type: Option<Text<'a>>,
    tokens_predicted: Option<u32>,
    tokens_evaluated: Option<u32>,
    timings: Option<Timings>,
    error: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
struct Timings {
    /// The cache hit. `tokens_cached` is not: it is the slot's length at the end.
    cache_n: Option<u32>,
    prompt_n: Option<u32>,
    predicted_n: Option<u32>,
}

struct Reader;

impl Parser for Reader {
    fn parse<'a>(&mut self, message: &'a str) -> Result<Update<'a>, Fault> {
        let reply: Reply = json::parse(message)?;
        if reply.error.is_some() {
            return Err(json::stream_error(message));
        }
        let (timings, end) = (reply.timings.unwrap_or_default(), reply.stop == Some(true));
        let timed_input = timings.prompt_n.map(|new| new.saturating_add(timings.cache_n.unwrap_or(0)));
        Ok(Update {
            text: json::text(reply.content),
            usage: Usage {
                input: reply.tokens_evaluated.or(timed_input),
                cached: timings.cache_n,
                output: reply.tokens_predicted.or(timings.predicted_n),
                reasoning: None,
            },
            finish_reason: finish_reason(reply.stop_type.filter(|_| end), "limit"),
            end,
            ..Update::default()
        })
    }
}
