//! How long whole sessions took, and how much of that they waited for the model.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::histogram::Histogram;
use super::latencies::Distribution;
use crate::data::record::{Outcome, Record};
use crate::data::units::Micros;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct SessionSummary {
    /// The sessions that began.
    pub started: u64,
    /// Those whose every request was sent and ended, well or not. The other figures are of these.
    pub finished: u64,
    /// From the first request's planned start to the last one's end.
    pub duration_ms: Option<Distribution>,
    /// The share of that time in which a request of the session was due and had not ended.
    pub waiting_share: Option<f64>,
}

/// The order of the requests plays no part.
#[derive(Debug, Default)]
pub struct SessionAccumulator {
    /// The planned start and the end of each request so far, by conversation.
    open: HashMap<u64, Vec<(Micros, Micros)>>,
    durations: Histogram,
    waiting: f64,
}

impl SessionAccumulator {
    pub fn add(&mut self, record: &Record) {
        let Some(turns) = record.turns else { return };
        let requests = self.open.entry(record.index).or_default();
        if record.outcome != Outcome::CutOff || record.cancelled {
            requests.push((record.planned_us, record.end_us));
        }
        if requests.len() < turns.max(1) as usize {
            return;
        }
        let mut requests = self.open.remove(&record.index).unwrap_or_default();
        requests.sort_unstable();
        let began = requests.first().map_or(0, |(planned, _)| *planned);
        let mut covered_until = began;
        // Sub-agents overlap, and the session waits only once for them.
        for (planned, end) in requests {
            self.waiting += end.saturating_sub(planned.max(covered_until)) as f64;
            covered_until = covered_until.max(end);
        }
        self.durations.add((covered_until - began) as f64);
    }

    /// `None` if no conversation had several requests.
    pub fn summary(&self) -> Option<SessionSummary> {
        let (finished, total) =
            (self.durations.count(), self.durations.moments.total().filter(|total| *total > 0));
        Some(SessionSummary {
            started: Some(finished + self.open.len() as u64).filter(|started| *started > 0)?,
            finished,
            duration_ms: Distribution::of(&self.durations),
            waiting_share: total.map(|total| self.waiting / total as f64),
        })
    }
}
