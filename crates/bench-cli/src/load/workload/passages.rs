//! Cuts passages of a chosen length out of running text or code, with its spacing as it stands.

use std::sync::Arc;

use itertools::Itertools;
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::load::tokenizer::Tokenizer;

/// A tokenizer takes a hundred bytes for each token of a text, so it gets about this much at a time.
const TOKENIZED_BYTES: usize = 64 << 10;
/// Without a tokenizer, a longer run of letters is taken for several tokens.
const LONGEST_PIECE: usize = 10;
/// Even in indented code most places end cleanly, so this many draws nearly always find one.
const MOST_DRAWS: usize = 16;

#[derive(Debug, PartialEq)]
pub struct Passages {
    text: Arc<str>,
    /// Where each piece begins, and where the last one ends.
    bounds: Vec<u32>,
    /// The pieces at which a passage may begin: words after one space, which no text before them can join.
    starts: Vec<u32>,
    /// The pieces are a tokenizer's tokens, and not estimates of them.
    pub are_tokens: bool,
}

impl Passages {
    /// `text` is not empty, and under 4 GiB.
    pub fn new(text: Arc<str>, tokenizer: Option<&Tokenizer>) -> Self {
        let tokens =
            tokenizer.and_then(|tokenizer| token_ends(&text, tokenizer)).filter(|ends| !ends.is_empty());
        let are_tokens = tokens.is_some();
        let ends = tokens.unwrap_or_else(|| piece_ends(&text));
        let bounds: Vec<u32> =
            [0].into_iter().chain(ends).map(|end| text.ceil_char_boundary(end) as u32).collect();
        let pieces = 0..bounds.len() as u32 - 1;
        let begins_a_word = |piece: &u32| {
            let rest = text[bounds[*piece as usize] as usize..].strip_prefix(' ');
            rest.is_some_and(|rest| rest.starts_with(char::is_alphabetic))
        };
        let mut starts: Vec<u32> = pieces.clone().filter(begins_a_word).collect();
        // Chinese and Japanese have few spaces.
        if starts.len() < pieces.len() / 20 + 1 {
            starts = pieces.collect();
        }
        Self { text, bounds, starts, are_tokens }
    }

    /// Appends `count` pieces from a random place. At the end of the text they go on from another.
    pub fn append(&self, text: &mut String, mut count: usize, rng: &mut impl Rng) {
        while count > 0
            && let Some(first) = self.draw_start(count, rng)
        {
            let taken = count.min(self.bounds.len() - 1 - first);
            text.push_str(&self.text[self.bounds[first] as usize..self.bounds[first + taken] as usize]);
            count -= taken;
        }
    }

    fn draw_start(&self, count: usize, rng: &mut impl Rng) -> Option<usize> {
        let draws = std::iter::from_fn(|| self.starts.choose(rng)).take(MOST_DRAWS);
        draws
            .map(|first| *first as usize)
            .find_or_last(|first| self.is_clean_end(first.saturating_add(count)))
    }

    /// A cut after white space, or within a character, gives text that is tokenized otherwise.
    fn is_clean_end(&self, piece: usize) -> bool {
        match self.bounds.get(piece..) {
            Some(&[end, next, ..]) => end < next && !self.text[..end as usize].ends_with(char::is_whitespace),
            _ => true,
        }
    }
}

fn token_ends(text: &str, tokenizer: &Tokenizer) -> Option<Vec<usize>> {
    let (mut ends, mut from) = (Vec::new(), 0);
    while from < text.len() {
        let least = text.ceil_char_boundary(from + TOKENIZED_BYTES);
        let to =
            least + text[least..].bytes().take(TOKENIZED_BYTES).position(|byte| byte == b' ').unwrap_or(0);
        for end in tokenizer.token_ends(&text[from..to])? {
            ends.push((from + end).max(ends.last().copied().unwrap_or(0)));
        }
        from = to;
    }
    Some(ends)
}

/// As tokenizers split text before they look it up: a run of letters with the space before it, a run of white
/// space, or any other character.
fn piece_ends(text: &str) -> Vec<usize> {
    let (mut ends, mut rest) = (Vec::new(), text);
    while !rest.is_empty() {
        let body =
            rest.strip_prefix(' ').filter(|body| !body.starts_with(char::is_whitespace)).unwrap_or(rest);
        let letters = body.bytes().take(LONGEST_PIECE).take_while(u8::is_ascii_alphabetic).count();
        let spaces = body.bytes().take_while(u8::is_ascii_whitespace).count();
        let spaces = spaces - usize::from(body[..spaces].ends_with(' '));
        rest = &body[body.ceil_char_boundary(letters.max(spaces).max(1))..];
        ends.push(text.len() - rest.len());
    }
    ends
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_passage_keeps_its_spacing_and_goes_on_past_the_end() {
        let code = "def größe(x):\n    return x";
        let ends = piece_ends(code);
        let pieces: Vec<&str> =
            [0].iter().chain(&ends).zip(&ends).map(|(from, to)| &code[*from..*to]).collect();
        assert_eq!(pieces.join("|"), "def| gr|ö|ß|e|(|x|)|:|\n   | return| x");
        for text in [code, "日本語", "a "] {
            let mut passage = String::new();
            Passages::new(text.into(), None).append(&mut passage, 50, &mut rand::rng());
            assert!(passage.chars().count() >= 50, "{passage}");
        }
    }

    #[test]
    fn a_passage_of_code_does_not_end_in_its_indentation() {
        use rand::SeedableRng;
        let passages = Passages::new("if a:\n    go on\n  or stop;".repeat(500).into(), None);
        let rng = &mut rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for count in 1..100 {
            let mut passage = String::new();
            passages.append(&mut passage, count, rng);
            assert_eq!(passage.trim_end(), passage);
        }
    }
}
