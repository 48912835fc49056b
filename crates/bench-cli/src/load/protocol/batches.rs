//! Embeddings and rerank, in the shapes of OpenAI, vLLM, Cohere, TEI and Ollama. None of them streams.

use std::collections::BTreeSet;

use http::{HeaderMap, HeaderValue};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use url::Url;

use super::ask::{Ask, UNNAMED_MODEL};
use super::discovery::{Answer, ServedModel, Server, page, tokens};
use super::framing::Framing;
use super::interface::{ModelField, Parser, Protocol};
use super::json;
use super::update::{Update, Usage};
use super::{ollama, openai};
use crate::data::api::{Api, Dialect};
use crate::data::record::{Fault, FaultKind};
use crate::load::message::Message;

/// The APIs differ only in names.
pub struct Batches {
    routes: &'static [&'static str],
    /// The field of the inputs or documents.
    texts: &'static str,
    /// The first message is a query.
    ranks: bool,
    family: Family,
}

#[derive(PartialEq)]
enum Family {
    OpenAi,
    Ollama,
    Tei,
}

const fn embeddings(routes: &'static [&'static str], texts: &'static str, family: Family) -> Batches {
    Batches { routes, texts, ranks: false, family }
}

const fn rerank(routes: &'static [&'static str], texts: &'static str, family: Family) -> Batches {
    Batches { routes, texts, ranks: true, family }
}

pub static OPENAI_EMBEDDINGS: Batches = embeddings(&["/v1/embeddings"], "input", Family::OpenAi);
pub static OLLAMA_EMBEDDINGS: Batches = embeddings(&["/api/embed"], "input", Family::Ollama);
pub static TEI_EMBEDDINGS: Batches = embeddings(&["/embed"], "inputs", Family::Tei);
pub static RERANK: Batches = rerank(&["/v1/rerank"], "documents", Family::OpenAi);
pub static COHERE_RERANK: Batches = rerank(&["/v2/rerank"], "documents", Family::OpenAi);
pub static TEI_RERANK: Batches = rerank(&["/rerank"], "texts", Family::Tei);

impl Protocol for Batches {
    fn route(&self, _: &Ask) -> String {
        self.routes[0].into()
    }

    fn body(&self, ask: &Ask) -> Value {
        let (mut body, mut texts) = (json!({}), ask.messages.iter().map(Message::said));
        if self.family != Family::Tei && ask.model != UNNAMED_MODEL {
            body["model"] = ask.model.into();
        }
        if self.ranks {
            body["query"] = texts.next().into();
        }
        body[self.texts] = texts.collect();
        body
    }

    fn headers(&self, url: &Url, key: Option<&HeaderValue>) -> HeaderMap {
        openai::headers(url, key)
    }

    fn model_field(&self) -> ModelField {
        match self.family {
            Family::OpenAi => ModelField::Optional,
            Family::Ollama => ModelField::Required,
            Family::Tei => ModelField::Absent,
        }
    }

    fn framing(&self) -> Framing {
        Framing::Whole
    }

