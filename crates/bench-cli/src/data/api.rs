//! The API that a target speaks, and the variant of it that the preflight settled on.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Api {
    #[default]
    OpenaiChat,
    OpenaiCompletions,
    OpenaiResponses,
    Anthropic,
    Triton,
    TritonGrpc,
    Llamacpp,
    Ollama,
    Tgi,
    Sglang,
    OpenaiEmbeddings,
    OllamaEmbeddings,
    TeiEmbeddings,
    Rerank,
    CohereRerank,
    TeiRerank,
    Transcription,
}

/// What a request has the model do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Task {
    #[default]
    Generate,
    Embed,
    Rerank,
    Transcribe,
}

impl Task {
    pub fn generates(&self) -> bool {
        *self == Self::Generate
    }

    /// Whether a request holds several inputs, and gets one result for each in a single reply.
    pub fn takes_batches(self) -> bool {
        matches!(self, Self::Embed | Self::Rerank)
    }
}

impl Api {
    pub fn task(self) -> Task {
        match self {
            Self::OpenaiEmbeddings | Self::OllamaEmbeddings | Self::TeiEmbeddings => Task::Embed,
            Self::Rerank | Self::CohereRerank | Self::TeiRerank => Task::Rerank,
            Self::Transcription => Task::Transcribe,
            _ => Task::Generate,
        }
    }
}

impl std::fmt::Display for Api {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(clap::ValueEnum::to_possible_value(self).unwrap_or_default().get_name())
    }
}

/// The optional parts of a request. Servers differ in which they accept, and the preflight finds out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Dialect {
    /// Absent leaves sampling to the server's default.
    pub temperature: Option<f64>,
    /// Ask the server to go on to the length that was asked for.
    pub ignore_eos: bool,
    /// The API has no field for `ignore_eos`, so answers may end early though it was asked for.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lacks_ignore_eos: bool,
    /// Ask for token counts at the end of a stream.
    pub stream_usage: bool,
    /// Ask for running token counts with every chunk.
    pub chunk_usage: bool,
    /// The name under which the output limit is sent.
    pub limit_field: LimitField,
    /// Whether each message repeats all the text so far. Absent leaves it at the API's default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cumulative: Option<bool>,
    /// Send one text where the API also has a route for conversations.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub single_prompt: bool,
    /// The routes lie directly below the URL, with no `/v1` between.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub without_v1: bool,
    /// What the model declares, if Triton told.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub triton: Option<TritonModel>,
    /// The header that names a session in each of its requests, so that a router can keep it on one replica.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_header: Option<String>,
    /// The server refuses what it attached to its own answers, so only their text and calls go back.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub plain_answers: bool,
    /// Ask for each request's workers in `nvext`, which Dynamo takes and strict servers refuse.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub asks_for_workers: bool,
    /// As `vllm bench serve` does, take chunks without text for an answer, and send on at once after a failure.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub like_vllm_client: bool,
}

impl Dialect {
    /// Whether answers must run to their limit.
    pub fn holds_length(&self) -> bool {
        self.ignore_eos && !self.lacks_ignore_eos
    }

    /// `route` as this server has it.
    pub fn route<'a>(&self, route: &'a str) -> &'a str {
        route.strip_prefix("/v1").filter(|_| self.without_v1).unwrap_or(route)
    }
}

/// OpenAI chat has two names for the output limit, and some servers honour only one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LimitField {
    #[default]
    MaxTokens,
    MaxCompletionTokens,
}

impl LimitField {
    pub fn name(self) -> &'static str {
        match self {
            Self::MaxTokens => "max_tokens",
            Self::MaxCompletionTokens => "max_completion_tokens",
        }
    }
}

/// What a model's configuration says about calling it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TritonModel {
    /// The tensors that it takes.
    pub inputs: Vec<TritonInput>,
    /// Every tensor has a batch dimension in front.
    pub batched: bool,
    /// The model can send several responses to one request.
    pub decoupled: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TritonInput {
    /// The tensor's name.
    pub name: String,
    /// KServe's name: `BYTES`, `INT32` and so on.
    pub datatype: String,
}
