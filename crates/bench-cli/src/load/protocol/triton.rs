//! Triton's generate extension, for models with the inputs of TensorRT-LLM's pipeline, its LLM API model, or
//! vLLM's backend.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::ask::Ask;
use super::discovery::{Answer, ServedModel, Server, entries, page};
use super::interface::{Parser, Protocol};
use super::json::{self, Text};
use super::metrics::{Quantity, Series};
use super::triton_model::{
    self, ACCUMULATE, Configuration, Outputs, Reader, Repository, with_sampling_as_text,
};
use super::update::Update;
use crate::data::api::{Dialect, TritonInput, TritonModel};
use crate::data::plan::TargetPlan;
use crate::data::record::Fault;

const MODELS: &str = "/v2/models/";
const STREAM: &str = "/generate_stream";
const WHOLE: &str = "/generate";

pub struct Generate;

impl Protocol for Generate {
    /// The route picks the framing and the `stream` input picks the pieces, so a stream needs both.
    fn route(&self, ask: &Ask) -> String {
        format!("{MODELS}{}{}", ask.model, if ask.stream { STREAM } else { WHOLE })
    }

    fn body(&self, ask: &Ask) -> Value {
        triton_model::body(ask)
    }

    fn encode(&self, _: &Ask, body: Value) -> Bytes {
        with_sampling_as_text(body).to_string().into()
    }

    fn ends_unmarked(&self) -> bool {
        true
    }

    fn has_ignore_eos(&self, dialect: &Dialect) -> bool {
        triton_model::has_ignore_eos(dialect)
    }

    fn parser(&self, dialect: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader::new(dialect))
    }

    /// None is fixed, since each holds a model's name.
    fn routes(&self) -> &'static [&'static str] {
        &[]
    }

    fn strip_route<'a>(&self, path: &'a str) -> Option<(&'a str, bool)> {
        Some((path.split_once(MODELS)?.0, false))
    }

    fn model_in_path<'a>(&self, path: &'a str) -> Option<&'a str> {
        let (_, rest) = path.split_once(MODELS)?;
        Some(rest.strip_suffix(STREAM).or(rest.strip_suffix(WHOLE)).unwrap_or(rest))
    }

    /// Triton's OpenAI frontend lists the parts of a pipeline too.
    fn model_rank(&self, name: &str) -> Option<usize> {
        triton_model::rank(name)
    }

    fn models<'a>(&'a self, server: &'a dyn Server) -> Answer<'a, Vec<ServedModel>> {
        Box::pin(triton_model::models(HttpRepository(server)))
    }

    fn identify<'a>(&'a self, server: &'a dyn Server) -> BoxFuture<'a, Option<Vec<ServedModel>>> {
        Box::pin(triton_model::identify(HttpRepository(server)))
    }

    fn configure<'a>(
        &'a self,
        server: &'a dyn Server,
        plan: &'a mut TargetPlan,
        streaming: bool,
    ) -> Answer<'a, ()> {
        Box::pin(triton_model::configure(HttpRepository(server), plan, streaming))
    }

    fn wrong_port_advice(&self) -> Option<&'static str> {
        Some(triton_model::PORT_ADVICE)
    }

    fn metrics_port_offset<'a>(&'a self, server: &'a dyn Server) -> BoxFuture<'a, Option<u16>> {
        Box::pin(triton_model::metrics_port_offset(HttpRepository(server), 2))
    }

    fn quantity(&self, series: &Series) -> Option<Quantity> {
        triton_model::quantity(series)
    }
}

struct HttpRepository<'a>(&'a dyn Server);

