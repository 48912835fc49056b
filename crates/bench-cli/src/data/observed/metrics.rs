//! The course of a deployment's metrics, by worker.

use std::collections::BTreeMap;

use super::{Interval, Moment};

pub type Point = (Moment, f64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    // Gauges.
    Running,
    Queued,
    /// Queued and running together.
    InFlight,
    KvUse,
    KvTokens,
    // These count as a request gets its first token,
    FirstTokens,
    FirstTokenSeconds,
    /// A bucket of TTFT, with its bound in microseconds.
    FirstTokensWithin(u64),
    PromptTokens,
    CachedTokens,
    // these as it streams,
    Gaps,
    GapSeconds,
    StreamedTokens,
    // and these as it ends.
    Ended,
    EndedPromptTokens,
    EndedCachedTokens,
    EndedOutputTokens,
}

impl Signal {
    pub fn is_gauge(self) -> bool {
        self <= Self::KvTokens
    }
}

/// One worker's series. A signal is the sum of its series, and counters go on through restarts.
#[derive(Clone, Debug, Default)]
pub struct Track {
    pub name: String,
    pub series: BTreeMap<Signal, Vec<Vec<Point>>>,
}

#[derive(Clone, Debug, Default)]
pub struct Metrics {
    pub workers: Vec<Track>,
    /// The usual time between two readings.
    pub scrape_us: i64,
    pub model: Option<String>,
    /// The prefix of its series.
    pub software: &'static str,
}

impl Track {
    fn all(&self, signal: Signal) -> &[Vec<Point>] {
        self.series.get(&signal).map_or(&[], Vec::as_slice)
    }

    pub fn has(&self, signal: Signal) -> bool {
        self.series.contains_key(&signal)
    }

    /// What a counter grew by. Between two readings it is taken to grow evenly.
    pub fn rise(&self, signal: Signal, interval: &Interval) -> f64 {
        let at = |points: &[Point], at: Moment| {
            let place = points.partition_point(|(own, _)| *own <= at);
            match (points[..place].last(), points.get(place)) {
                (Some((from, low)), Some((to, high))) => {
                    low + (high - low) * (at - from) as f64 / (to - from) as f64
                }
                (one, other) => one.or(other).map_or(0.0, |(_, value)| *value),
            }
        };
        self.all(signal).iter().map(|points| at(points, interval.end) - at(points, interval.start)).sum()
    }

    /// A gauge's latest reading, unless that is older than `fresh_us`.
    pub fn level(&self, signal: Signal, at: Moment, fresh_us: i64) -> Option<f64> {
        let latest = |points: &Vec<Point>| {
            let (read, value) = points[..points.partition_point(|(own, _)| *own <= at)].last()?;
            (at - read <= fresh_us).then_some(*value)
        };
        let values = self.all(signal).iter().filter_map(latest);
        // Ranks that divide the requests among them each have a cache of their own.
        if signal == Signal::KvUse { values.reduce(f64::max) } else { values.reduce(|a, b| a + b) }
    }
}

impl Metrics {
    /// From the first request to the last.
    pub fn first_to_last(&self) -> Option<Interval> {
        let all = self.workers.iter().flat_map(|worker| worker.all(Signal::FirstTokens));
        let rises = all.flat_map(|points| points.windows(2)).filter(|pair| pair[1].1 > pair[0].1);
        rises.map(|pair| pair[0].0..pair[1].0).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
    }
}
