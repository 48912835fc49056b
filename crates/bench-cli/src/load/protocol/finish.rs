//! What the reason that a server gives for ending an answer means.

use std::borrow::Cow;

use super::json::{Text, non_empty};
pub use crate::data::record::AT_LIMIT;
use crate::data::record::{Fault, FaultKind};

/// What some servers write until the answer ends.
const UNFINISHED: [&str; 3] = ["null", "none", "not_finished"];
/// The ends that the APIs document: by the model, a stop string, a tool call, a limit or a content filter.
const ORDINARY: &str = "stop eos eos_token end end_turn complete completed finished word stop_sequence \
    tool_call tool_calls tool_use function_call pause_turn \
    length limit max_tokens max_output_tokens max_length model_length model_context_window_exceeded \
    content_filter refusal";
/// Parts of reasons, as in `network_error` and `insufficient_system_resource`.
const ERROR_WORDS: [&str; 9] =
    ["error", "abort", "cancel", "fail", "timeout", "timed_out", "overload", "interrupt", "insufficient"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Ordinary,
    Error,
    /// A failure only if the answer is short.
    Unknown,
}

impl Finish {
    pub fn of(reason: &str) -> Self {
        let reason = reason.to_ascii_lowercase();
        if ORDINARY.split(' ').any(|ordinary| ordinary == reason) {
            Self::Ordinary
        } else if ERROR_WORDS.iter().any(|word| reason.contains(word)) {
            Self::Error
        } else {
            Self::Unknown
        }
    }
}

/// The fault of an answer whose reason tells of an error.
pub fn error_in(reason: &str) -> Option<Fault> {
    (Finish::of(reason) == Finish::Error).then(|| {
        Fault::new(FaultKind::StreamError, format!("the server finished with the reason \"{reason}\""))
    })
}

pub fn is_given(reason: &str) -> bool {
    !reason.is_empty() && !UNFINISHED.iter().any(|word| reason.eq_ignore_ascii_case(word))
}

/// Gives `at_limit`, the API's word for an answer that reached its limit, the name that all APIs share.
pub fn finish_reason<'a>(reason: Option<Text<'a>>, at_limit: &str) -> Option<Cow<'a, str>> {
    let reason = non_empty(reason).filter(|reason| is_given(reason))?;
    Some(if reason == at_limit { AT_LIMIT.into() } else { reason })
}
