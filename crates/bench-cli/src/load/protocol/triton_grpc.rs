//! KServe's gRPC API as Triton serves it. Both modes call `ModelStreamInfer`, since the unary call refuses
//! decoupled models; the `stream` input decides whether the answer comes in pieces.

use std::borrow::Cow;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::{HeaderMap, HeaderValue, TE};
use serde_json::Value;
use url::Url;

use super::ask::Ask;
use super::discovery::{Answer, ListResult, ServedModel, Server};
use super::framing::Framing;
use super::headers::bearer;
use super::interface::{Parser, Protocol};
use super::kserve::{
    self, ConfigResponse, IndexRequest, IndexResponse, InferRequest, InferResponse, MetadataResponse,
    ModelName, Parameter, StreamInferResponse, Tensor,
};
use super::triton_model::{self, ACCUMULATE, Configuration, Outputs, Repository};
use super::update::Update;
use crate::data::api::{Dialect, TritonInput, TritonModel};
use crate::data::plan::TargetPlan;
use crate::data::record::{Fault, FaultKind};

pub struct StreamInfer;

impl Protocol for StreamInfer {
    fn route(&self, _: &Ask) -> String {
        kserve::route("ModelStreamInfer")
    }

    fn body(&self, ask: &Ask) -> Value {
        triton_model::body(ask)
    }

    /// As over HTTP, a field becomes a tensor if the model declares it, and otherwise a parameter.
    fn encode(&self, ask: &Ask, body: Value) -> Bytes {
        let (model, ModelName { name, version }) =
            (TritonModel::of(ask.dialect), ModelName::parse(ask.model));
        let mut request =
            InferRequest { model_name: name, model_version: version, ..InferRequest::default() };
        // Without it, an answer that ends with no data ends in silence.
        request.parameters.insert("triton_enable_empty_final_response".into(), parameter(true.into()));
        let Value::Object(mut fields) = triton_model::with_sampling_as_text(body) else {
            return kserve::frame(&request);
        };
        if let Some(Value::Object(parameters)) = fields.shift_remove("parameters") {
            fields.extend(parameters);
        }
        for (name, value) in fields {
            let Some(input) = model.input(&name) else {
                request.parameters.insert(name, parameter(value));
                continue;
            };
            let elements = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
            let shape = model.batched.then_some(1).into_iter().chain([elements.len() as i64]).collect();
            let mut contents = Vec::new();
            elements.iter().for_each(|element| write_element(&input.datatype, element, &mut contents));
            request.inputs.push(Tensor { name, datatype: input.datatype.clone(), shape });
            request.raw_input_contents.push(contents);
        }
        kserve::frame(&request)
    }

    fn headers(&self, _: &Url, key: Option<&HeaderValue>) -> HeaderMap {
        let mut headers = bearer(key);
        headers.insert(TE, HeaderValue::from_static("trailers"));
        headers
    }

    fn framing(&self) -> Framing {
        Framing::Grpc
    }

    fn has_ignore_eos(&self, dialect: &Dialect) -> bool {
        triton_model::has_ignore_eos(dialect)
    }

    fn parser(&self, dialect: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader(triton_model::Reader::new(dialect)))
    }

    /// The scheme of a URL names this API, not its path.
    fn routes(&self) -> &'static [&'static str] {
        &[]
    }

    fn openai_list_result(&self) -> ListResult {
        ListResult::NotHttp1
    }

    fn models<'a>(&'a self, server: &'a dyn Server) -> Answer<'a, Vec<ServedModel>> {
        Box::pin(triton_model::models(GrpcRepository(server)))
    }

    fn identify<'a>(&'a self, server: &'a dyn Server) -> BoxFuture<'a, Option<Vec<ServedModel>>> {
        Box::pin(triton_model::identify(GrpcRepository(server)))
    }

    fn configure<'a>(
        &'a self,
        server: &'a dyn Server,
        plan: &'a mut TargetPlan,
        streaming: bool,
    ) -> Answer<'a, ()> {
        Box::pin(triton_model::configure(GrpcRepository(server), plan, streaming))
    }

    fn wrong_port_advice(&self) -> Option<&'static str> {
        Some(triton_model::PORT_ADVICE)
    }

    fn metrics_port_offset<'a>(&'a self, server: &'a dyn Server) -> BoxFuture<'a, Option<u16>> {
        Box::pin(triton_model::metrics_port_offset(GrpcRepository(server), 1))
    }

    fn metrics_paths(&self) -> &'static [&'static str] {
        &[]
    }
}

