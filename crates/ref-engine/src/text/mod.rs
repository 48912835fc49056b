//! Between text and tokens.

mod stop;
mod template;
pub mod words;

pub use stop::StopStrings;
pub use template::{ChatTemplate, Message};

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
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(json).map_err(|error| error.to_string())?;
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

    /// Special and unknown tokens have no text.
    fn decode(&self, tokens: &[u32]) -> String {
        match self {
            Self::Trained(tokenizer) => tokenizer.decode(tokens, true).unwrap_or_default(),
            Self::Words => words::decode(tokens),
        }
    }
}

/// Turns one answer's tokens into text as they come, and never splits a character.
#[derive(Default)]
pub struct Detokenizer {
    /// The tokens of the last piece, which decide the spacing of the next, and then those held back.
    window: Vec<u32>,
    released_tokens: usize,
    released_bytes: usize,
}

impl Detokenizer {
    /// The text that `token` completes. With `is_last`, an unfinished character comes out as U+FFFD.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32, is_last: bool) -> String {
        /// No character is spread over more tokens, so a longer wait means bytes that are not UTF-8.
        const MOST_HELD_TOKENS: usize = 16;
        self.window.push(token);
        let text = tokenizer.decode(&self.window);
        let new = text.get(self.released_bytes..).unwrap_or_default();
        let is_unfinished = new.is_empty() || new.ends_with(char::REPLACEMENT_CHARACTER);
        if is_unfinished && !is_last && self.window.len() - self.released_tokens < MOST_HELD_TOKENS {
            return String::new();
        }
        self.window.drain(..self.released_tokens);
        self.released_tokens = self.window.len();
        self.released_bytes = tokenizer.decode(&self.window).len();
        new.to_owned()
    }
}
