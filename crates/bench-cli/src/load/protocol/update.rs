//! What one message of a reply says, in no protocol's terms.

use std::borrow::Cow;

use super::json;

/// The finish reason of an answer that reached its limit, whatever the API calls that.
const AT_LIMIT: &str = "length";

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
}

impl Update<'_> {
    pub(super) fn end() -> Self {
        Self { end: true, ..Self::default() }
    }

    pub fn has_output(&self) -> bool {
        !(self.text.is_empty() && self.reasoning.is_empty() && self.tool_call.is_empty())
    }
}

/// Gives `at_limit`, the API's word for an answer that reached its limit, the name that all APIs share.
pub fn finish_reason<'a>(reason: Option<json::Text<'a>>, at_limit: &str) -> Option<Cow<'a, str>> {
    json::non_empty(reason).map(|reason| if reason == at_limit { AT_LIMIT.into() } else { reason })
}

/// The server's running totals; absent means unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The whole prompt, its cached part included.
    pub input: Option<u32>,
    pub cached: Option<u32>,
    pub output: Option<u32>,
}
