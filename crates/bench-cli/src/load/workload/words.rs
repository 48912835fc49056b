//! Text of a chosen length in tokens, made of common English words that nearly every vocabulary holds whole.

use std::sync::Arc;

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::corpus::Corpus;
use super::passages::Passages;
use crate::data::plan::Calibration;
use crate::load::tokenizer::Tokenizer;

/// Enough to keep a cache from knowing the text that follows them.
pub const SALT_WORDS: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub struct Words {
    common: Arc<[&'static str]>,
    /// Takes the place of the common words, in the preflight's calibration too.
    corpus: Option<Corpus>,
    /// The same for a corpus that is read in passages. A word is then one of their pieces.
    passages: Option<Arc<Passages>>,
}

impl Default for Words {
    fn default() -> Self {
        Self { common: include_str!("words.txt").split_whitespace().collect(), corpus: None, passages: None }
    }
}

impl Words {
    /// Keeps the words that are one token each, if there are enough; lengths are then exact without ever
    /// tokenizing a prompt.
    pub fn for_tokenizer(tokenizer: &Tokenizer) -> Self {
        const ENOUGH: usize = 100;
        let all = Self::default();
        let lead = tokenizer.count("and");
        let is_one_token = |word: &&str| tokenizer.count(&format!("and {word}")) == lead.map(|lead| lead + 1);
        let single: Arc<[&str]> = all.common.iter().copied().filter(is_one_token).collect();
        if single.len() >= ENOUGH { Self { common: single, ..all } } else { all }
    }

    pub fn with_corpus(self, corpus: Option<Corpus>, tokenizer: Option<&Tokenizer>) -> Self {
        let text = corpus.as_ref().and_then(Corpus::running_text);
        Self { passages: text.map(|text| Arc::new(Passages::new(text, tokenizer))), corpus, ..self }
    }

    /// Whether a word is exactly one token of the tokenizer, though the text is the user's.
    pub fn are_tokens_of_a_corpus(&self) -> bool {
        self.passages.as_ref().is_some_and(|passages| passages.are_tokens)
    }

    pub fn are_estimates_of_a_corpus(&self) -> bool {
        self.passages.is_some() && !self.are_tokens_of_a_corpus()
    }

    pub fn are_common(&self) -> bool {
        self.corpus.is_none()
    }

    pub fn len(&self) -> usize {
        self.common.len()
    }

    /// Every word has its space in front, so that texts can be joined without changing their tokens.
    pub fn append(&self, text: &mut String, count: usize, rng: &mut impl Rng) {
        text.reserve(count * 6);
        let common = match (&self.passages, &self.corpus) {
            (Some(_), _) => count.min(SALT_WORDS),
            (None, Some(corpus)) => return corpus.append(text, count, rng),
            (None, None) => count,
        };
        text.extend((0..common).filter_map(|_| self.common.choose(rng)).flat_map(|word| [" ", word]));
        if let Some(passages) = &self.passages {
            passages.append(text, count - common, rng);
        }
    }

    /// The same words for the same `salt` and `id`.
    pub fn append_block(&self, text: &mut String, salt: u64, id: u64, count: usize) {
        let mut rng = ChaCha8Rng::seed_from_u64(salt);
        rng.set_stream(id);
        self.append(text, count, &mut rng);
    }

    /// Up to `count` words with none repeated: the fairest sample of their cost in tokens.
    pub fn sample(&self, count: usize, rng: &mut impl Rng) -> String {
        if self.corpus.is_some() {
            let mut text = String::new();
            self.append(&mut text, count, rng);
            return text;
        }
        let mut words = self.common.to_vec();
        words.shuffle(rng);
        words.into_iter().take(count).flat_map(|word| [" ", word]).collect()
    }
}

impl Calibration {
    /// Where words are tokens, a slope that is nearly one is only the probes' last tokens joining their neighbours.
    pub fn snap_to_one_token_a_word(&mut self) {
        const NEARLY: f64 = 0.02;
        if (self.tokens_per_word - 1.0).abs() < NEARLY {
            (self.tokens_per_word, self.overhead) = (1.0, self.overhead.round());
        }
    }

    /// The words that add `tokens` to a prompt.
    pub fn words_in(self, tokens: f64) -> usize {
        (tokens / self.tokens_per_word).round() as usize
    }

    /// The words of a prompt that the server counts as `tokens`. Where the template alone is that long, a few
    /// words still keep prompts apart.
    pub fn words_for_prompt(self, tokens: u32) -> usize {
        const FEWEST: usize = 4;
        if f64::from(tokens) <= self.overhead {
            FEWEST
        } else {
            self.words_in(f64::from(tokens) - self.overhead).max(1)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a32_a_tiny_length_still_gives_a_prompt() {
        assert_eq!(Calibration::default().words_for_prompt(1), 1);
        assert_eq!(Calibration { overhead: 30.0, ..Calibration::default() }.words_for_prompt(1), 4);
        assert_eq!(Calibration { tokens_per_word: 6.0, ..Calibration::default() }.words_for_prompt(1), 1);
    }
}