struct GrpcRepository<'a>(&'a dyn Server);

impl GrpcRepository<'_> {
    async fn call<T: prost::Message + Default>(&self, method: &str, request: Bytes) -> Result<T, Fault> {
        kserve::only_message(&self.0.call(&kserve::route(method), Some(request)).await?)
    }
}

impl Repository for GrpcRepository<'_> {
    async fn server_name(&self) -> Option<String> {
        // The server's metadata begins as a model's does.
        Some(self.call::<ModelName>("ServerMetadata", kserve::frame(&())).await.ok()?.name)
    }

    async fn index(&self) -> Result<Vec<String>, Fault> {
        let index: IndexResponse =
            self.call("RepositoryIndex", kserve::frame(&IndexRequest { ready: true })).await?;
        Ok(index.models.into_iter().map(|model| model.name).collect())
    }

    async fn configuration(&self, name: &str) -> Result<Option<Configuration>, Fault> {
        let reply: ConfigResponse =
            match self.call("ModelConfig", kserve::frame(&ModelName::parse(name))).await {
                Err(Fault { kind: FaultKind::Http(501), .. }) => return Ok(None),
                reply => reply?,
            };
        let Some(mut config) = reply.config else { return Ok(None) };
        let inputs = config
            .input
            .iter()
            .map(|input| TritonInput { name: input.name.clone(), datatype: input.datatype().into() });
        let model = TritonModel {
            inputs: inputs.collect(),
            batched: config.max_batch_size > 0,
            decoupled: config.model_transaction_policy.is_some_and(|policy| policy.decoupled),
        };
        let accumulate = config.parameters.remove(ACCUMULATE).map(|value| value.string_value);
        Ok(Some(Configuration { model, accumulate }))
    }

    async fn metadata(&self, name: &str) -> Option<Vec<(TritonInput, usize)>> {
        let reply: MetadataResponse =
            self.call("ModelMetadata", kserve::frame(&ModelName::parse(name))).await.ok()?;
        let input = |Tensor { name, datatype, shape }| (TritonInput { name, datatype }, shape.len());
        Some(reply.inputs.into_iter().map(input).collect())
    }
}

fn parameter(value: Value) -> Parameter {
    let none = Parameter::default();
    match value {
        Value::Bool(flag) => Parameter { flag: Some(flag), ..none },
        Value::Number(number) if number.is_i64() => Parameter { integer: number.as_i64(), ..none },
        Value::Number(number) => Parameter { number: number.as_f64(), ..none },
        Value::String(text) => Parameter { text: Some(text), ..none },
        other => Parameter { text: Some(other.to_string()), ..none },
    }
}

/// A value that does not fit the type writes nothing, and Triton then refuses the request by the input's name.
fn write_element(datatype: &str, value: &Value, out: &mut Vec<u8>) {
    match (datatype, value) {
        ("BYTES", Value::String(text)) => {
            out.extend((text.len() as u32).to_le_bytes());
            out.extend(text.as_bytes());
        }
        ("BOOL", Value::Bool(flag)) => out.push((*flag).into()),
        ("FP32", _) => {
            out.extend(value.as_f64().into_iter().flat_map(|number| (number as f32).to_le_bytes()))
        }
        ("FP64", _) => out.extend(value.as_f64().into_iter().flat_map(f64::to_le_bytes)),
        (_, Value::Number(number)) => {
            let Some((bytes, integer)) = integer_bytes(datatype).zip(number.as_i128()) else { return };
            let bits = 8 * bytes;
            let range =
                if datatype.starts_with('U') { 0..1 << bits } else { -(1 << (bits - 1))..1 << (bits - 1) };
            if range.contains(&integer) {
                out.extend(&integer.to_le_bytes()[..bytes]);
            }
        }
        _ => {}
    }
}

