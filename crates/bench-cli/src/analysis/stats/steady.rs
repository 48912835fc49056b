//! The steady window: the part of a step in which the load was neither filling nor draining.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::latencies::{Latencies, LatencyHistograms};
use crate::data::plan::StepPlan;
use crate::data::record::Record;
use crate::data::units::{Micros, to_seconds};

/// A window shorter than about one request sees only a part of a cycle of prefill and decode.
const SHORTEST_IN_REQUESTS: f64 = 0.9;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Steady {
    /// The window's length.
    pub duration_s: f64,
    /// The requests that were finished in it, a second.
    pub requests_per_s: f64,
    /// The tokens that were delivered in it, a second.
    pub output_tokens_per_s: Option<f64>,
    /// Of the requests that were due within the window.
    #[serde(flatten)]
    pub latencies: Latencies,
}

/// Takes requests in the order of their ends. The window opens when every user's first request has ended, or
/// without users the first request.
#[derive(Debug, Default)]
pub struct SteadyAccumulator {
    concurrency: Option<u32>,
    /// The conversation that each user is in, and when it began.
    users: HashMap<u32, (u64, Micros)>,
    pub longest_conversation: Micros,
    first_planned: Option<Micros>,
    from: Micros,
    /// The latest end of a request that was taken to lie wholly before the window's end.
    settled_until: Micros,
    to: Option<Micros>,
    requests: f64,
    tokens: Option<f64>,
    lacks_counts: bool,
    latencies: LatencyHistograms,
}

impl SteadyAccumulator {
    pub fn new(plan: &StepPlan) -> Self {
        Self { concurrency: plan.load.pattern.concurrency(), ..Self::default() }
    }

    /// How many users of a closed loop have sent a request.
    pub fn active_users(&self) -> usize {
        self.users.len()
    }

    /// Sets the window's end, before the requests that may reach past it are added.
    pub fn close_at(&mut self, to: Micros) {
        self.to = Some(to.max(self.settled_until));
    }

    pub fn add(&mut self, record: &Record) {
        if self.is_in_first_wave(record) {
            // All that came so far ended before this one, and so lies outside.
            self.from = self.from.max(record.end_us);
            (self.requests, self.tokens, self.latencies) = (0.0, None, LatencyHistograms::default());
        }
        if self.to.is_none() {
            self.settled_until = self.settled_until.max(record.end_us);
        }
        let window = Window { from: self.from, to: self.to.unwrap_or(Micros::MAX) };
        self.lacks_counts |= record.lacks_output_count();
        if !record.is_failed() {
            let share = window.share_of_output(record);
            self.requests += share * share_done(record);
            if let Some(tokens) = record.output_tokens {
                *self.tokens.get_or_insert(0.0) += f64::from(tokens) * share;
            }
        }
        if (window.from..=window.to).contains(&record.planned_us) {
            self.latencies.add(record);
        }
    }

    fn is_in_first_wave(&mut self, record: &Record) -> bool {
        if self.concurrency.is_none() {
            let is_first = self.first_planned.is_none_or(|first| record.planned_us < first);
            self.first_planned = if is_first { Some(record.planned_us) } else { self.first_planned };
            return is_first;
        }
        let last = self.users.get(&record.user).copied();
        let began =
            last.filter(|(index, _)| *index == record.index).map_or(record.start_us, |(_, began)| began);
        self.users.insert(record.user, (record.index, began));
        self.longest_conversation = self.longest_conversation.max(record.end_us.saturating_sub(began));
        last.is_none()
    }

    /// `None` if the step was too short to have a window. `typical_e2e` is in microseconds.
    pub fn summary(&self, typical_e2e: f64) -> Option<Steady> {
        let has_every_user = self.concurrency.is_none_or(|users| self.users.len() >= users as usize);
        let length =
            self.to.unwrap_or(self.settled_until).checked_sub(self.from).filter(|_| has_every_user)?;
        let duration_s = to_seconds(length);
        (length as f64 >= SHORTEST_IN_REQUESTS * typical_e2e.max(1.0)).then(|| Steady {
            duration_s,
            requests_per_s: self.requests / duration_s,
            output_tokens_per_s: self.tokens.filter(|_| !self.lacks_counts).map(|tokens| tokens / duration_s),
            latencies: self.latencies.summary(),
        })
    }
}

/// How much of a request got done: a part, if it was cut off.
fn share_done(record: &Record) -> f64 {
    let part = f64::from(record.output_tokens.unwrap_or(0)) / f64::from(record.asked_output_tokens.max(1));
    if record.is_ok() { 1.0 } else { part.min(1.0) }
}

struct Window {
    from: Micros,
    to: Micros,
}

impl Window {
    /// A stream's tokens are spread evenly over its chunks, and a whole reply's over its time.
    fn share_of_output(&self, record: &Record) -> f64 {
        if record.streamed {
            let inside = record.chunks_us.iter().filter(|at| self.from < **at && **at <= self.to).count();
            return inside as f64 / record.chunks_us.len().max(1) as f64;
        }
        let overlap = record.end_us.min(self.to).saturating_sub(record.start_us.max(self.from));
        overlap as f64 / record.end_us.saturating_sub(record.start_us).max(1) as f64
    }
}
