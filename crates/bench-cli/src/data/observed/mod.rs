//! What `explain` reads of a server in production, and what it saves of that.

mod incident;
mod log;
mod metrics;
mod timings;

pub use incident::{Cause, Code, Incident, Mean, Period, Window};
pub use log::{Grouping, Labels, Log, Logged};
pub use metrics::{Metrics, Point, Signal, Track};
pub use timings::{ObservedServer, Timing};

/// Microseconds since 1970.
pub type Moment = i64;
pub type Interval = std::ops::Range<Moment>;

pub fn seconds_in(interval: &Interval) -> f64 {
    (interval.end - interval.start) as f64 / 1e6
}

/// In UTC, by a format of `strftime`.
pub fn spelled(at: Moment, format: &str) -> String {
    jiff::Timestamp::from_microsecond(at).map(|at| at.strftime(format).to_string()).unwrap_or_default()
}

/// Such as `2026-03-14 14:00 to 14:20 UTC`, with seconds where it is short.
pub fn in_words(interval: &Interval) -> String {
    /// In a longer one a few seconds do not matter.
    const SHORT_S: f64 = 600.0;
    let clock = if seconds_in(interval) < SHORT_S { "%T" } else { "%R" };
    let [day, last_day] = [interval.start, interval.end].map(|at| spelled(at, "%F "));
    let last_day = if last_day == day { "" } else { &last_day };
    format!("{day}{} to {last_day}{} UTC", spelled(interval.start, clock), spelled(interval.end, clock))
}
