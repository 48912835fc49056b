//! Removes from a server's message what it quotes of a prompt or an answer.
//!
//! Servers escape, re-space and shorten what they quote, so only letters and digits are compared.

use std::ops::Range;

/// In letters and digits. A shorter run could be a word that the prompt and the message share by chance.
const SHORTEST_QUOTE: usize = 12;
/// A prompt shorter than that is removed where it stands whole, unless it is only a short word.
const SHORTEST_PROMPT: usize = 5;

pub fn remove<'a>(message: &str, prompts: impl Iterator<Item = &'a str>, stand_in: &str) -> String {
    let (own, places): (Vec<char>, Vec<Range<usize>>) = letters(message).unzip();
    let mut quoted = vec![false; own.len()];
    for prompt in prompts {
        let prompt: String = letters(prompt).map(|(letter, _)| letter).collect();
        let length = prompt.chars().take(SHORTEST_QUOTE).count();
        if length < SHORTEST_PROMPT {
            continue;
        }
        for (start, run) in own.windows(length).enumerate() {
            if prompt.contains(&String::from_iter(run)) {
                quoted[start..start + length].fill(true);
            }
        }
    }
    let (mut kept, mut copied_to) = (String::new(), 0);
    for (index, place) in places.iter().enumerate().filter(|(index, _)| quoted[*index]) {
        if index == 0 || !quoted[index - 1] {
            kept.extend([&message[copied_to..place.start], stand_in]);
        }
        copied_to = place.end;
    }
    kept + &message[copied_to..]
}

/// Each letter or digit and its bytes, with the escapes of JSON and Python read.
fn letters(text: &str) -> impl Iterator<Item = (char, Range<usize>)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        loop {
            let (rest, start) = (&text[at..], at);
            let first = rest.chars().next()?;
            let code =
                rest.strip_prefix("\\u").and_then(|digits| u32::from_str_radix(digits.get(..4)?, 16).ok());
            let (letter, bytes) = match (code, rest.as_bytes()) {
                (Some(code), _) => (char::from_u32(code).unwrap_or(' '), 6),
                (_, [b'\\', b'n' | b'r' | b't', ..]) => (' ', 2),
                _ => (first, first.len_utf8()),
            };
            at += bytes;
            if letter.is_alphanumeric() {
                return Some((letter, start..at));
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::remove;

    #[test]
    fn a_quote_goes_however_it_is_escaped_or_shortened() {
        let prompt = "Patient \"Zoë Müller\",\nborn 1971, takes warfarin daily";
        for (message, kept) in [
            (format!("rejected: {prompt}!"), "rejected: [prompt]!"),
            (
                r#"input: "Patient \"Zo\u00eb M\u00fcller\",\nborn 1971" is bad"#.into(),
                r#"input: "[prompt]" is bad"#,
            ),
            (
                r"value='Patient \\'Zoë Müller...takes warfarin daily', code 7".into(),
                "value='[prompt]', code 7",
            ),
            ("the patient server takes no more".into(), "the patient server takes no more"),
        ] {
            assert_eq!(remove(&message, ["Be brief.", prompt].into_iter(), "[prompt]"), kept);
        }
        assert_eq!(
            remove("bad input 'my PIN 12'", ["my PIN 12"].into_iter(), "[prompt]"),
            "bad input '[prompt]'"
        );
    }

    proptest! {
        #[test]
        fn any_text_is_safe(message in r"(\\|u|n|0|é|\+| |ab){0,30}", prompt in r"(\\|u|0|é|ab){0,30}") {
            prop_assert_eq!(remove(&message, std::iter::empty(), ""), message.clone());
            remove(&message, [prompt.as_str(), message.as_str()].into_iter(), "");
        }
    }
}
