//! Holds the records of each step against the total that `run.json` states for it.

use std::iter::Peekable;
use std::path::PathBuf;

use serde::Deserialize;

use crate::data::event::{Entry, Event};
use crate::data::exit::{Failure, Result};
use crate::data::record::Phase;
use crate::data::units::Micros;

/// What is needed of an entry of `steps`.
#[derive(Clone, Copy, Deserialize)]
pub struct StepTotal {
    requests: Requests,
    /// Present if the step was still running, so that more may have followed.
    in_flight: Option<u64>,
    /// Those that a shard lacked when it was merged.
    #[serde(default)]
    missing_requests: u64,
}

#[derive(Clone, Copy, Deserialize)]
struct Requests {
    sent: u64,
}

/// Passes events on. A step with too few records gets a `Missing` event, and one with too many is an error.
pub struct Checked<Events: Iterator> {
    events: Peekable<Events>,
    totals: Vec<StepTotal>,
    path: PathBuf,
    step: usize,
    /// The step's measured records so far, with those that it is already known to lack.
    found: u64,
    last_at: Micros,
}

impl<Events: Iterator<Item = Result<Entry>>> Checked<Events> {
    pub fn new(events: Events, totals: Vec<StepTotal>, path: PathBuf) -> Self {
        Self { events: events.peekable(), totals, path, step: 0, found: 0, last_at: 0 }
    }

    fn close_step(&mut self, total: StepTotal) -> Option<Result<Entry>> {
        let (step, found, sent) = (
            self.step,
            std::mem::take(&mut self.found),
            total.requests.sent.saturating_add(total.missing_requests),
        );
        self.step += 1;
        if found > sent && total.in_flight.is_none() {
            return Some(Err(Failure::usage(format!(
                "{} holds {found} requests of step {step}, which sent {sent}; the file is damaged, so copy it again",
                self.path.display()
            ))));
        }
        (found < sent).then(|| {
            Ok(Entry { step, event: Event::Missing { at_us: self.last_at, requests: sent - found } })
        })
    }
}

impl<Events: Iterator<Item = Result<Entry>>> Iterator for Checked<Events> {
    type Item = Result<Entry>;

    fn next(&mut self) -> Option<Self::Item> {
        while let Some(total) = self.totals.get(self.step).copied()
            && self.events.peek().is_none_or(|next| next.as_ref().is_ok_and(|next| next.step > self.step))
        {
            if let Some(mismatch) = self.close_step(total) {
                return Some(mismatch);
            }
        }
        let next = self.events.next()?;
        if let Ok(entry) = &next {
            self.last_at = entry.order().1;
            self.found = self.found.saturating_add(match &entry.event {
                Event::Request(record) => u64::from(record.phase == Phase::Measured),
                Event::Missing { requests, .. } => *requests,
                _ => 0,
            });
        }
        Some(next)
    }
}
