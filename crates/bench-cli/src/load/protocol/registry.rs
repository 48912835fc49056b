//! Which protocol each `Api` names.

use super::interface::Protocol;
use super::{
    anthropic, batches, llamacpp, ollama, openai, responses, sglang, tgi, transcription, triton, triton_grpc,
};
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
            Self::OpenaiEmbeddings => &batches::OPENAI_EMBEDDINGS,
            Self::OllamaEmbeddings => &batches::OLLAMA_EMBEDDINGS,
            Self::TeiEmbeddings => &batches::TEI_EMBEDDINGS,
            Self::Rerank => &batches::RERANK,
            Self::CohereRerank => &batches::COHERE_RERANK,
            Self::TeiRerank => &batches::TEI_RERANK,
            Self::Transcription => &transcription::Transcription,
        }
    }

    /// Those that generate text, which are the only ones that detection tries.
    pub fn generating() -> impl Iterator<Item = Self> {
        Self::all().filter(|api| api.task().generates())
    }

    /// In the order in which detection tries them.
    pub fn all() -> impl Iterator<Item = Self> {
        <Self as clap::ValueEnum>::value_variants().iter().copied()
    }
}
