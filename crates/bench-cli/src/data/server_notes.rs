//! What the preflight noticed about a server. These are no settings, so two runs may differ in them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::api::Api;
use super::deployment::Deployment;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ServerNotes {
    /// Which server it is, if that is known.
    pub software: Option<Software>,
    /// How long each test request waited for its first output. The first includes the tries that were given up.
    pub test_ttft_ms: Vec<f64>,
    /// What it states about its workers and limits.
    #[serde(skip_serializing_if = "Deployment::is_unknown")]
    pub deployment: Deployment,
}

/// It chooses which flags a finding's advice names, and plays no part in what is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Software {
    Vllm,
    Sglang,
    LlamaCpp,
    Ollama,
    TensorrtLlm,
    Tgi,
    Llmbench,
}

impl Software {
    /// From `owned_by` in the list of models.
    pub fn from_owner(owner: &str) -> Option<Self> {
        Some(match owner {
            "vllm" => Self::Vllm,
            "sglang" => Self::Sglang,
            "llamacpp" => Self::LlamaCpp,
            "library" => Self::Ollama,
            "tensorrt_llm" => Self::TensorrtLlm,
            _ if owner.starts_with("llmbench") => Self::Llmbench,
            _ => return None,
        })
    }

    /// Some APIs are spoken by one server only.
    pub fn from_api(api: Api) -> Option<Self> {
        Some(match api {
            Api::Llamacpp => Self::LlamaCpp,
            Api::Ollama => Self::Ollama,
            Api::Tgi => Self::Tgi,
            Api::Sglang => Self::Sglang,
            _ => return None,
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Vllm => "vLLM",
            Self::Sglang => "SGLang",
            Self::LlamaCpp => "llama.cpp",
            Self::Ollama => "Ollama",
            Self::TensorrtLlm => "TensorRT-LLM",
            Self::Tgi => "TGI",
            Self::Llmbench => "llmbench serve",
        }
    }
}
