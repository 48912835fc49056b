//! A stretch of measured streams that the model can learn from.

use std::ops::Range;

use crate::analysis::stats::Step;
use crate::data::costs::Extras;
use crate::data::plan::Mode;
use crate::data::record::Record;
use crate::data::timeline::ServerSample;
use crate::data::units::Micros;

#[derive(Clone, Default)]
pub struct Observed<'a> {
    /// By their planned starts.
    pub records: &'a [Record],
    /// The time in which the server had no other request of ours.
    pub whole: Range<Micros>,
    /// Each of the records' users waited for its last answer.
    pub is_closed_loop: bool,
    pub extras: Extras,
    pub server_samples: &'a [ServerSample],
    /// Where the records are only a part of their step: its number, and the mean TPOT of all of it.
    pub part_of: Option<(usize, f64)>,
}

impl<'a> Observed<'a> {
    /// All of a short step, or stretches from all of a long one.
    pub fn of(step: &'a Step) -> Vec<Self> {
        let records = &step.sample[..];
        let Some(last) = records.last().filter(|_| step.plan.mode == Mode::Stream) else { return Vec::new() };
        // The requests of a lead-in leave no records here. They have ended once every user has begun another.
        let mut users = std::collections::HashSet::new();
        let first_starts =
            records.iter().filter(|record| users.insert(record.user)).map(|record| record.start_us);
        let from = first_starts.max().filter(|_| step.plan.load.lead_in_requests() > 0).unwrap_or(0);
        let tpot = step.summary.latencies.tpot_ms.filter(|_| !step.sample_is_complete());
        let stretch = |records: &'a [Record], whole: Range<Micros>| Self {
            records,
            whole: whole.start.max(from)..whole.end,
            is_closed_loop: step.plan.load.pattern.concurrency().is_some(),
            extras: step.plan.workload.extras(),
            server_samples: &step.server_samples,
            part_of: tpot.map(|tpot| (step.summary.step, tpot.mean)),
        };
        let mut all: Vec<Self> = step
            .sample
            .excerpts
            .iter()
            .map(|excerpt| stretch(&excerpt.records, excerpt.whole.clone()))
            .collect();
        if all.is_empty() {
            all.push(stretch(
                records,
                0..if step.sample_is_complete() { Micros::MAX } else { last.planned_us },
            ));
        }
        all.retain(|own| own.records.iter().any(|record| record.ttft().is_some()));
        all
    }
}
