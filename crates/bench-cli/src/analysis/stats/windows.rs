//! A step by windows of time. Neighbours merge as the step grows, so their number is bounded.

use std::collections::BTreeMap;

use super::moments::Moments;
use crate::data::record::{FaultKind, Record};
use crate::data::units::Micros;

/// Enough for a chart, and for a rule to see a trend.
const MOST_WINDOWS: u64 = 128;

/// Times are in microseconds. A request belongs to the window of its planned start, but for `completions`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Window {
    /// The planned starts of all requests.
    pub planned: Moments,
    pub ttft: Moments,
    pub tpot: Moments,
    pub e2e: Moments,
    /// How long failed requests took.
    pub failures: Moments,
    /// The planned starts of the first turns that the server took on.
    pub arrivals: Moments,
    /// How long those took, or had taken when they were cut off.
    pub ages: Moments,
    /// The times at which such requests finished.
    pub completions: Moments,
}

impl Window {
    fn merge(&mut self, other: &Self) {
        self.planned.merge(&other.planned);
        self.ttft.merge(&other.ttft);
        self.tpot.merge(&other.tpot);
        self.e2e.merge(&other.e2e);
        self.failures.merge(&other.failures);
        self.arrivals.merge(&other.arrivals);
        self.ages.merge(&other.ages);
        self.completions.merge(&other.completions);
    }
}

/// Windows are a power of two wide and count from the run's origin, so the order of requests plays no part.
#[derive(Debug, Default)]
pub struct Windows {
    width_log2: u32,
    windows: BTreeMap<u64, Window>,
}

impl Windows {
    pub fn add(&mut self, record: &Record) {
        let (planned, age) =
            (record.planned_us as f64, record.end_us.saturating_sub(record.planned_us) as f64);
        // A request that timed out was never served; any other failure took no capacity worth counting.
        let is_refused = record.error.as_ref().is_some_and(|fault| fault.kind != FaultKind::Timeout);
        let window = self.at(record.planned_us);
        window.planned.add(planned);
        window.ttft.add_known(record.ttft());
        window.e2e.add_known(record.e2e());
        if let Some(tpot) = record.tpot() {
            window.tpot.add(tpot);
        }
        if record.is_failed() {
            window.failures.add(age);
        }
        if record.turn == 0 && !is_refused {
            window.arrivals.add(planned);
            window.ages.add(age);
            if record.is_ok() || record.cancelled {
                self.at(record.end_us).completions.add(record.end_us as f64);
            }
        }
    }

    fn at(&mut self, time: Micros) -> &mut Window {
        while self.span_with(time >> self.width_log2) >= MOST_WINDOWS {
            self.width_log2 += 1;
            for (place, window) in std::mem::take(&mut self.windows) {
                self.windows.entry(place / 2).or_default().merge(&window);
            }
        }
        self.windows.entry(time >> self.width_log2).or_default()
    }

    fn span_with(&self, place: u64) -> u64 {
        let known = self.windows.first_key_value().zip(self.windows.last_key_value());
        known.map_or(0, |((first, _), (last, _))| place.max(*last) - place.min(*first))
    }

    /// In the order of time, without the empty ones.
    pub fn finish(self) -> Vec<Window> {
        self.windows.into_values().collect()
    }
}
