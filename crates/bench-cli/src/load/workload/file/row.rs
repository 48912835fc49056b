//! One item of any known format, as the requests that it stands for.
//!
//! A file's fingerprint is taken over these types as JSON, so a new field must be left out where it is absent.

use serde::{Deserialize, Serialize};

use crate::data::data_file::SampleTotals;
use crate::data::units::Micros;
use crate::load::message::{Message, Role};
use crate::load::workload::conversation::{BYTES_A_TOKEN, DEFAULT_OUTPUT_TOKENS};

/// The requests of one conversation, or a part of them where rows share a session.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// In microseconds from any origin.
    pub at: Option<i64>,
    pub session: Option<String>,
    pub turns: Vec<RowTurn>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RowTurn {
    /// After the answer before it.
    pub delay: Micros,
    pub input: Input,
    pub output: Output,
    /// When a trace has it sent, if the answer before it has come by then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub at: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Input {
    /// What is added to the conversation.
    Messages(Vec<Message>),
    /// The whole prompt's length, history included, and the ids of its blocks.
    Length { tokens: u32, blocks: Vec<u64> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Output {
    Tokens(u32),
    /// As long as this answer.
    Like(String),
    Unknown,
}

impl Row {
    /// Logs record a failed request with no tokens, and chat exports hold conversations in which no user speaks.
    pub fn asks_nothing(&self) -> bool {
        let is_void = |turn: &RowTurn| {
            turn.output == Output::Tokens(0) || matches!(turn.input, Input::Length { tokens: 0, .. })
        };
        self.turns.is_empty() || self.turns.iter().any(is_void)
    }

    /// Roughly, in bytes of memory.
    pub fn size(&self) -> usize {
        let input = |input: &Input| match input {
            Input::Messages(messages) => {
                messages.iter().map(|message| size_of::<Message>() + message.content.len()).sum()
            }
            Input::Length { blocks, .. } => size_of_val(&blocks[..]),
        };
        let output = |output: &Output| if let Output::Like(answer) = output { answer.len() } else { 0 };
        size_of::<Self>()
            + self
                .turns
                .iter()
                .map(|turn| size_of::<RowTurn>() + input(&turn.input) + output(&turn.output))
                .sum::<usize>()
    }

    /// Whether it is one request whose `messages` hold earlier turns and their answers.
    pub fn holds_history(&self) -> bool {
        matches!(&self.turns[..], [only] if only.input.has_answer()) && self.session.is_none()
    }

    /// Makes a request of each of the user's turns in a row that `holds_history`.
    pub fn split_history(&mut self) {
        let [RowTurn { input: Input::Messages(messages), output, .. }] = &self.turns[..] else { return };
        let mut turns = dialogue_turns(messages.clone());
        for turn in &mut turns {
            if matches!(output, Output::Tokens(_)) || turn.output == Output::Unknown {
                turn.output = output.clone();
            }
        }
        if !turns.is_empty() {
            self.turns = turns;
        }
    }

    pub fn add_to(&self, totals: &mut SampleTotals) {
        let tokens_of = |text: &str| text.len() as f64 / BYTES_A_TOKEN as f64;
        *totals.conversations_by_turns.entry(self.turns.len() as u64).or_default() += 1;
        for at in self.turns.iter().filter_map(|turn| turn.at).chain(self.at) {
            totals.times = Some(totals.times.map_or((at, at), |(first, last)| (first.min(at), last.max(at))));
        }
        for turn in &self.turns {
            totals.input_tokens += match &turn.input {
                Input::Length { tokens, .. } => f64::from(*tokens),
                Input::Messages(messages) => messages.iter().map(|message| tokens_of(&message.content)).sum(),
            };
            totals.output_tokens += match &turn.output {
                Output::Tokens(tokens) => f64::from(*tokens),
                Output::Like(answer) => tokens_of(answer),
                Output::Unknown => DEFAULT_OUTPUT_TOKENS.into(),
            };
        }
    }
}

impl Input {
    pub fn messages(&self) -> &[Message] {
        match self {
            Self::Messages(messages) => messages,
            Self::Length { .. } => &[],
        }
    }

    pub fn has_answer(&self) -> bool {
        self.messages().iter().any(|message| message.role == Role::Assistant)
    }
}

/// FNV-1a: unlike the standard library's hasher, the same in every release.
pub fn stable_hash(text: &str) -> u64 {
    text.bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// Each of the user's turns is a request, as long as the answer that followed it.
pub fn dialogue_turns(dialogue: Vec<Message>) -> Vec<RowTurn> {
    let (mut turns, mut pending) = (Vec::new(), Vec::<Message>::new());
    let mut close = |pending: &mut Vec<Message>, output| {
        // An export may begin in the middle, with an answer.
        if pending.iter().any(|message| message.role == Role::User) {
            turns.push(RowTurn {
                delay: 0,
                input: Input::Messages(std::mem::take(pending)),
                output,
                at: None,
            });
        }
    };
    for message in dialogue.into_iter().filter(|message| !message.content.trim().is_empty()) {
        match (message.role, pending.last_mut()) {
            (Role::Assistant, _) => close(&mut pending, Output::Like(message.content)),
            (role, Some(last)) if last.role == role => last.content.extend(["\n\n", &message.content]),
            _ => pending.push(message),
        }
    }
    close(&mut pending, Output::Unknown);
    turns
}
