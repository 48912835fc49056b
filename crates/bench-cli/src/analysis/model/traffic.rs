//! A load as the model sees it: requests by their lengths, and what each waits for.

use crate::data::units::Micros;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    pub input_tokens: u32,
    pub output_tokens: u32,
    /// How much of the prompt an earlier request has left in the cache.
    pub shared_tokens: u32,
    /// That earlier request is one of its own session, so no other running request holds those tokens.
    pub shares_own_history: bool,
    /// The earlier calls of its session that must have ended.
    pub after: Vec<u32>,
    pub pause: Micros,
    /// The soonest that it is sent, counted from its session's start.
    pub not_before: Micros,
    pub hang_up_after: Option<Micros>,
    /// Absent where replicas take sessions in turn.
    pub replica: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Session {
    /// In a closed loop, this counts only for each user's first.
    pub at: Micros,
    pub calls: Vec<Call>,
}

pub struct Traffic<'a> {
    /// In the order of their starts.
    pub sessions: Box<dyn Iterator<Item = Session> + 'a>,
    /// Present in a closed loop.
    pub users: Option<u32>,
    pub max_concurrency: Option<u32>,
    pub deadline: Option<Micros>,
}

impl Call {
    pub fn new(input_tokens: u32, output_tokens: u32) -> Self {
        Self { input_tokens, output_tokens, ..Self::default() }
    }
}

impl<'a> Traffic<'a> {
    /// Each session starts at its time, and all run to their ends.
    pub fn open(sessions: impl Iterator<Item = Session> + 'a) -> Self {
        Self { sessions: Box::new(sessions), users: None, max_concurrency: None, deadline: None }
    }
}
