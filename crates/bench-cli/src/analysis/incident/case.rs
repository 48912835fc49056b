//! The sources of one explanation, and what their calm shows.

use itertools::Itertools;

use super::changes::Limit;
use super::replay::Load;
use super::server::{hidden_workers, thinned, timings};
use super::source::{Source, WorkerState};
use super::stretch::{Stretches, Windows};
use crate::analysis::model::{Pool, TimedCosts};
use crate::analysis::stats::median;
use crate::data::deployment::MOST_WORKERS;
use crate::data::observed::Timing;
use crate::data::observed::{Interval, Log, Metrics};

/// The costs have seven terms, and fewer answers show none of them well.
const FEWEST_CALM_REQUESTS: f64 = 40.0;

pub struct Case<'a> {
    pub log: Option<&'a Log>,
    pub metrics: Option<&'a Metrics>,
    pub traffic: &'a dyn Source,
    pub server: &'a dyn Source,
    pub windows: Windows,
    pub stretches: Stretches,
}

/// What the calm shows.
pub struct Calm {
    pub loads: Vec<Load>,
    pub samples: Vec<WorkerState>,
    pub costs: TimedCosts,
    /// The workers that the source names, and those behind each.
    pub named: usize,
    pub hidden: usize,
}

impl Case<'_> {
    pub fn counts_hits(&self) -> bool {
        self.metrics.is_some() || self.log.is_some_and(|log| log.counts_hits)
    }

    /// With the arrivals of `lead` windows before it.
    pub fn load(&self, interval: &Interval, lead: usize) -> Load {
        let lead = (self.windows.width * lead as i64).min(interval.end - interval.start);
        let mut arrivals = self.traffic.arrivals(&(interval.start - lead..interval.end));
        if let Some(metrics) = self.metrics.filter(|_| self.log.is_some_and(|log| !log.counts_hits)) {
            for own in arrivals.chunk_by_mut(|a, b| self.windows.place(a.at) == self.windows.place(b.at)) {
                let place = self.windows.place(own[0].at);
                let rate =
                    metrics.tally(&self.windows.interval(&(place..place + 1))).hit_rate.get().unwrap_or(0.0);
                own.iter_mut().for_each(|arrival| arrival.cached_tokens = rate * arrival.input_tokens);
            }
        }
        Load { interval: interval.clone(), arrivals }
    }

    /// How many workers served at once.
    pub fn serving(&self, windows: impl Iterator<Item = usize>) -> usize {
        let each = windows
            .map(|place| self.server.serving(&self.windows.interval(&(place..place + 1))).len() as f64);
        median(each.filter(|count| *count > 0.0)).map_or(1, |count| count.round() as usize)
    }

    pub fn calm(&self) -> Option<Calm> {
        (self.windows.tally(&self.stretches.calm).ttft_ms.1 >= FEWEST_CALM_REQUESTS).then_some(())?;
        let intervals = self.stretches.calm.iter().map(|run| self.windows.played(run)).collect_vec();
        let samples = intervals.iter().flat_map(|own| self.server.samples(own)).collect_vec();
        let hidden =
            if self.metrics.is_some_and(Source::names_engines) { 1 } else { hidden_workers(&samples) };
        let samples = samples.into_iter().map(|sample| sample.on_one_of(hidden)).collect_vec();
        let (costs, named) = (
            TimedCosts::new(&timings(&samples))?,
            self.serving(self.stretches.calm.iter().cloned().flatten()),
        );
        Some(Calm {
            loads: intervals.iter().map(|own| self.load(own, 1)).collect(),
            samples,
            costs,
            named,
            hidden,
        })
    }
}

impl Calm {
    pub fn pool(&self, costs: &TimedCosts, limit: Option<Limit>) -> Pool {
        let mut pool =
            Pool { workers: (self.named * self.hidden).min(MOST_WORKERS), ..Pool::new(costs.costs()) };
        limit.into_iter().for_each(|limit| limit.apply(&mut pool));
        pool
    }

    /// A first token of the stretch may have waited for a limit, and so shows no cost.
    pub fn timings_with(&self, more: &[WorkerState]) -> Vec<Timing> {
        [timings(&self.samples), thinned(more.iter().filter_map(|sample| sample.streaming))].concat()
    }
}