fn integer_bytes(datatype: &str) -> Option<usize> {
    match datatype.trim_start_matches('U') {
        "INT8" => Some(1),
        "INT16" => Some(2),
        "INT32" => Some(4),
        "INT64" => Some(8),
        _ => None,
    }
}

fn output<'a>(response: &'a InferResponse, name: &str) -> Option<(&'a Tensor, &'a Vec<u8>)> {
    response.outputs.iter().zip(&response.raw_output_contents).find(|(tensor, _)| tensor.name == name)
}

/// The first element. A model that detokenizes each step alone may send part of a character.
fn text(response: &InferResponse, name: &str) -> Option<Cow<'static, str>> {
    let (length, rest) = output(response, name)?.1.split_first_chunk()?;
    Some(String::from_utf8_lossy(rest.get(..u32::from_le_bytes(*length) as usize)?).into_owned().into())
}

fn count(response: &InferResponse, name: &str) -> Option<u32> {
    let (tensor, contents) = output(response, name)?;
    let bytes = contents.get(..integer_bytes(&tensor.datatype)?)?;
    bytes.iter().rev().fold(0_u64, |count, byte| count << 8 | u64::from(*byte)).try_into().ok()
}

struct Reader(triton_model::Reader);

impl Parser for Reader {
    fn parse<'a>(&mut self, message: &'a str) -> Result<Update<'a>, Fault> {
        self.parse_frame(message.as_bytes())
    }

    fn parse_frame(&mut self, frame: &[u8]) -> Result<Update<'static>, Fault> {
        let reply: StreamInferResponse = kserve::decode(frame)?;
        if !reply.error_message.is_empty() {
            return Err(Fault::new(FaultKind::StreamError, reply.error_message));
        }
        let response = reply.infer_response.unwrap_or_default();
        let update = self.0.update(Outputs {
            text: text(&response, "text_output").unwrap_or_default(),
            input_tokens: count(&response, "num_input_tokens"),
            output_tokens: count(&response, "num_output_tokens"),
            finish_reason: text(&response, "finish_reason"),
        });
        let end =
            response.parameters.get("triton_final_response").is_some_and(|last| last.flag == Some(true));
        Ok(Update { end, ..update })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn values_take_the_declared_type_or_write_nothing() {
        let written = |datatype, value: Value| {
            let mut out = Vec::new();
            write_element(datatype, &value, &mut out);
            out
        };
        assert_eq!(written("BYTES", json!("Hi")), b"\x02\0\0\0Hi");
        assert_eq!(written("INT32", json!(-1)), [255; 4]);
        assert_eq!(written("UINT64", json!(u64::MAX)), [255; 8]);
        assert_eq!(written("FP32", json!(1)), 1_f32.to_le_bytes());
        for (datatype, value) in
            [("INT32", json!(1_u64 << 31)), ("UINT8", json!(-1)), ("INT32", json!(0.5)), ("BOOL", json!(1))]
        {
            assert!(written(datatype, value).is_empty(), "{datatype}");
        }
    }

    #[test]
    fn outputs_are_found_by_name() {
        let tensor = |name: &str, datatype: &str| Tensor {
            name: name.into(),
            datatype: datatype.into(),
            shape: vec![1],
        };
        let response = InferResponse {
            outputs: vec![tensor("num_output_tokens", "UINT32"), tensor("text_output", "BYTES")],
            raw_output_contents: vec![vec![1, 1, 0, 0], b"\x02\0\0\0Hi".into()],
            ..InferResponse::default()
        };
        assert_eq!(count(&response, "num_output_tokens"), Some(257));
        assert_eq!(text(&response, "text_output").as_deref(), Some("Hi"));
        assert_eq!(count(&response, "num_input_tokens"), None);
    }
}
