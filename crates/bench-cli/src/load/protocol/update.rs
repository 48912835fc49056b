//! What one message of a reply says, in no protocol's terms.

use std::borrow::Cow;

use serde_json::{Map, Value};

use super::origin::Origin;

/// What one message says. However many kinds of output it holds, it is one chunk.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Update<'a> {
    pub text: Cow<'a, str>,
    pub reasoning: Cow<'a, str>,
    pub tool_call: Cow<'a, str>,
    /// The same calls, taken apart.
    pub calls: Vec<CallPiece>,
    /// How many inputs got their embedding, score or transcript.
    pub results: Option<u32>,
    /// The highest index among those inputs.
    pub last_result: Option<u64>,
    /// The length of the sound, as the server measured it.
    pub audio_s: Option<f64>,
    pub usage: Usage,
    pub origin: Option<Box<Origin>>,
    /// `usage` is a sum over the results, and so is too low if some were left out.
    pub counts_by_result: bool,
    /// Absent in the APIs that `vllm bench serve` does not speak.
    pub vllm: Option<VllmReading>,
    /// After this, a cleanly ended body is a success.
    pub finish_reason: Option<Cow<'a, str>>,
    /// The protocol's own end marker.
    pub end: bool,
    /// Which of several answers to one request it belongs to.
    pub choice: u32,
    /// Further answers in the same message. `usage` covers them too.
    pub other_choices: Vec<Update<'a>>,
}

impl Update<'_> {
    pub(super) fn end() -> Self {
        Self { end: true, ..Self::default() }
    }

    /// Its own choice, and then the others.
    pub fn choices(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.other_choices)
    }

    pub fn has_output(&self) -> bool {
        self.results.is_some()
            || !(self.text.is_empty() && self.reasoning.is_empty() && self.tool_call.is_empty())
    }

    pub(super) fn add_call(&mut self, piece: CallPiece) {
        self.tool_call.to_mut().extend([&*piece.name, &*piece.arguments]);
        self.calls.push(piece);
    }
}

/// A tool call, or the part of one that a chunk holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CallPiece {
    /// Which of the answer's calls it belongs to. Without it, a name begins a new call.
    pub index: Option<u32>,
    pub id: String,
    pub name: String,
    pub arguments: String,
    /// Its other fields.
    pub attached: Map<String, Value>,
}

/// How the client of `vllm bench serve` reads a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VllmReading {
    /// It takes the message for a token, whether or not that has text.
    pub is_timed: bool,
    /// The count as the server wrote it.
    pub output_tokens: Option<u32>,
    /// It fails a stream of this API that lacks its last event.
    pub needs_end: bool,
}

/// The server's running totals; absent means unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The whole prompt, its cached part included.
    pub input: Option<u32>,
    pub cached: Option<u32>,
    /// Reasoning included.
    pub output: Option<u32>,
    pub reasoning: Option<u32>,
}
