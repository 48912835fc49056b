//! Decides when a step is hopeless. No I/O: it is told of each start and end, with the time.

use crate::data::record::{Outcome, Record};
use crate::data::units::{Micros, SECOND};

/// So many failures in a row over at least so long raise the doubt. Quick refusals need many and slow timeouts
/// few, and a short outage passes.
const STREAKS: [(u64, Micros); 2] = [(20, 2 * SECOND), (3, 60 * SECOND)];

#[derive(Default)]
pub struct FailureStreak {
    started: u64,
    in_flight: u64,
    failures: u64,
    failing_since: Micros,
    /// The requests numbered below `.0` that were in flight when the doubt arose, and how many still are.
    /// A server that refuses its surplus at once may yet finish these.
    doubt: Option<(u64, u64)>,
}

impl FailureStreak {
    /// Gives the number to hand to `ended`.
    pub fn started(&mut self) -> u64 {
        self.in_flight += 1;
        self.started += 1;
        self.started - 1
    }

    /// Gives the reason to stop, once there is one.
    pub fn ended(&mut self, number: u64, record: &Record) -> Option<String> {
        self.in_flight -= 1;
        let Some(fault) = record.error.as_ref().filter(|_| record.outcome == Outcome::Failed) else {
            (self.failures, self.doubt) = (0, None);
            return None;
        };
        if self.failures == 0 {
            self.failing_since = record.end_us;
        }
        self.failures += 1;
        let lasted = record.end_us.saturating_sub(self.failing_since);
        match &mut self.doubt {
            Some((before, pending)) => *pending -= u64::from(number < *before),
            None if STREAKS.iter().any(|(count, time)| self.failures >= *count && lasted >= *time) => {
                self.doubt = Some((self.started, self.in_flight));
            }
            None => {}
        }
        matches!(self.doubt, Some((_, 0)))
            .then(|| format!("{} requests in a row failed, the last with {fault}", self.failures))
    }
}
