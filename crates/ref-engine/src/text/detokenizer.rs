//! Turns one answer's tokens into text as they come, and never splits a character.
//!
//! `tokenizers` does the work. Its `DecodeStream` borrows the tokenizer and cannot be flushed, so the state is kept
//! here and handed to the function that `DecodeStream::step` calls.

use tokenizers::step_decode_stream;

use super::{Tokenizer, words};

/// No character is spread over more tokens, so a longer wait means bytes that are not UTF-8.
const MOST_HELD_TOKENS: usize = 16;
const SKIP_SPECIAL_TOKENS: bool = true;
/// Stands for the prompt, since SentencePiece's decoders drop a space at the very start of a text.
const EARLIER_TEXT: &str = "a";

#[derive(Default)]
pub struct Detokenizer {
    ids: Vec<u32>,
    /// The text of `ids` that has already been returned.
    prefix: String,
    prefix_index: usize,
    /// Tokens since the last text.
    held: usize,
}

impl Detokenizer {
    /// The text that `token` completes. With `is_last`, an unfinished character comes out as U+FFFD.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32, is_last: bool) -> String {
        let Tokenizer::Trained(tokenizer) = tokenizer else { return words::decode(&[token]) };
        let Self { ids, prefix, prefix_index, held } = self;
        if ids.is_empty()
            && let Some(word) = tokenizer.token_to_id(EARLIER_TEXT)
        {
            (*ids, *prefix, *prefix_index) = (vec![word], EARLIER_TEXT.into(), 1);
        }
        *held += 1;
        match step_decode_stream(tokenizer, vec![token], SKIP_SPECIAL_TOKENS, ids, prefix, prefix_index) {
            Ok(Some(text)) => {
                *held = 0;
                text
            }
            Ok(None) if !is_last && *held < MOST_HELD_TOKENS => String::new(),
            _ => self.flush(tokenizer),
        }
    }

    fn flush(&mut self, tokenizer: &tokenizers::Tokenizer) -> String {
        let Self { ids, prefix, .. } = std::mem::take(self);
        let text = tokenizer.decode(&ids, SKIP_SPECIAL_TOKENS).unwrap_or_default();
        text.get(prefix.len()..).unwrap_or_default().to_owned()
    }
}
