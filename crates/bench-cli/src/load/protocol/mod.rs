//! Wire protocols. Each is one file that implements `Protocol`: its routes, headers, request and reply, how its
//! servers are discovered, and their metric names. A new one also needs a variant of `Api` and a line in
//! `registry.rs`. None opens a connection.

mod anthropic;
mod anthropic_messages;
mod ask;
mod batches;
mod calls;
#[cfg(test)]
mod capture_tests;
mod chat_messages;
mod cumulative;
mod decoder;
#[cfg(test)]
mod decoder_tests;
mod deployment;
mod discovery;
mod finish;
mod framing;
mod given;
mod headers;
mod interface;
mod json;
mod kserve;
mod llamacpp;
mod metrics;
mod ollama;
mod openai;
mod openai_metrics;
mod openai_reply;
mod origin;
mod quotes;
mod registry;
mod reply;
#[cfg(test)]
mod reply_tests;
mod response_id;
mod responses;
mod responses_reply;
mod sglang;
#[cfg(test)]
pub mod testing;
mod tgi;
mod tokens;
mod transcription;
mod triton;
mod triton_grpc;
mod triton_model;
mod update;
mod vllm_client;

pub use ask::{Ask, Repeats, UNNAMED_MODEL};
pub use decoder::Decoder;
pub use deployment::{Listed, deployment_in_metrics, list_workers, sglang_limits};
pub use discovery::{ListResult, MODEL_LIST, ServedModel, Server, openai_models};
pub use finish::AT_LIMIT;
pub use framing::SIZE_LIMIT;
pub use interface::{Accepts, ModelField};
pub use json::{error_text, refusal_text};
pub use metrics::{METRICS_PATH, Quantity, Series};
pub use origin::worker_in;
pub use reply::Reply;
