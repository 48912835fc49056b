//! For servers that repeat all the text so far in each message.

use std::borrow::Cow;

/// Holds the last text if messages are cumulative, and nothing if each brings only new text.
pub struct NewText(Option<String>);

impl NewText {
    pub fn new(cumulative: bool) -> Self {
        Self(cumulative.then(String::new))
    }

    /// The part of `text` that no earlier message held.
    pub fn of<'a>(&mut self, text: Cow<'a, str>) -> Cow<'a, str> {
        let Some(seen) = self.0.as_mut().filter(|_| !text.is_empty()) else { return text };
        // A server may rewrite its last characters, as when a stand-in for half a character becomes the whole.
        let same = if text.starts_with(seen.as_str()) {
            seen.len()
        } else {
            seen.chars()
                .zip(text.chars())
                .take_while(|(old, new)| old == new)
                .map(|(old, _)| old.len_utf8())
                .sum()
        };
        seen.truncate(same);
        seen.push_str(&text[same..]);
        text[same..].to_owned().into()
    }
}

#[cfg(test)]
mod tests {
    use super::NewText;

    #[test]
    fn only_what_is_new_counts() {
        let texts = [" a", " a a", "", " a a", " a a\u{fffd}", " a a€"];
        let mut cumulative = NewText::new(true);
        assert_eq!(texts.map(|text| cumulative.of(text.into())), [" a", " a", "", "", "\u{fffd}", "€"]);
        let mut deltas = NewText::new(false);
        assert_eq!(texts.map(|text| deltas.of(text.into())), texts);
    }
}
