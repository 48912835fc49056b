//! One item of any known format, as the requests that it stands for.
//!
//! A file's fingerprint is taken over these types as JSON, so a new field must be left out where it is absent.

use serde::{Deserialize, Serialize};

use crate::data::class::ClassName;
use crate::data::data_file::{Contents, Longest, SampleTotals};
use crate::data::units::Micros;
use crate::load::constraints::Tools;
use crate::load::media::MediaKind;
use crate::load::message::{Message, Role};
use crate::load::workload::lengths::{BYTES_A_TOKEN, DEFAULT_OUTPUT_TOKENS};

/// The requests of one conversation, or a part of them where rows share a session.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// In microseconds from any origin.
    pub at: Option<i64>,
    pub session: Option<String>,
    pub turns: Vec<RowTurn>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tools: Option<Box<Tools>>,
    /// What a reranker is to rank by the row's text.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub documents: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<ClassName>,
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
    /// In an agent's session, the earlier turns that it waits for. `delay` then counts from the last of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<Vec<u32>>,
    /// In place of the row's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tools: Option<Box<Tools>>,
    /// OpenAI's `json_schema` object, which the answer is held to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub format: Option<Box<serde_json::Value>>,
}

/// The id of a request, and that of the one that it follows.
pub type ChatIds = (u64, u64);

