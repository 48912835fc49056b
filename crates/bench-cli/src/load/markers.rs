//! A word that only one prompt holds. If it turns up in another request's answer, that request has read this one.
//!
//! It spells out its request's place and a checksum, so no list of them is kept, and a model that copies its own
//! marker badly does not hit on another.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::workload::{Conversation, Conversations};

const LEAD: &str = "ZQ";
/// No vowels, so that no marker is a word.
const LETTERS: &[u8; 20] = b"BCDFGHJKLMNPRSTVWXYZ";
const PLACE_LETTERS: u32 = 5;
const CHECK_LETTERS: u32 = 5;
const REQUESTS_A_STEP: u64 = 8000;
/// The second half keeps a model talking that cannot be told to ignore its end token.
const INSTRUCTION: &str = "Repeat this code, then tell a long story:";

fn spelt(number: u64, letters: u32) -> impl Iterator<Item = char> {
    let base = LETTERS.len() as u64;
    (0..letters).map(move |place| char::from(LETTERS[(number / base.pow(place) % base) as usize]))
}

fn with_checksum(place: &str) -> String {
    let mut hasher = DefaultHasher::new();
    place.hash(&mut hasher);
    format!("{LEAD}{place}{}", spelt(hasher.finish(), CHECK_LETTERS).collect::<String>())
}

fn marker(step: usize, index: u64) -> String {
    with_checksum(
        &spelt(step as u64 * REQUESTS_A_STEP + index % REQUESTS_A_STEP, PLACE_LETTERS).collect::<String>(),
    )
}

/// Puts a marker in place of each prompt's last words, and of its first unless that belongs to a shared prefix.
pub fn mark(conversations: Conversations, step: usize) -> Conversations {
    let marked = move |(index, mut conversation): (usize, Conversation)| {
        let prompt = &mut conversation.opening;
        let (is_identical, is_shared) =
            (Some(prompt.shared_tokens) >= prompt.input_tokens, prompt.shared_tokens > 0);
        if let Some(message) = prompt.messages.last_mut().filter(|_| !is_identical) {
            let (text, marker) = (message.text_mut(), marker(step, index as u64));
            let ending = format!(" {INSTRUCTION} {marker}");
            let replaced = ending.matches(' ').count() + usize::from(!is_shared);
            let kept = text.rmatch_indices(' ').nth(replaced - 1).map_or(0, |(at, _)| at);
            text.replace_range(kept.., &ending);
            if !is_shared {
                text.insert_str(0, &format!(" {marker}"));
            }
        }
        conversation
    };
    Box::new(conversations.enumerate().map(marked))
}

/// Whether the text holds the marker of any request but this one.
pub fn holds_foreign(text: &str, step: usize, index: u64) -> bool {
    let is_foreign = |at: usize| {
        let word =
            text.get(at..at + LEAD.len() + (PLACE_LETTERS + CHECK_LETTERS) as usize)?.to_ascii_uppercase();
        let place = word.get(LEAD.len()..LEAD.len() + PLACE_LETTERS as usize)?;
        Some(with_checksum(place) == word && word != marker(step, index))
    };
    text.match_indices(LEAD).chain(text.match_indices("zq")).any(|(at, _)| is_foreign(at) == Some(true))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::message::Message;
    use crate::load::workload::Prompt;

    #[test]
    fn a_marked_prompt_keeps_its_length_and_is_foreign_to_every_other_request() {
        let opening = Prompt {
            messages: vec![Message::user(" word".repeat(30))],
            input_tokens: Some(30),
            ..Prompt::default()
        };
        let unmarked = std::iter::repeat_n(Conversation { opening, ..Conversation::default() }, 2);
        let text = mark(Box::new(unmarked), 7).last().unwrap().opening.text();
        assert_eq!(text.split_whitespace().count(), 30);
        assert!(!holds_foreign(&text, 7, 1));
        assert!(holds_foreign(&text, 7, 0) && holds_foreign(&text.to_lowercase(), 8, 1));
    }

    #[test]
    fn a_badly_copied_marker_is_nobodys() {
        let own = marker(7, 1);
        for place in 2..own.len() {
            for letter in LETTERS.map(char::from) {
                let copy = format!("{}{letter}{}", &own[..place], &own[place + 1..]);
                assert!(!holds_foreign(&copy, 7, 1), "{copy}");
            }
        }
        assert!(!holds_foreign("ZQééééééé ZQ", 7, 1));
    }
}
