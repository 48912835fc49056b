//! When a request has run out of time, and whose fault that is. No I/O: it is handed the time.

use crate::data::record::{Fault, FaultKind, Record};
use crate::data::units::{MILLISECOND, Micros, Span};
use crate::load::monitors::stalls::StallLog;

/// After a stall of llmbench, the least time that a request gets for reading what arrived meanwhile.
const CATCH_UP: Micros = 100 * MILLISECOND;

pub struct Deadlines<'a> {
    /// When llmbench hangs up.
    pub deadline: Micros,
    pub timeout: Span,
    pub idle_timeout: Span,
    pub stalls: &'a StallLog,
    /// Neither timeout applies before this, because one passed during a stall.
    pub extended_to: Micros,
}

#[derive(Debug, PartialEq)]
pub enum Overdue {
    /// The moment up to which the request was watched.
    CutOff(Micros),
    Failed(Fault),
}

impl Deadlines<'_> {
    fn times_out_at(&self, record: &Record) -> Micros {
        record.start_us.saturating_add(self.timeout.0)
    }

    /// Silence counts only once output has begun: before that the request may simply be in the server's queue.
    fn idles_out_at(&self, record: &Record) -> Micros {
        record.chunks_us.last().map_or(Micros::MAX, |last| last.saturating_add(self.idle_timeout.0))
    }

    /// When to call `on_timer`.
    pub fn next(&self, record: &Record) -> Micros {
        self.times_out_at(record).min(self.idles_out_at(record)).max(self.extended_to).min(self.deadline)
    }

    /// For when there is nothing to read.
    pub fn on_timer(&mut self, record: &Record, now: Micros) -> Option<Overdue> {
        self.judge(record, self.idles_out_at(record), Micros::MAX, now)
    }

    /// For bytes that arrived `at`; `None` if they count. A server that never pauses keeps the timer from being seen.
    pub fn on_read(&mut self, record: &Record, at: Micros, now: Micros) -> Option<Overdue> {
        self.judge(record, Micros::MAX, at, now)
    }

    fn judge(&mut self, record: &Record, idles_out_at: Micros, at: Micros, now: Micros) -> Option<Overdue> {
        let times_out_at = self.times_out_at(record);
        let limit = times_out_at.min(idles_out_at).max(self.extended_to);
        if limit <= now && limit < at && limit < self.deadline {
            let Some(stalled_from) = self.stalls.start_of_stall_at(limit, now) else {
                let (kind, words) = if times_out_at <= idles_out_at {
                    (FaultKind::Timeout, format!("not finished within {} (--timeout)", self.timeout))
                } else {
                    let silence = self.idle_timeout;
                    (FaultKind::Stall, format!("the stream fell silent for {silence} (--idle-timeout)"))
                };
                return Some(Overdue::Failed(Fault::new(kind, words)));
            };
            // The request keeps the time that it had left when the stall began.
            self.extended_to = now + limit.saturating_sub(stalled_from.max(record.start_us)).max(CATCH_UP);
        }
        if now < self.deadline {
            return None;
        }
        let watched_until = self.stalls.start_of_stall_at(self.deadline, now).unwrap_or(self.deadline);
        (at > watched_until).then_some(Overdue::CutOff(watched_until))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::units::SECOND;

    fn limits(stalls: &StallLog, deadline: Micros) -> Deadlines<'_> {
        Deadlines {
            deadline,
            timeout: Span(5 * SECOND),
            idle_timeout: Span(2 * SECOND),
            stalls,
            extended_to: 0,
        }
    }

    fn kind(overdue: Option<Overdue>) -> Option<FaultKind> {
        overdue.map(|overdue| match overdue {
            Overdue::Failed(fault) => fault.kind,
            Overdue::CutOff(at) => panic!("cut off at {at}"),
        })
    }

    #[test]
    fn a_stall_across_the_deadline_cuts_the_request_off_where_it_began() {
        let (stalls, record) = (StallLog::default(), Record::streamed_at(0, [900]));
        let mut limits = limits(&stalls, 4 * SECOND);
        stalls.beat(SECOND);
        // The heartbeat may run before or after the request's own task.
        for _ in 0..2 {
            assert_eq!(limits.on_timer(&record, 9 * SECOND), Some(Overdue::CutOff(SECOND)));
            assert_eq!(limits.on_read(&record, 2 * SECOND, 9 * SECOND), Some(Overdue::CutOff(SECOND)));
            assert_eq!(limits.on_read(&record, SECOND - 1, 9 * SECOND), None);
            stalls.beat(9 * SECOND);
        }
    }

    #[test]
    fn a_timeout_that_passed_during_a_stall_is_put_off_by_the_time_that_was_left() {
        let (stalls, record) = (StallLog::default(), Record::streamed_at(0, []));
        let mut limits = limits(&stalls, Micros::MAX);
        stalls.beat(4 * SECOND);
        assert_eq!((limits.on_timer(&record, 9 * SECOND), limits.next(&record)), (None, 10 * SECOND));
        (9000..10_000).for_each(|ms| stalls.beat(ms * MILLISECOND));
        assert_eq!(kind(limits.on_timer(&record, 10 * SECOND)), Some(FaultKind::Timeout));
    }

    #[test]
    fn bytes_count_if_they_arrived_in_time_however_late_they_are_read() {
        let (stalls, record) = (StallLog::default(), Record::streamed_at(0, [900]));
        let mut limits = limits(&stalls, Micros::MAX);
        assert_eq!(limits.on_read(&record, 5 * SECOND, 6 * SECOND), None);
        assert_eq!(kind(limits.on_read(&record, 5 * SECOND + 1, 6 * SECOND)), Some(FaultKind::Timeout));
        assert_eq!(kind(limits.on_timer(&record, 3 * SECOND)), Some(FaultKind::Stall));
    }
}
