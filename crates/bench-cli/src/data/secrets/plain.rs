//! Tells the values of a command that cannot be a secret. Every other value is taken for one.

use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

use super::names::{names_a_secret, names_a_setting};

/// Passwords have at least this many characters, so a shorter word is none.
const SHORTEST_PASSWORD: usize = 8;
/// `least-loaded` and `prefill-first-only` are choices; a longer row of words may be a passphrase.
const MOST_WORDS: usize = 3;
const MOST_LETTERS: usize = 24;
/// Enough for a size in bytes.
const MOST_DIGITS: usize = 12;
/// Four may be a PIN.
const MOST_DIGITS_IN_A_VARIABLE: usize = 3;

/// Where a value stands, from the place that is likeliest to hold a secret. Each admits more than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// Under a secret's name: nothing.
    Secret,
    /// In a variable: a small number or a switch.
    Variable,
    /// Any number, a short word, a format such as `fp8`, or the name of a file or a model.
    Other,
    /// Listed as one choice among others: a few words too.
    Choice,
    /// Under a name such as `--model` or `--dtype`: any name that does not look random.
    Setting,
}

impl Place {
    /// `usual` holds for a name that says nothing.
    pub fn under(name: &str, usual: Self) -> Self {
        match name {
            _ if names_a_secret(name) => Self::Secret,
            _ if names_a_setting(name) => Self::Setting,
            _ => usual,
        }
    }

    pub fn admits(self, value: &str) -> bool {
        let admits_item = |item: &str| match self {
            Self::Secret => false,
            Self::Variable => is_number(item, MOST_DIGITS_IN_A_VARIABLE) || is_switch(item),
            _ if is_number(item, MOST_DIGITS) || is_format(item) || names_a_file(item) => true,
            Self::Other => is_words(item, SHORTEST_PASSWORD - 1),
            Self::Choice => is_words(item, MOST_LETTERS),
            Self::Setting => is_name(item),
        };
        value.is_empty() || value.split(',').all(admits_item) || (self > Self::Secret && exists(value, self))
    }
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// With a unit, or several in a row: `0.9`, `16GiB`, `25%`, `1e-5`, `8000:8000`.
fn is_number(text: &str, most_digits: usize) -> bool {
    static NUMBER: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"^[-+.:]*(?:[0-9]+(?:[-+.:x]+|e-?)?)*(?:[0-9][A-Za-z]{1,3}|%)?(?:/s)?$"));
    NUMBER.is_match(text) && text.bytes().filter(u8::is_ascii_digit).count() <= most_digits
}

fn is_switch(text: &str) -> bool {
    ["true", "false", "on", "off", "yes", "no", "auto", "none"]
        .iter()
        .any(|word| text.eq_ignore_ascii_case(word))
}

/// `fp8_e4m3`, `bfloat16`, `Q4_K_M`, `w8a8`, `v1`.
fn is_format(text: &str) -> bool {
    static FORMAT: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"(?i-u)^(?:[a-z]{1,2}|b?float|u?int|nvfp|mxfp)\d{1,2}(?:[a-z]\d{1,2})?(?:_[a-z0-9]{1,6}){0,2}$",
        )
    });
    FORMAT.is_match(text)
}

fn is_words(text: &str, most_letters: usize) -> bool {
    static WORD: LazyLock<Regex> = LazyLock::new(|| pattern("^(?:[A-Z]?[a-z]+|[A-Z]+)$"));
    let words: Vec<&str> = text.split(['-', '_']).collect();
    words.len() <= MOST_WORDS
        && words.concat().len() <= most_letters
        && words.iter().all(|word| WORD.is_match(word))
}

/// Whether it reads like `Qwen/Qwen3-30B-A3B`. Random text changes between digits and cases far more often.
pub fn is_name(text: &str) -> bool {
    static PIECE: LazyLock<Regex> =
        LazyLock::new(|| pattern("^(?:[A-Za-z0-9]{0,6}|(?:[A-Z][a-z]+|[A-Z]+|[0-9]+|[a-z]+){1,4})$"));
    /// `HuggingFaceTB` and `bitsandbytes` are among the longest.
    const LONGEST_PIECE: usize = 15;
    text.split(['-', '_', '.', '/', ':', '~'])
        .all(|piece| piece.len() <= LONGEST_PIECE && PIECE.is_match(piece))
}

fn names_a_file(text: &str) -> bool {
    let has_extension = text.rsplit_once('.').is_some_and(|(_, end)| is_words(end, MOST_LETTERS));
    (text.contains('/') || has_extension) && is_name(text)
}

/// Whether a file or a program has this name, which makes it no secret whatever it looks like.
fn exists(text: &str, place: Place) -> bool {
    if text.contains('/') || place == Place::Variable {
        return text.contains('/') && Path::new(text).exists();
    }
    let programs = std::env::var_os("PATH").unwrap_or_default();
    Path::new(text).exists() || std::env::split_paths(&programs).any(|folder| folder.join(text).is_file())
}
