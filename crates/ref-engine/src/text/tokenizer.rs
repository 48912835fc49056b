//! Text to tokens.

use super::words;

pub enum Tokenizer {
    /// A model's own.
    Trained(Box<tokenizers::Tokenizer>),
    /// That of the built-in models.
    Words,
}

impl Tokenizer {
    /// Reads the content of a `tokenizer.json`.
    pub fn from_json(json: &[u8]) -> Result<Self, String> {
        // The crate panics on a file that ends within its decoder.
        serde_json::from_slice::<serde::de::IgnoredAny>(json).map_err(|error| error.to_string())?;
        // `from_bytes` is generic, and would compile the crate's whole parser a second time.
        let json = str::from_utf8(json).map_err(|error| error.to_string())?;
        let mut tokenizer = json.parse::<tokenizers::Tokenizer>().map_err(|error| error.to_string())?;
        // Settings left over from training would cut or pad prompts.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| error.to_string())?;
        Ok(Self::Trained(Box::new(tokenizer)))
    }

    /// With `add_start`, begins with the start token of a model that has one. A chat template adds its own.
    pub fn encode(&self, text: &str, add_start: bool) -> Result<Vec<u32>, String> {
        match self {
            Self::Trained(tokenizer) => Ok(tokenizer
                .encode_fast(text, add_start)
                .map_err(|error| error.to_string())?
                .get_ids()
                .to_vec()),
            Self::Words => Ok(words::encode(text)),
        }
    }

    pub fn id_of(&self, token: &str) -> Option<u32> {
        match self {
            Self::Trained(tokenizer) => tokenizer.token_to_id(token),
            Self::Words => None,
        }
    }
}
