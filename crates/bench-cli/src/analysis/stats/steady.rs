//! The steady window: the part of a step in which the load was neither filling nor draining.

use serde::Serialize;

use super::{Latencies, median};
use crate::data::plan::StepPlan;
use crate::data::record::{Outcome, Record};
use crate::data::timeline::Timeline;
use crate::data::units::{Micros, to_seconds};

/// A window shorter than about one request sees only a part of a cycle of prefill and decode.
const SHORTEST_IN_REQUESTS: f64 = 0.9;

#[derive(Clone, Debug, Serialize)]
pub struct Steady {
    pub duration_s: f64,
    pub requests_per_s: f64,
    pub output_tokens_per_s: Option<f64>,
    /// Of the requests that were due within the window.
    #[serde(flatten)]
    pub latencies: Latencies,
}

impl Steady {
    /// From the end of the first wave to the last start. `None` if the step was too short to have one.
    pub fn of(plan: &StepPlan, records: &[Record], timeline: &Timeline) -> Option<Self> {
        let first_wave = plan.load.pattern.concurrency().unwrap_or(1) as usize;
        let from = records.iter().take(first_wave).map(|record| record.end_us).max()?;
        // A whole reply that was cut off did work that cannot be counted.
        let unseen = records.iter().filter(|record| record.outcome == Outcome::CutOff && !record.streamed);
        let to = unseen
            .map(|record| record.start_us)
            .min()
            .or(timeline.cut_at())
            .or(records.iter().map(|r| r.start_us).max())?;
        let typical = median(records.iter().filter_map(Record::e2e).map(|e2e| e2e as f64))?;
        let duration_s = to_seconds(
            to.checked_sub(from)
                .filter(|length| *length as f64 >= SHORTEST_IN_REQUESTS * typical.max(1.0))?,
        );

        let window = Window { from, to };
        let kept = || records.iter().filter(|record| !record.is_failed());
        let tokens = kept()
            .filter_map(|record| Some(f64::from(record.output_tokens?) * window.share_of_output(record)));
        let requests: f64 = kept().map(|record| window.share_of_output(record) * share_done(record)).sum();
        let inside: Vec<&Record> =
            records.iter().filter(|record| (from..=to).contains(&record.planned_us)).collect();
        Some(Self {
            duration_s,
            requests_per_s: requests / duration_s,
            output_tokens_per_s: tokens.reduce(|sum, tokens| sum + tokens).map(|tokens| tokens / duration_s),
            latencies: Latencies::of(&inside),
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
