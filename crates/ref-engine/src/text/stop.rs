//! Ends an answer at a stop string, which may be spread over several tokens.

pub struct StopStrings {
    strings: Vec<String>,
    /// The end of the text so far, where it could be the start of a stop string.
    held: String,
}

impl StopStrings {
    pub fn new(mut strings: Vec<String>) -> Self {
        strings.retain(|string| !string.is_empty());
        Self { strings, held: String::new() }
    }

    /// The text that is now safe to send, and the stop string that follows it, if one does.
    pub fn push(&mut self, text: &str, is_last: bool) -> (String, Option<String>) {
        self.held.push_str(text);
        let found = self.strings.iter().filter_map(|string| Some((self.held.find(string)?, string))).min();
        let could_start =
            |&at: &usize| !is_last && self.strings.iter().any(|string| string.starts_with(&self.held[at..]));
        let end =
            found.map(|(at, _)| at).or_else(|| self.held.char_indices().map(|(at, _)| at).find(could_start));
        (self.held.drain(..end.unwrap_or(self.held.len())).collect(), found.map(|(_, string)| string.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holds_back_only_what_could_be_a_stop_string() {
        let mut stops = StopStrings::new(vec!["énd".into(), String::new(), "d!".into()]);
        assert_eq!(stops.push("the é", false), ("the ".into(), None));
        assert_eq!(stops.push("clair én", false), ("éclair ".into(), None));
        assert_eq!(stops.push("d! more", false), (String::new(), Some("énd".into())));
    }

    #[test]
    fn the_last_token_releases_what_was_held() {
        let mut stops = StopStrings::new(vec!["end".into()]);
        assert_eq!(stops.push("e", false), (String::new(), None));
        assert_eq!(stops.push("n", true), ("en".into(), None));
    }
}
