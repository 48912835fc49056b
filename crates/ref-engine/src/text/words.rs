//! The tokenizer of the built-in models: made-up words of two syllables, and a hash for all other text.
//!
//! It counts English about as a real tokenizer does, costs next to nothing, and turns its own output back
//! into the same tokens, so that a conversation's history is found in the cache.

const CONSONANTS: &[u8] = b"bdfgklmnprst";
const VOWELS: &[u8] = b"aeio";
const SYLLABLES: usize = CONSONANTS.len() * VOWELS.len();
const WORDS: usize = SYLLABLES * SYLLABLES;
/// Longer words take several tokens.
const LONGEST_PIECE: usize = 8;

/// The only token without text.
pub const END: u32 = WORDS as u32;
pub const VOCABULARY: usize = WORDS + 1;

/// A token is an optional space, and then a run of ASCII letters and digits or any one other character.
pub fn encode(mut text: &str) -> Vec<u32> {
    let mut tokens = Vec::new();
    while !text.is_empty() {
        let body = text.strip_prefix(' ').unwrap_or(text);
        let letters = body.bytes().take(LONGEST_PIECE).take_while(u8::is_ascii_alphanumeric).count();
        let len = if letters > 0 { letters } else { body.chars().next().map_or(0, char::len_utf8) };
        let (piece, rest) = text.split_at(text.len() - body.len() + len);
        tokens.push(
            word_index(piece.as_bytes()).unwrap_or_else(|| (hash(piece) % WORDS as u64) as usize) as u32
        );
        text = rest;
    }
    tokens
}

pub fn decode(tokens: &[u32]) -> String {
    let mut text = String::new();
    for word in tokens.iter().map(|&token| token as usize).filter(|&word| word < WORDS) {
        text.push(' ');
        for syllable in [word / SYLLABLES, word % SYLLABLES] {
            text.extend(
                [CONSONANTS[syllable / VOWELS.len()], VOWELS[syllable % VOWELS.len()]].map(char::from),
            );
        }
    }
    text
}

fn word_index(piece: &[u8]) -> Option<usize> {
    let find = |letters: &[u8], letter| letters.iter().position(|&known| known == letter);
    let syllable =
        |consonant, vowel| Some(find(CONSONANTS, consonant)? * VOWELS.len() + find(VOWELS, vowel)?);
    let &[b' ', a, b, c, d] = piece else { return None };
    Some(syllable(a, b)? * SYLLABLES + syllable(c, d)?)
}

/// FNV-1a, which unlike the standard library's hash is the same in every build.
pub fn hash(text: &str) -> u64 {
    text.bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_word_is_visible_and_encodes_to_itself() {
        let words: Vec<_> = (0..END).collect();
        assert_eq!(encode(&decode(&words)), words);
        assert_eq!(decode(&[END]), "");
    }

    #[test]
    fn a_word_costs_one_token_and_a_long_one_a_few() {
        assert_eq!(encode("What is the capital of France?").len(), 7);
        assert_eq!(encode(" internationalization").len(), 3);
        assert_eq!(encode("naïve 🙂  ").len(), 5);
    }
}
