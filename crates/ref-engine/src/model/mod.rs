//! Finds a model's shape, weights and tokenizer, whatever holds them.

mod builtin;
mod config;
mod folder;
mod gguf;
mod gguf_tokenizer;
mod weights;

use std::path::Path;

pub use config::Config;
pub use weights::{Layer, Weights};

use crate::Error;
use crate::text::{ChatTemplate, Tokenizer};

pub struct Model {
    /// `None` for the simulated model.
    pub weights: Option<Weights>,
    pub tokenizer: Tokenizer,
    pub template: ChatTemplate,
    /// The tokens that end an answer, all below `vocabulary`.
    pub end_tokens: Vec<u32>,
    /// How many token ids the model takes and gives.
    pub vocabulary: usize,
    /// The longest context that the model was made for.
    pub max_context: usize,
}

impl Model {
    /// `downloaded` holds the files of a `name` that is neither built in nor a path.
    pub fn load(name: &str, downloaded: Option<&Path>) -> Result<Self, Error> {
        let path = downloaded.unwrap_or(Path::new(name));
        match name.strip_prefix("builtin:") {
            Some("tiny") => Ok(builtin::tiny()),
            Some("simulated") => Ok(builtin::simulated()),
            Some(_) => {
                Err(Error::usage(format!("there is no model {name}; try builtin:tiny or builtin:simulated")))
            }
            None if path.exists() => {
                let load = if path.is_dir() { folder::load } else { gguf::load };
                // The parsers of other crates panic on some damage.
                std::panic::catch_unwind(|| load(path))
                    .unwrap_or_else(|_| Err(Error::in_file(path)("it is damaged; download it again")))
            }
            None => Err(Error::usage(format!(
                "{} is neither a folder nor a file; --model builtin:tiny needs no files",
                path.display()
            ))),
        }
    }

    fn new(weights: Weights, tokenizer: Tokenizer, template: ChatTemplate, mut end_tokens: Vec<u32>) -> Self {
        let Config { vocabulary, max_context, .. } = weights.config;
        end_tokens.retain(|&token| (token as usize) < vocabulary);
        end_tokens.sort_unstable();
        end_tokens.dedup();
        Self { weights: Some(weights), tokenizer, template, end_tokens, vocabulary, max_context }
    }
}
