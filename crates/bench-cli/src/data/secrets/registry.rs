//! The secrets that this process knows, and their removal from text.

use std::ops::Range;
use std::sync::{PoisonError, RwLock};

use regex::Regex;

use super::spellings;

pub const REDACTED: &str = "[redacted]";

/// Shorter values would match ordinary words and numbers.
const SHORTEST_SECRET: usize = 4;
/// Placeholder keys such as `ollama`, `test` and `EMPTY` are shorter, and so are most ordinary values.
pub const SHORTEST_DISTINCTIVE: usize = 8;

struct Secret {
    value: String,
    pattern: Option<Regex>,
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
            is_credential,
        }),
    }
}

pub fn redact(text: &str) -> String {
    replace(text, |_| true)
}

/// For a label, a model's name or a URL, which a placeholder key or a header's value may well be part of.
pub fn redact_in_name(text: &str) -> String {
    replace(text, |secret| secret.is_credential)
}

fn replace(text: &str, applies: impl Fn(&Secret) -> bool) -> String {
    let mut spans: Vec<Range<usize>> = Vec::new();
    for secret in
        SECRETS.read().unwrap_or_else(PoisonError::into_inner).iter().filter(|secret| applies(secret))
    {
        match &secret.pattern {
            Some(pattern) => spans.extend(pattern.find_iter(text).map(|found| found.range())),
            None => spans.extend(text.match_indices(&secret.value).map(|(at, found)| at..at + found.len())),
        }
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
