//! A load that is to be played many times: all of a short one, or the busiest part of a long one.

use super::play::{MOST_AT_ONCE, MOST_REQUESTS};
use super::traffic::{Session, Traffic};
use crate::data::costs::Extras;
use crate::data::units::Micros;

/// In so many requests chance evens out.
pub const LONG_LOAD: usize = 4000;
/// The users of a closed loop each get so many sessions, so that their start does not decide it.
const SESSIONS_A_USER: usize = 4;
/// An answer's token takes about so many times as much of a busy server as a prompt's.
const OUTPUT_WEIGHT: f64 = 5.0;

#[derive(Clone)]
pub struct TrafficExcerpt {
    sessions: Vec<Session>,
    users: Option<u32>,
    max_concurrency: Option<u32>,
    deadline: Option<Micros>,
    extras: Extras,
    /// It begins where the load does.
    pub is_from_the_start: bool,
}

impl TrafficExcerpt {
    pub fn of(traffic: Traffic) -> Self {
        let Traffic { sessions, users, max_concurrency, deadline, extras, .. } = traffic;
        let is_due = |session: &Session| users.is_some() || deadline.is_none_or(|end| session.at < end);
        let mut sessions = sessions.take_while(is_due).take(MOST_REQUESTS).peekable();
        let fewest = users.map_or(0, |users| (users as usize).min(MOST_AT_ONCE) * SESSIONS_A_USER);
        // Each with whether more follow.
        let mut next_part = || {
            let (mut part, mut calls) = (Vec::new(), 0);
            while let Some(session) = sessions.next_if(|_| calls < LONG_LOAD || part.len() < fewest) {
                calls += session.calls.len();
                part.push(session);
            }
            (part, sessions.peek().is_some())
        };
        let (mut busiest, is_long) = next_part();
        if !is_long || users.is_some() {
            return Self {
                sessions: busiest,
                users,
                max_concurrency,
                deadline,
                extras,
                is_from_the_start: true,
            };
        }
        while let (part, true) = next_part() {
            if tokens_a_second(&part) > tokens_a_second(&busiest) {
                busiest = part;
            }
        }
        let start = busiest.first().map_or(0, |first| first.at);
        busiest.iter_mut().for_each(|session| session.at = session.at.saturating_sub(start));
        Self { sessions: busiest, users, max_concurrency, deadline: None, extras, is_from_the_start: false }
    }

    pub fn traffic(&self) -> Traffic<'_> {
        let Self { users, max_concurrency, deadline, extras, .. } = *self;
        Traffic { users, max_concurrency, deadline, extras, ..Traffic::open(self.sessions.iter().cloned()) }
    }

    pub(super) fn without(&self, class: &str) -> Self {
        let mut others = self.clone();
        others
            .sessions
            .retain(|session| session.calls.iter().all(|call| call.class.as_deref() != Some(class)));
        others
    }
}

fn tokens_a_second(sessions: &[Session]) -> f64 {
    let calls = sessions.iter().flat_map(|session| session.calls.iter());
    let tokens =
        calls.map(|call| f64::from(call.input_tokens) + OUTPUT_WEIGHT * f64::from(call.output_tokens));
    let time =
        sessions.first().zip(sessions.last()).map_or(0, |(first, last)| last.at.saturating_sub(first.at));
    tokens.sum::<f64>() / (time + 1) as f64
}
