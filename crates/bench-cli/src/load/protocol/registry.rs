//! Which protocol each `Api` names.

use super::interface::Protocol;
use super::{anthropic, llamacpp, ollama, openai, responses, sglang, tgi, triton, triton_grpc};
use crate::data::api::Api;

impl Api {
    pub fn protocol(self) -> &'static dyn Protocol {
        match self {
            Self::OpenaiChat => &openai::Chat,
            Self::OpenaiCompletions => &openai::Completions,
            Self::OpenaiResponses => &responses::Responses,
            Self::Anthropic => &anthropic::Messages,
            Self::Triton => &triton::Generate,
            Self::TritonGrpc => &triton_grpc::StreamInfer,
            Self::Llamacpp => &llamacpp::Completion,
            Self::Ollama => &ollama::Ollama,
            Self::Tgi => &tgi::Generate,
            Self::Sglang => &sglang::Generate,
        }
    }

    /// In the order in which detection tries them.
    pub fn all() -> impl Iterator<Item = Self> {
        <Self as clap::ValueEnum>::value_variants().iter().copied()
    }
}
