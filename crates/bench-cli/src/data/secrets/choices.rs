//! The list of values that one `--try` gives.

use super::command::scrub_choice;
use super::registry::REDACTED;

/// Splits at the commas outside quotes and brackets, since servers take JSON and lists in their flags.
pub fn split_choices(text: &str) -> Option<Vec<&str>> {
    let (mut values, mut start, mut depth, mut quote) = (Vec::new(), 0, 0_usize, None);
    let mut characters = text.char_indices();
    while let Some((at, character)) = characters.next() {
        match (quote, character) {
            (None | Some('"'), '\\') => _ = characters.next(),
            (Some(open), _) => quote = quote.filter(|_| character != open),
            (None, '"' | '\'') => quote = Some(character),
            (None, '{' | '[') => depth += 1,
            (None, '}' | ']') => depth = depth.checked_sub(1)?,
            (None, ',') if depth == 0 => values.push(&text[std::mem::replace(&mut start, at + 1)..at]),
            _ => {}
        }
    }
    values.push(&text[start..]);
    (depth == 0 && quote.is_none()).then_some(values)
}

/// `NAME=A,B` as it may be saved. `template` is the command that the values go into.
pub fn scrub_choices(template: &str, list: &str) -> String {
    let scrubbed = list.split_once('=').and_then(|(name, values)| {
        let values = split_choices(values)?.into_iter();
        let values: Vec<String> =
            values.map(|value| scrub_choice(template, name.trim(), value.trim())).collect();
        Some(format!("{name}={}", values.join(",")))
    });
    scrubbed.unwrap_or_else(|| REDACTED.into())
}
