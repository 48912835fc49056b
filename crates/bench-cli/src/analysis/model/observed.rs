//! A stretch of measured streams that the model can learn from.

use std::ops::Range;

use super::timeline::Timeline;
use crate::analysis::stats::Step;
use crate::data::plan::Mode;
use crate::data::record::Record;
use crate::data::timeline::ServerSample;
use crate::data::units::Micros;

#[derive(Clone)]
pub struct Observed<'a> {
    pub records: &'a [Record],
    /// The time in which the server had no other request of ours.
    pub whole: Range<Micros>,
    /// Each of the records' users waited for its last answer.
    pub is_closed_loop: bool,
    pub server_samples: &'a [ServerSample],
}

impl<'a> Observed<'a> {
    pub fn of(step: &'a Step) -> Option<Self> {
        let records = &step.sample[..];
        // The requests of a lead-in leave no records here. They have ended once every user has begun another.
        let mut users = std::collections::HashSet::new();
        let first_starts =
            records.iter().filter(|record| users.insert(record.user)).map(|record| record.start_us);
        let from = first_starts.max().filter(|_| step.plan.load.lead_in_requests() > 0).unwrap_or(0);
        let to = if step.sample_is_complete() { Micros::MAX } else { records.last()?.planned_us };
        (step.plan.mode == Mode::Stream && records.iter().any(|record| record.ttft().is_some())).then(|| {
            Self {
                records,
                whole: from..to,
                is_closed_loop: step.plan.load.pattern.concurrency().is_some(),
                server_samples: &step.server_samples,
            }
        })
    }

    /// Only so many of its requests.
    pub fn first(&self, requests: usize) -> Self {
        let to =
            self.records.get(requests).map_or(self.whole.end, |next| next.planned_us.min(self.whole.end));
        Self {
            records: &self.records[..requests.min(self.records.len())],
            whole: self.whole.start..to,
            ..*self
        }
    }

    /// The names of its replicas, in order.
    pub fn replicas(&self) -> Vec<Option<&'a str>> {
        let names: std::collections::BTreeSet<_> =
            self.records.iter().map(|record| record.replica.as_deref()).collect();
        names.into_iter().collect()
    }

    /// One for each replica that answered.
    pub fn timelines(&self) -> Vec<Timeline<'a>> {
        let of_replica = |replica| {
            let records = self.records.iter().filter(|record| record.replica.as_deref() == replica);
            Timeline::new(records, self.whole.clone())
        };
        self.replicas().into_iter().filter_map(of_replica).collect()
    }
}
