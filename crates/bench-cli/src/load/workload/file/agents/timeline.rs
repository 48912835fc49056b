//! Which of a session's requests wait for which, going by when they were recorded.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::data::units::{Micros, Span};
use crate::load::workload::file::row::RowTurn;

/// So many requests wait for one by name. Beyond them, a wide fan-out after a wide fan-in waits only for the request
/// that ended last, or the lists would grow with the square.
const MOST_WAITERS: u32 = 64;

/// A session's requests with the times at which they were recorded, in microseconds.
#[derive(Default)]
pub struct RecordedSession {
    pub turns: Vec<RowTurn>,
    /// The start and end of each.
    times: Vec<(i64, i64)>,
}

impl RecordedSession {
    /// Gives its number. Its pause is the time from the end of the last that it waits for, unless one is `stated`.
    pub fn push(
        &mut self,
        turn: RowTurn,
        after: Vec<u32>,
        (start, end): (i64, i64),
        stated: Option<Micros>,
    ) -> u32 {
        self.times.push((start, end));
        let free_at = after.iter().map(|earlier| self.end_of(*earlier)).max().unwrap_or(self.times[0].0);
        let delay = stated.unwrap_or(start.saturating_sub(free_at).max(0).cast_unsigned());
        self.turns.push(RowTurn { delay: delay.min(Span::LONGEST), after: Some(after), ..turn });
        self.turns.len() as u32 - 1
    }

    pub fn end_of(&self, number: u32) -> i64 {
        self.times[number as usize].1
    }
}

/// The requests that a later one may have waited for.
#[derive(Default)]
pub struct Frontier {
    /// Each with the time from which it counts as ended.
    running: BinaryHeap<Reverse<(i64, u32)>>,
    /// The same of those that have ended and that no other such waited for, and how many wait for each.
    ended: Vec<(i64, u32, u32)>,
}

impl Frontier {
    pub fn add(&mut self, number: u32, ended_by: i64) {
        self.running.push(Reverse((ended_by, number)));
    }

    /// What a request that began at `start` waits for. Requests are asked about in the order of their starts.
    pub fn awaited_at(&mut self, start: i64, timeline: &RecordedSession) -> Vec<u32> {
        while let Some(Reverse((end, number))) = self.running.peek().copied().filter(|next| next.0.0 <= start)
        {
            self.running.pop();
            self.ended.push((end, number, 0));
        }
        let newest = self.ended.iter().map(|(_, number, _)| *number).max().unwrap_or(0);
        let last_ended = self.ended.last().map(|(_, number, _)| *number);
        self.ended.retain_mut(|(end, number, waiters)| {
            *waiters += 1;
            let is_implied = *number != newest && *end <= timeline.times[newest as usize].0;
            !is_implied && (*waiters <= MOST_WAITERS || Some(*number) == last_ended)
        });
        self.ended.iter().map(|(_, number, _)| *number).collect()
    }
}