    fn parser(&self, _: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader)
    }

    fn routes(&self) -> &'static [&'static str] {
        self.routes
    }

    fn strip_route<'a>(&self, path: &'a str) -> Option<(&'a str, bool)> {
        match self.routes[0] {
            "/v1/embeddings" => Some((path.strip_suffix("/embeddings")?, true)),
            // Only what stands before `/rerank` tells its three shapes apart.
            route => Some((path.strip_suffix(route)?, false)),
        }
    }

    /// vLLM and Infinity serve Jina's shape at TEI's route.
    fn shares_route_with(&self) -> Option<Api> {
        (self.ranks && self.family == Family::Tei).then_some(Api::Rerank)
    }

    fn models<'a>(&'a self, server: &'a dyn Server) -> Answer<'a, Vec<ServedModel>> {
        Box::pin(async move {
            match self.family {
                Family::OpenAi => Ok(Vec::new()),
                // That list has the embedding models last.
                Family::Ollama => Ok(ollama::Ollama.models(server).await?.into_iter().rev().collect()),
                Family::Tei => {
                    let info = page(server, "/info").await?;
                    Ok(ServedModel::read(&info["model_id"], tokens(&info["max_input_length"]))
                        .into_iter()
                        .collect())
                }
            }
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reply<'a> {
    #[serde(borrow, alias = "embeddings", alias = "results")]
    data: Vec<&'a RawValue>,
    usage: Value,
    /// Cohere's place for the counts.
    meta: Value,
    /// SiliconFlow's.
    tokens: Value,
    prompt_eval_count: Value,
    error: Option<IgnoredAny>,
}

impl Reply<'_> {
    /// What was read comes before what is billed.
    fn input_tokens(&self) -> Option<u32> {
        let places = [&self.usage, &self.meta["tokens"], &self.tokens, &self.meta["billed_units"]];
        places.into_iter().find_map(input_tokens).or(count(&self.prompt_eval_count))
    }
}

fn input_tokens(counts: &Value) -> Option<u32> {
    ["prompt_tokens", "input_tokens", "total_tokens"].into_iter().find_map(|name| count(&counts[name]))
}

/// Servers fill a count that they lack with 0, and Cohere writes its own with a fraction.
fn count(number: &Value) -> Option<u32> {
    json::Count::deserialize(number).ok()?.get().filter(|count| *count > 0)
}

#[derive(Deserialize)]
struct Item<'a> {
    index: Option<usize>,
    #[serde(borrow)]
    embedding: Option<&'a RawValue>,
    #[serde(alias = "relevance_score")]
    score: Option<f64>,
    /// SGLang counts each pair apart.
    #[serde(default)]
    meta_info: Value,
}

struct Reader;

impl Parser for Reader {
    fn parse<'a>(&mut self, message: &'a str) -> Result<Update<'a>, Fault> {
        let is_bare_list = message.trim_ascii_start().starts_with('[');
        let reply = if is_bare_list {
            Reply { data: json::parse(message)?, ..Reply::default() }
        } else {
            json::parse(message)?
        };
        if reply.error.is_some() {
            return Err(json::stream_error(message));
        }
        let (mut answered, mut sum_of_results) = (BTreeSet::new(), Some(0_u32));
        for (place, result) in reply.data.iter().enumerate() {
            let item = Some(result.get()).filter(|json| json.starts_with('{'));
            let item = item.and_then(|json| serde_json::from_str::<Item>(json).ok());
            let tokens = item.as_ref().and_then(|item| input_tokens(&item.meta_info));
            sum_of_results = sum_of_results.zip(tokens).map(|(sum, tokens)| sum.saturating_add(tokens));
            let (index, has_value) = match item {
                Some(item) => (
                    item.index.unwrap_or(place),
                    item.score.is_some() || item.embedding.is_some_and(is_vector),
                ),
                None => (place, is_vector(result)),
            };
            let problem = match (has_value, answered.insert(index)) {
                (true, true) => continue,
                (false, _) => "has no vector or score, or one that is not a number",
                (true, false) => "came twice",
            };
            return Err(Fault::new(
                FaultKind::BadResponse,
                format!("the result for input {index} {problem}"),
            ));
        }
        let counted = reply.input_tokens();
        Ok(Update {
            results: Some(answered.len() as u32),
            last_result: answered.last().map(|index| *index as u64),
            usage: Usage { input: counted.or(sum_of_results), ..Usage::default() },
            counts_by_result: counted.is_none(),
            ..Update::end()
        })
    }
}

/// Numbers or base64. Converting millions of numbers would hold up other replies, and servers write NaN as `null`.
fn is_vector(json: &RawValue) -> bool {
    let json = json.get().as_bytes();
    match json.first() {
        Some(b'"') => json.len() > 2,
        Some(b'[') => json.iter().any(u8::is_ascii_digit) && memchr::memchr2(b'n', b'"', json).is_none(),
        _ => false,
    }
}