impl RowTurn {
    pub fn new(input: Input, output: Output) -> Self {
        Self { delay: 0, input, output, at: None, after: None, tools: None, format: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Input {
    /// What is added to the conversation.
    Messages(Vec<Message>),
    /// The whole prompt's length, history included, and the ids of its blocks.
    Length {
        tokens: u32,
        blocks: Vec<u64>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        sharing: Option<Sharing>,
    },
    /// The recorded answer to the turn before, and what is added after it.
    Continuation(Vec<Message>),
}

/// What a trace says about a prompt's blocks, where that need not be worked out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Sharing {
    BlockTokens(u32),
    /// There are no ids. So many tokens repeat the start of the session's last prompt, or in a lone request that of others.
    Prefix(u32),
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

    /// Takes in a later row of its session.
    pub fn continue_with(&mut self, later: Self) {
        let tools = later.tools.filter(|tools| Some(tools) != self.tools.as_ref());
        self.turns.extend(
            later.turns.into_iter().map(|turn| RowTurn { tools: turn.tools.or(tools.clone()), ..turn }),
        );
    }

    /// Roughly, in bytes of memory.
    pub fn size(&self) -> usize {
        let turn = |turn: &RowTurn| {
            let answer = if let Output::Like(answer) = &turn.output { answer.len() } else { 0 };
            size_of::<RowTurn>() + turn.input.size() + answer + tool_bytes(&turn.tools)
        };
        let documents = self.documents.iter().map(String::len);
        size_of::<Self>()
            + tool_bytes(&self.tools)
            + self.turns.iter().map(turn).chain(documents).sum::<usize>()
    }

    pub fn first_messages(&self) -> &[Message] {
        self.turns.first().map_or(&[], |turn| turn.input.messages())
    }

    /// Whether it is one request whose `messages` hold earlier turns and their answers.
    pub fn holds_history(&self) -> bool {
        matches!(&self.turns[..], [only] if only.input.has_answer()) && self.session.is_none()
    }

    /// Makes a request of each of the user's turns in a row that `holds_history`.
    pub fn split_history(&mut self) {
        let [RowTurn { input: Input::Messages(messages), output, format, .. }] = &self.turns[..] else {
            return;
        };
        let mut turns = dialogue_turns(messages.clone(), false);
        for turn in &mut turns {
            turn.format.clone_from(format);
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
        let mut history = tool_bytes(&self.tools) as f64 / BYTES_A_TOKEN as f64;
        for (place, turn) in self.turns.iter().enumerate() {
            let input = match &turn.input {
                Input::Length { tokens, .. } => f64::from(*tokens),
                text => text.messages().iter().map(|message| tokens_of(&message.text())).sum(),
            };
            let output = match &turn.output {
                Output::Tokens(tokens) => f64::from(*tokens),
                Output::Like(answer) => tokens_of(answer),
                Output::Unknown => DEFAULT_OUTPUT_TOKENS.into(),
            };
            let is_whole = turn.after.is_some() || turn.input.has_answer();
            let prompt = match turn.input {
                Input::Length { .. } => input,
                Input::Messages(_) if is_whole && place > 0 => input,
                _ => history + input,
            };
            let is_answer_recorded =
                matches!(self.turns.get(place + 1), Some(RowTurn { input: Input::Continuation(_), .. }));
            history = prompt + if is_answer_recorded { 0.0 } else { output };
            totals.input_tokens += if turn.after.is_some() { prompt } else { input };
            totals.output_tokens += output;
            if let Some(before) = place.checked_sub(1).map(|before| &self.turns[before]) {
                let gap = turn
                    .after
                    .as_ref()
                    .and(turn.at)
                    .zip(before.at)
                    .map_or(0, |(at, before)| at.abs_diff(before));
                totals.add_pause(turn.delay.max(gap));
            }
            totals.longest_by_turn.resize(totals.longest_by_turn.len().max(place + 1), Longest::default());
            let longest = &mut totals.longest_by_turn[place];
            *longest = Longest {
                prompt: longest.prompt.max(prompt),
                with_answer: longest.with_answer.max(prompt + output),
            };
        }
        if let Some(class) = &self.class {
            *totals.requests_by_class.entry(class.clone()).or_default() += self.turns.len() as u64;
        }
        self.note_contents(&mut totals.holds);
    }

    fn note_contents(&self, holds: &mut Contents) {
        let messages = || self.turns.iter().flat_map(|turn| turn.input.messages());
        let has = |kind| messages().flat_map(Message::media).any(|media| media.kind == kind);
        holds.agent_sessions |= self.turns.iter().any(|turn| turn.after.is_some());
        holds.lengths |= self.turns.iter().any(|turn| matches!(turn.input, Input::Length { .. }));
        holds.schemas |= self.turns.iter().any(|turn| turn.format.is_some());
        holds.tools |= self.tools.is_some() || self.turns.iter().any(|turn| turn.tools.is_some());
        holds.images |= has(MediaKind::Image);
        holds.audio |= has(MediaKind::Audio);
        holds.links |= messages().flat_map(Message::media).any(|media| media.link().is_some());
        holds.rows_without_audio |= !has(MediaKind::Audio);
        holds.documents |= !self.documents.is_empty();
    }
}

impl Input {
    pub fn messages(&self) -> &[Message] {
        match self {
            Self::Messages(messages) | Self::Continuation(messages) => messages,
            Self::Length { .. } => &[],
        }
    }

    pub fn size(&self) -> usize {
        let blocks = if let Self::Length { blocks, .. } = self { size_of_val(&blocks[..]) } else { 0 };
        blocks + self.messages().iter().map(Message::size).sum::<usize>()
    }

    pub fn has_answer(&self) -> bool {
        self.messages().iter().any(|message| message.role == Role::Assistant)
    }
}

fn tool_bytes(tools: &Option<Box<Tools>>) -> usize {
    tools.as_ref().map_or(0, |tools| tools.bytes)
}

/// FNV-1a: unlike the standard library's hasher, the same in every release.
pub fn stable_hash(text: &str) -> u64 {
    text.bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// Each answer is a request, as long as that answer. One that calls tools stays in the history as it was recorded,
/// since the results that follow answer its calls; with `keeps_answers` every one does.
pub fn dialogue_turns(dialogue: Vec<Message>, keeps_answers: bool) -> Vec<RowTurn> {
    let (mut turns, mut pending) = (Vec::new(), Vec::<Message>::new());
    // Tells whether a request has been made yet.
    let mut close = |pending: &mut Vec<Message>, output| {
        // An export may begin in the middle, with an answer.
        if pending.iter().any(|message| matches!(message.role, Role::User | Role::Tool)) {
            let messages = std::mem::take(pending);
            let input =
                if messages[0].role == Role::Assistant { Input::Continuation } else { Input::Messages };
            turns.push(RowTurn::new(input(messages), output));
        }
        !turns.is_empty()
    };
    let says_something = |message: &Message| {
        message.role == Role::Tool || message.media().next().is_some() || !message.text().trim().is_empty()
    };
    for message in dialogue.into_iter().filter(says_something) {
        match (message.role, pending.last_mut()) {
            (Role::Assistant, Some(last)) if last.role == Role::Assistant => last.parts.extend(message.parts),
            (Role::Assistant, _) => {
                if close(&mut pending, Output::Like(message.text().into()))
                    && (keeps_answers || message.calls().next().is_some())
                {
                    pending.push(message);
                }
            }
            (role, Some(last)) if last.role == role && role != Role::Tool => last.absorb(message, "\n\n"),
            _ => pending.push(message),
        }
    }
    close(&mut pending, Output::Unknown);
    turns
}
