//! A model that is ready for a device.

use super::{Config, Weights};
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
    pub(super) fn new(
        weights: Weights,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        mut end_tokens: Vec<u32>,
    ) -> Self {
        let Config { vocabulary, max_context, .. } = weights.config;
        end_tokens.retain(|&token| (token as usize) < vocabulary);
        end_tokens.sort_unstable();
        end_tokens.dedup();
        Self { weights: Some(weights), tokenizer, template, end_tokens, vocabulary, max_context }
    }
}
