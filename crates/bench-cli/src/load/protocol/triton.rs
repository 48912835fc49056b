//! Triton's generate extension, for models with the inputs of TensorRT-LLM's or vLLM's backend.

use std::borrow::Cow;

use bytes::Bytes;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::cumulative::NewText;
use super::json::{self, Text};
use super::{Ask, Dialect, Parser, Protocol, Update, Usage};
use crate::data::api::{TritonInput, TritonModel};
use crate::data::record::{Fault, FaultKind};

/// vLLM's backend takes its settings in this one input, as JSON inside a string.
const SAMPLING: &str = "sampling_parameters";

impl TritonModel {
    pub fn input(&self, name: &str) -> Option<&TritonInput> {
        self.inputs.iter().find(|input| input.name == name)
    }

    /// The declared model; or, where Triton would not tell, TensorRT-LLM's `ensemble`.
    pub fn of(dialect: &Dialect) -> Cow<'_, Self> {
        const ENSEMBLE: [(&str, &str); 7] = [
            ("text_input", "BYTES"),
            ("max_tokens", "INT32"),
            ("stream", "BOOL"),
            ("temperature", "FP32"),
            ("min_tokens", "INT32"),
            ("min_length", "INT32"),
            ("exclude_input_in_output", "BOOL"),
        ];
        let input =
            |(name, datatype): (&str, &str)| TritonInput { name: name.into(), datatype: datatype.into() };
        let assumed =
            || Cow::Owned(Self { inputs: ENSEMBLE.map(input).into(), batched: true, decoupled: true });
        dialect.triton.as_ref().map_or_else(assumed, Cow::Borrowed)
    }
}

pub struct Generate;

impl Protocol for Generate {
    /// The route picks the framing and the `stream` input picks the pieces, so a stream needs both.
    fn route(&self, ask: &Ask) -> String {
        format!("/v2/models/{}/{}", ask.model, if ask.stream { "generate_stream" } else { "generate" })
    }

    /// Optional settings go only to inputs that the model declares: one backend ignores the rest, another fails.
    fn body(&self, ask: &Ask) -> Value {
        let (model, dialect) = (TritonModel::of(ask.dialect), ask.dialect);
        let mut body = json!({});
        let mut offer = |name: &str, value: Option<Value>| {
            if let Some(value) = value.filter(|_| model.input(name).is_some()) {
                body[name] = value;
            }
        };
        let full_length = dialect.ignore_eos.then(|| Value::from(ask.output_tokens));
        offer("stream", Some(ask.stream.into()));
        offer("exclude_input_in_output", Some(true.into()));
        offer("temperature", dialect.temperature.map(Value::from));
        offer("ignore_eos", dialect.ignore_eos.then_some(true.into()));
        offer("min_tokens", full_length.clone());
        offer("min_length", full_length);
        for count in ["return_num_input_tokens", "return_num_output_tokens"] {
            offer(count, dialect.stream_usage.then_some(true.into()));
        }
        offer("return_finish_reason", Some(true.into()));
        if model.input(SAMPLING).is_some() {
            body[SAMPLING] = json!({"max_tokens": ask.output_tokens});
            ask.add_sampling(&mut body[SAMPLING]);
        }
        if model.input(SAMPLING).is_none() || model.input("max_tokens").is_some() {
            body["max_tokens"] = ask.output_tokens.into();
        }
        body["text_input"] = ask.prompt().into();
        body
    }

    fn encode(&self, _: &Ask, body: Value) -> Bytes {
        with_sampling_as_text(body).to_string().into()
    }

    fn ends_unmarked(&self) -> bool {
        true
    }

    fn parser(&self, dialect: &Dialect) -> Box<dyn Parser> {
        Box::new(Reader::new(dialect))
    }
}

/// It stays an object until now, so that `--extra-body` can merge into it.
pub fn with_sampling_as_text(mut body: Value) -> Value {
    if let Some(sampling) = body.get_mut(SAMPLING).filter(|sampling| sampling.is_object()) {
        *sampling = sampling.to_string().into();
    }
    body
}

/// The output tensors of one response, by either way that they came.
#[derive(Default)]
pub struct Outputs<'a> {
    pub text: Cow<'a, str>,
    pub input_tokens: Option<u32>,
    /// Of this response alone.
    pub output_tokens: Option<u32>,
    pub finish_reason: Option<Cow<'a, str>>,
}

pub struct Reader {
    new_text: NewText,
    output_tokens: Option<u32>,
}

impl Reader {
    pub fn new(dialect: &Dialect) -> Self {
        Self { new_text: NewText::new(dialect.cumulative == Some(true)), output_tokens: None }
    }

    pub fn update<'a>(&mut self, outputs: Outputs<'a>) -> Result<Update<'a>, Fault> {
        // vLLM's backend writes Python's `None` until the end.
        let finish_reason = outputs.finish_reason.filter(|reason| !matches!(&**reason, "" | "None"));
        if finish_reason.as_deref() == Some("abort") {
            return Err(Fault::new(FaultKind::StreamError, "the server aborted the request"));
        }
        let counts = [self.output_tokens, outputs.output_tokens];
        self.output_tokens = counts.into_iter().flatten().reduce(u32::saturating_add);
        Ok(Update {
            text: self.new_text.of(outputs.text),
            usage: Usage { input: outputs.input_tokens, cached: None, output: self.output_tokens },
            finish_reason,
            ..Update::default()
        })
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
        self.update(Outputs {
            text: json::text(first(reply.text_output)),
            input_tokens: first(reply.num_input_tokens),
            output_tokens: first(reply.num_output_tokens),
            finish_reason: json::non_empty(first(reply.finish_reason)),
        })
    }
}

#[cfg(test)]
mod tests {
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
            sent(&["text_input", "stream", SAMPLING]),
            json!({"text_input": "Hello", "stream": true, SAMPLING: r#"{"max_tokens":3,"temperature":0.0,"ignore_eos":true}"#})
        );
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
