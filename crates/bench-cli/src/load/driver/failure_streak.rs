//! Decides when to give a step up. No I/O: it is told of each start and end, with the time.

use crate::data::record::{Fault, FaultKind, Outcome, Record};
use crate::data::units::{Micros, SECOND};

/// So many failures in a row over at least so long are a reason to stop. Many users reach the first, a few who
/// back off the second, and slow timeouts the third. A short outage reaches none.
const STREAKS: [(u64, Micros); 3] = [(20, 2 * SECOND), (10, 10 * SECOND), (3, 60 * SECOND)];
/// The least that failures with a `Retry-After` must last. Most rate limits are by the minute.
const RATE_LIMIT_WINDOW: Micros = 90 * SECOND;
/// A step that ends amid so many bad gateways or resets in a row, over so long, has lost its server.
const OUTAGE: (u64, Micros) = (3, 2 * SECOND);

#[derive(Default)]
pub struct FailureStreak {
    started: u64,
    in_flight: u64,
    failures: u64,
    failing_since: Micros,
    failing_for: Micros,
    /// Set once the streak is long enough. The requests numbered below `.0` were then in flight, and `.1` still
    /// are. A server that refuses its surplus at once may yet finish these.
    awaited: Option<(u64, u64)>,
    /// For each replica, the fault of its latest request, if that failed.
    last_faults: Vec<Option<Fault>>,
}

impl FailureStreak {
    /// Gives the number to hand to `ended`.
    pub fn started(&mut self) -> u64 {
        self.in_flight += 1;
        self.started += 1;
        self.started - 1
    }

    /// Gives the reason to stop, once there is one.
    pub fn ended(
        &mut self,
        number: u64,
        replica: usize,
        record: &Record,
        has_retry_after: bool,
    ) -> Option<String> {
        self.in_flight -= 1;
        // A request that was cut off before any reply tells nothing about the server.
        if record.outcome != Outcome::CutOff || record.first_byte_us.is_some() {
            self.last_faults.resize(self.last_faults.len().max(replica + 1), None);
            self.last_faults[replica].clone_from(&record.error);
        }
        let Some(fault) = record.error.as_ref().filter(|_| record.outcome == Outcome::Failed) else {
            (self.failures, self.awaited) = (0, None);
            return None;
        };
        if self.failures == 0 {
            self.failing_since = record.end_us;
        }
        self.failures += 1;
        let lasted = record.end_us.saturating_sub(self.failing_since);
        self.failing_for = lasted;
        let is_long = STREAKS.iter().any(|(count, time)| self.failures >= *count && lasted >= *time)
            && (!has_retry_after || lasted >= RATE_LIMIT_WINDOW);
        match &mut self.awaited {
            Some((before, pending)) => *pending -= u64::from(number < *before),
            None if is_long => self.awaited = Some((self.started, self.in_flight)),
            None => {}
        }
        self.has_given_up()
            .then(|| format!("{} requests in a row failed, the last with {fault}", self.failures))
    }

    fn has_given_up(&self) -> bool {
        matches!(self.awaited, Some((_, 0)))
    }

    /// The last fault of a server that is down, as opposed to overloaded or refusing these requests. One that
    /// takes no connection is down; behind a proxy it shows as a long streak of other faults.
    pub fn server_down(&self, was_given_up: bool) -> Option<&Fault> {
        let is_outage = was_given_up || (self.failures >= OUTAGE.0 && self.failing_for >= OUTAGE.1);
        self.last_faults.iter().flatten().find(|fault| match fault.kind {
            FaultKind::Connect => true,
            FaultKind::Reset | FaultKind::Tls | FaultKind::Http(502 | 504) => is_outage,
            FaultKind::Truncated | FaultKind::StreamError => was_given_up,
            FaultKind::Http(status) => was_given_up && status >= 500,
            _ => false,
        })
    }
}
