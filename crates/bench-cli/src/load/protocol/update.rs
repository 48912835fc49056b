//! What one message of a reply says, in no protocol's terms.

use std::borrow::Cow;

/// What one message says. However many kinds of output it holds, it is one chunk.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Update<'a> {
    pub text: Cow<'a, str>,
    pub reasoning: Cow<'a, str>,
    pub tool_call: Cow<'a, str>,
    pub usage: Usage,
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
        !(self.text.is_empty() && self.reasoning.is_empty() && self.tool_call.is_empty())
    }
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
