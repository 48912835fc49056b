//! A local tokenizer, for servers that do not count tokens themselves.

use std::path::Path;

use tokenizers::models::bpe::BPE;
use tokenizers::{
    DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl,
};

use crate::data::exit::{Failure, Result};

pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    pub fn read(path: &Path) -> Result<Self> {
        let bad = |error| {
            Failure::usage(format!(
                "--tokenizer: cannot read {} as a tokenizer.json: {error}; give a hub name, a folder or such a file",
                path.display()
            ))
        };
        let mut tokenizer = read(path).map_err(bad)?;
        // A file made for training may pad or cut every text to one length.
        tokenizer.with_padding(None).with_truncation(None).map_err(bad)?;
        Ok(Self(tokenizer))
    }

    /// The byte at which each token ends.
    pub fn token_ends(&self, text: &str) -> Option<Vec<usize>> {
        Some(self.0.encode(text, false).ok()?.get_offsets().iter().map(|(_, end)| *end).collect())
    }

    pub fn count(&self, text: &str) -> Option<u32> {
        self.0.encode_fast(text, false).ok()?.len().try_into().ok()
    }
}

/// The crate finds a file's kind of model by way of a JSON tree of its whole vocabulary. Most are BPE, and trying
/// that first takes half the time.
fn read(path: &Path) -> tokenizers::Result<tokenizers::Tokenizer> {
    type Bpe =
        TokenizerImpl<BPE, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;
    let json = std::fs::read_to_string(path)?;
    // The crate panics on some damage, such as a file that ends within its decoder.
    serde_json::from_str::<serde::de::IgnoredAny>(&json)?;
    let parse = || serde_json::from_str::<Bpe>(&json).map(Into::into).or_else(|_| json.parse());
    std::panic::catch_unwind(parse).unwrap_or_else(|_| Err("it is damaged".into()))
}
