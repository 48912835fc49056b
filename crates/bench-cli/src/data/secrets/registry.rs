//! The secrets that this process knows, and their removal from text.

use std::ops::Range;
use std::sync::{PoisonError, RwLock};

use regex::Regex;

use super::fragments::Fragments;
use super::plain::is_name;
use super::spellings;

pub const REDACTED: &str = "[redacted]";

/// Shorter values would match ordinary words and numbers.
const SHORTEST_SECRET: usize = 4;
/// Placeholder keys such as `ollama`, `test` and `EMPTY` are shorter, and so are most ordinary values.
pub const SHORTEST_DISTINCTIVE: usize = 8;
/// A shorter part of a key may be a word, as in the placeholder `sk-no-key-required`.
const SHORTEST_WORDLIKE_PART: usize = 12;

struct Secret {
    value: String,
    pattern: Option<Regex>,
    fragments: Fragments,
    /// Not a placeholder, nor a value that is only suspected.
    is_credential: bool,
}

static SECRETS: RwLock<Vec<Secret>> = RwLock::new(Vec::new());

pub fn register(secret: &str) {
    add(secret, secret.len() >= SHORTEST_DISTINCTIVE);
}

/// For a value that may be a secret, such as that of any header, but may as well be a model's name.
pub fn register_suspected(value: &str) {
    add(value, false);
}

fn add(value: &str, is_credential: bool) {
    if value.len() < SHORTEST_SECRET || ["true", "false", "null", "none", "auto"].contains(&value) {
        return;
    }
    let mut secrets = SECRETS.write().unwrap_or_else(PoisonError::into_inner);
    match secrets.iter().position(|known| known.value == value) {
        Some(known) => secrets[known].is_credential |= is_credential,
        None => secrets.push(Secret {
            value: value.to_owned(),
            pattern: spellings::pattern(value),
            fragments: Fragments::of(value),
            is_credential,
        }),
    }
}

pub fn redact(text: &str) -> String {
    let is_word = |part: &str| {
        part.len() < SHORTEST_WORDLIKE_PART
            && !part.contains(|c: char| c.is_ascii_digit() || c.is_uppercase())
    };
    replace(
        text,
        |_| true,
        |secret, part| if secret.is_credential { !is_word(part) } else { is_random(part) },
    )
}

/// For a label, a model's name or a URL, which a placeholder key or a header's value may well be part of.
pub fn redact_in_name(text: &str) -> String {
    replace(text, |secret| secret.is_credential, |_, part| is_random(part))
}

fn is_random(text: &str) -> bool {
    !text.split(|c: char| !c.is_ascii_alphanumeric()).all(is_name)
}

/// `gives_away` tells whether a part of a secret is to go too.
fn replace(
    text: &str,
    applies: impl Fn(&Secret) -> bool,
    gives_away: impl Fn(&Secret, &str) -> bool,
) -> String {
    let mut spans: Vec<Range<usize>> = Vec::new();
    for secret in
        SECRETS.read().unwrap_or_else(PoisonError::into_inner).iter().filter(|secret| applies(secret))
    {
        match &secret.pattern {
            Some(pattern) => spans.extend(pattern.find_iter(text).map(|found| found.range())),
            None => spans.extend(text.match_indices(&secret.value).map(|(at, found)| at..at + found.len())),
        }
        spans.extend(
            secret.fragments.find(text).into_iter().filter(|part| gives_away(secret, &text[part.clone()])),
        );
    }
    // All are found before any is replaced, or a secret that overlaps another would be left half readable.
    spans.sort_by_key(|span| span.start);
    let (mut redacted, mut done) = (String::new(), 0);
    for span in spans {
        if span.start >= done {
            redacted.extend([&text[done..span.start], REDACTED]);
        }
        done = done.max(span.end);
    }
    redacted + &text[done..]
}