impl Repository for HttpRepository<'_> {
    async fn server_name(&self) -> Option<String> {
        Some(page(self.0, "/v2").await.ok()?["name"].as_str()?.to_owned())
    }

    async fn index(&self) -> Result<Vec<String>, Fault> {
        let body = self.0.call("/v2/repository/index", Some(r#"{"ready":true}"#.into())).await?;
        let index: Value = serde_json::from_slice(&body).unwrap_or_default();
        Ok(entries(&index).filter_map(|model| Some(model["name"].as_str()?.to_owned())).collect())
    }

    async fn configuration(&self, name: &str) -> Result<Option<Configuration>, Fault> {
        let config = page(self.0, &format!("{MODELS}{name}/config")).await?;
        let input = |input: &Value| {
            let datatype = input["data_type"]
                .as_str()
                .unwrap_or_default()
                .replace("TYPE_", "")
                .replace("STRING", "BYTES");
            Some(TritonInput { name: input["name"].as_str()?.into(), datatype })
        };
        let model = TritonModel {
            inputs: entries(&config["input"]).filter_map(input).collect(),
            batched: config["max_batch_size"].as_u64() > Some(0),
            decoupled: config["model_transaction_policy"]["decoupled"] == true,
        };
        let accumulate = config["parameters"][ACCUMULATE]["string_value"].as_str().map(str::to_owned);
        Ok((!model.inputs.is_empty()).then_some(Configuration { model, accumulate }))
    }

    async fn metadata(&self, name: &str) -> Option<Vec<(TritonInput, usize)>> {
        let metadata = page(self.0, &format!("{MODELS}{name}")).await.ok()?;
        let input = |input: &Value| {
            let (name, datatype) = (input["name"].as_str()?.into(), input["datatype"].as_str()?.into());
            Some((TritonInput { name, datatype }, entries(&input["shape"]).count()))
        };
        Some(entries(&metadata["inputs"]).filter_map(input).collect())
    }
}

#[derive(Deserialize)]
struct Reply<'a> {
    #[serde(borrow)]
    text_output: Option<Tensor<Text<'a>>>,
    num_input_tokens: Option<Tensor<u32>>,
    num_output_tokens: Option<Tensor<u32>>,
    #[serde(borrow)]
    finish_reason: Option<Tensor<Text<'a>>>,
    error: Option<IgnoredAny>,
}

/// Triton writes a tensor of one element as that element.
#[derive(Deserialize)]
#[serde(untagged)]
enum Tensor<T> {
    One(T),
    Many(Vec<T>),
}

fn first<T>(tensor: Option<Tensor<T>>) -> Option<T> {
    match tensor? {
        Tensor::One(element) => Some(element),
        Tensor::Many(elements) => elements.into_iter().next(),
    }
}

impl Parser for Reader {
    fn parse<'a>(&mut self, message: &'a str) -> Result<Update<'a>, Fault> {
        let reply: Reply = json::parse(message)?;
        if reply.error.is_some() {
            return Err(json::stream_error(message));
        }
        Ok(self.update(Outputs {
            text: json::text(first(reply.text_output)),
            input_tokens: first(reply.num_input_tokens),
            output_tokens: first(reply.num_output_tokens),
            finish_reason: json::non_empty(first(reply.finish_reason)),
        }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::data::api::Api;
    use crate::load::protocol::testing::{Answer, events, read, read_in, request};

    fn sent(inputs: &[&str]) -> Value {
        let inputs = inputs
            .iter()
            .map(|name| TritonInput { name: name.to_string(), datatype: String::new() })
            .collect();
        let triton = Some(TritonModel { inputs, ..TritonModel::default() });
        let dialect = Dialect { temperature: Some(0.0), ignore_eos: true, triton, ..Dialect::default() };
        serde_json::from_slice(&request(Api::Triton, &dialect, true).1).unwrap()
    }

    #[test]
    fn each_backend_gets_the_inputs_that_it_declares() {
        assert_eq!(
            sent(&["text_input", "max_tokens", "stream", "min_length", "exclude_input_in_output"]),
            json!({"text_input": "Hello", "max_tokens": 3, "stream": true, "min_length": 3, "exclude_input_in_output": true})
        );
        assert_eq!(
            sent(&["text_input", "stream", "sampling_parameters"]),
            json!({"text_input": "Hello", "stream": true, "sampling_parameters": r#"{"max_tokens":3,"temperature":0.0,"ignore_eos":true}"#})
        );
    }

    #[test]
    fn the_llm_api_model_gets_its_own_names() {
        let expected = json!({"text_input": "Hello", "streaming": true, "sampling_param_max_tokens": 3,
            "sampling_param_temperature": 0.0, "sampling_param_exclude_input_from_output": true});
        let inputs: Vec<&str> = expected.as_object().unwrap().keys().map(String::as_str).collect();
        assert_eq!(sent(&inputs), expected);
    }

    #[test]
    fn the_counts_of_each_event_add_up() {
        let stream = events(&[
            r#"{"text_output":" a b","num_input_tokens":7,"num_output_tokens":2,"finish_reason":"None"}"#,
            r#"{"text_output":[],"num_output_tokens":[1],"finish_reason":"None"}"#,
            r#"{"text_output":["€"],"num_input_tokens":7,"num_output_tokens":1,"finish_reason":"length"}"#,
        ]);
        assert_eq!(
            read(Api::Triton, true, stream),
            Ok(Answer::of(" a b€", 2).counts(7, 4).because("length"))
        );
    }

    #[test]
    fn accumulated_text_counts_once() {
        let dialect = Dialect { cumulative: Some(true), ..Dialect::default() };
        let stream = events(&[r#"{"text_output":"a"}"#, r#"{"text_output":"a b"}"#]);
        assert_eq!(read_in(Api::Triton, &dialect, true, stream), Ok(Answer::of("a b", 2)));
    }
}
