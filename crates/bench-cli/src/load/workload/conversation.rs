//! A conversation as it is planned, in no protocol's terms.

use crate::data::record::Record;
use crate::data::units::Micros;
use crate::load::message::{Message, Role};

pub const DEFAULT_INPUT_TOKENS: u32 = 256;
pub const DEFAULT_OUTPUT_TOKENS: u32 = 128;
/// English text under common tokenizers.
pub const BYTES_A_TOKEN: usize = 4;

pub type Conversations = Box<dyn Iterator<Item = Conversation> + Send>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// When a trace or a script starts it.
    pub at: Micros,
    pub opening: Prompt,
    pub follow_ups: Vec<Turn>,
    /// Another shard sends it. It only keeps its place in the count, and has no text.
    pub is_foreign: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prompt {
    pub messages: Vec<Message>,
    /// Overrides the target's model.
    pub model: Option<String>,
    /// The length that the prompt was built to have.
    pub input_tokens: Option<u32>,
    pub output_tokens: u32,
    /// How much of its start repeats another prompt on purpose.
    pub shared_tokens: u32,
    pub hang_up_after: Option<Micros>,
}

/// What the user says after an answer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Turn {
    pub think_time: Micros,
    /// The soonest that it is sent, counted from the conversation's planned start.
    pub not_before: Micros,
    /// Its messages are added to the history, unless it `is_whole`.
    pub prompt: Prompt,
    /// The prompt holds its history already.
    pub is_whole: bool,
}

impl Turn {
    /// How long the user waits after an answer that ended at `answered`, in a conversation planned for `started`.
    pub fn wait(&self, started: Micros, answered: Micros) -> Micros {
        self.think_time.max(started.saturating_add(self.not_before).saturating_sub(answered))
    }
}

impl Prompt {
    pub fn text(&self) -> String {
        Message::joined(&self.messages)
    }

    /// The part of a record that is known before sending.
    pub fn record(&self, streamed: bool) -> Record {
        Record {
            model: self.model.clone(),
            streamed,
            asked_input_tokens: self.input_tokens,
            asked_output_tokens: self.output_tokens,
            shared_tokens: self.shared_tokens,
            ..Record::default()
        }
    }

    /// Grows the history by the last answer and the next turn. After a failure or an empty answer the turn joins
    /// the unanswered one, since templates insist that roles alternate and strict servers refuse an empty message.
    pub fn continue_with(&mut self, answer: Option<&String>, last: &Record, next: Turn) {
        if next.is_whole {
            // Text begins with the last prompt; a length has its shared blocks counted already.
            let resent = last.input_tokens.filter(|_| next.prompt.input_tokens.is_none());
            let shared_tokens = resent.unwrap_or(next.prompt.shared_tokens);
            *self = Self { model: self.model.take(), shared_tokens, ..next.prompt };
            return;
        }
        let answer = answer.filter(|answer| !answer.trim().is_empty());
        self.messages.extend(answer.map(|answer| Message { role: Role::Assistant, content: answer.clone() }));
        match self.messages.last_mut().filter(|_| answer.is_none()) {
            Some(unanswered) => {
                let text = next.prompt.text();
                let gap = if text.starts_with(char::is_whitespace) { "" } else { "\n\n" };
                unanswered.content.extend([gap, &*text]);
            }
            None => self.messages.extend(next.prompt.messages),
        }
        let resent = answer.and(last.output_tokens).unwrap_or(0);
        let history = last.input_tokens.map(|input| input.saturating_add(resent));
        self.shared_tokens = history.unwrap_or(self.shared_tokens);
        (self.input_tokens, self.output_tokens) = (None, next.prompt.output_tokens);
    }
}
