//! The messages of KServe's gRPC service that llmbench uses, with only the fields that it uses. They are written
//! out so that building needs no `protoc`; the tags are those of Triton's `grpc_service.proto`.

use std::collections::BTreeMap;

use prost::Message;

use super::framing::Frames;
pub use super::framing::frame;
use crate::data::record::{Fault, FaultKind};

pub fn route(method: &str) -> String {
    format!("/inference.GRPCInferenceService/{method}")
}

pub fn decode<T: Message + Default>(message: &[u8]) -> Result<T, Fault> {
    T::decode(message).map_err(|error| Fault::new(FaultKind::BadResponse, error.to_string()))
}

/// The one message in the body of a unary call's reply.
pub fn only_message<T: Message + Default>(body: &[u8]) -> Result<T, Fault> {
    let mut found = Err(Fault::new(FaultKind::BadResponse, "the reply holds no gRPC message"));
    Frames::default().feed(body, |message| {
        found = decode(message);
        Ok(false)
    })?;
    found
}

/// Also serves as the request for a model's configuration or metadata.
#[derive(Clone, PartialEq, Message)]
pub struct ModelName {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub version: String,
}

impl ModelName {
    /// A version is named as in Triton's URLs: `NAME/versions/2`.
    pub fn parse(model: &str) -> Self {
        let (name, version) = model.rsplit_once("/versions/").unwrap_or((model, ""));
        Self { name: name.into(), version: version.into() }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct InferRequest {
    #[prost(string, tag = "1")]
    pub model_name: String,
    #[prost(string, tag = "2")]
    pub model_version: String,
    #[prost(btree_map = "string, message", tag = "4")]
    pub parameters: BTreeMap<String, Parameter>,
    #[prost(message, repeated, tag = "5")]
    pub inputs: Vec<Tensor>,
    /// In the order of `inputs`.
    #[prost(bytes = "vec", repeated, tag = "7")]
    pub raw_input_contents: Vec<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Tensor {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub datatype: String,
    #[prost(int64, repeated, tag = "3")]
    pub shape: Vec<i64>,
}

/// At most one field is set.
#[derive(Clone, PartialEq, Message)]
pub struct Parameter {
    #[prost(bool, optional, tag = "1")]
    pub flag: Option<bool>,
    #[prost(int64, optional, tag = "2")]
    pub integer: Option<i64>,
    #[prost(string, optional, tag = "3")]
    pub text: Option<String>,
    #[prost(double, optional, tag = "4")]
    pub number: Option<f64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct StreamInferResponse {
    #[prost(string, tag = "1")]
    pub error_message: String,
    #[prost(message, optional, tag = "2")]
    pub infer_response: Option<InferResponse>,
}

#[derive(Clone, PartialEq, Message)]
pub struct InferResponse {
    #[prost(btree_map = "string, message", tag = "4")]
    pub parameters: BTreeMap<String, Parameter>,
    #[prost(message, repeated, tag = "5")]
    pub outputs: Vec<Tensor>,
    /// In the order of `outputs`.
    #[prost(bytes = "vec", repeated, tag = "6")]
    pub raw_output_contents: Vec<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct IndexRequest {
    #[prost(bool, tag = "2")]
    pub ready: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct IndexResponse {
    #[prost(message, repeated, tag = "1")]
    pub models: Vec<ModelName>,
}

#[derive(Clone, PartialEq, Message)]
pub struct MetadataResponse {
    #[prost(message, repeated, tag = "4")]
    pub inputs: Vec<Tensor>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ConfigResponse {
    #[prost(message, optional, tag = "1")]
    pub config: Option<Config>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Config {
    #[prost(int32, tag = "4")]
    pub max_batch_size: i32,
    #[prost(message, repeated, tag = "5")]
    pub input: Vec<ConfigInput>,
    #[prost(btree_map = "string, message", tag = "14")]
    pub parameters: BTreeMap<String, ConfigParameter>,
    #[prost(message, optional, tag = "19")]
    pub model_transaction_policy: Option<TransactionPolicy>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ConfigInput {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint32, tag = "2")]
    data_type: u32,
}

impl ConfigInput {
    pub fn datatype(&self) -> &'static str {
        const NAMES: &str =
            "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 BYTES BF16";
        NAMES.split(' ').nth(self.data_type as usize).unwrap_or("INVALID")
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct ConfigParameter {
    #[prost(string, tag = "1")]
    pub string_value: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct TransactionPolicy {
    #[prost(bool, tag = "1")]
    pub decoupled: bool,
}
