//! The counts, lengths and latencies of any set of requests. Tallies merge, in any order.

use std::collections::BTreeMap;

use serde::Serialize;

use super::histogram::Histogram;
use super::latencies::{Latencies, LatencyHistograms};
use super::moments::Moments;
use crate::data::record::{Outcome, Record};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Requests {
    pub sent: u64,
    pub ok: u64,
    pub failed: u64,
    pub cut_off: u64,
}

/// A request's mean lengths, asked for and achieved, among the successful.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct MeanLengths {
    pub asked_input: Option<f64>,
    pub input: Option<f64>,
    pub asked_output: Option<f64>,
    pub output: Option<f64>,
    pub output_chars: Option<f64>,
}

/// The requests of one turn, or of one model, replica or shard.
#[derive(Clone, Debug, Serialize)]
pub struct Group {
    pub name: String,
    pub requests: Requests,
    pub mean_lengths: MeanLengths,
    pub output_tokens_per_s: Option<f64>,
    #[serde(flatten)]
    pub latencies: Latencies,
}

impl Requests {
    pub fn share(self, count: u64) -> Option<f64> {
        (self.sent > 0).then(|| count as f64 / self.sent as f64)
    }
}

/// The lengths of the successful requests.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lengths {
    pub asked_input: Moments,
    pub input: Moments,
    pub asked_output: Moments,
    pub output: Moments,
    pub output_chars: Moments,
}

impl Lengths {
    pub fn means(&self) -> MeanLengths {
        MeanLengths {
            asked_input: self.asked_input.mean(),
            input: self.input.mean(),
            asked_output: self.asked_output.mean(),
            output: self.output.mean(),
            output_chars: self.output_chars.mean(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub requests: Requests,
    pub lengths: Lengths,
    /// Of the requests that did not fail.
    pub output_tokens: Moments,
    pub latencies: LatencyHistograms,
}

impl Tally {
    pub fn add(&mut self, record: &Record) {
        let Self { requests, lengths, .. } = self;
        requests.sent += 1;
        match record.outcome {
            Outcome::Ok => {
                requests.ok += 1;
                lengths.asked_input.add_known(record.asked_input_tokens);
                lengths.input.add_known(record.input_tokens);
                lengths.asked_output.add(record.asked_output_tokens.into());
                lengths.output.add_known(record.output_tokens);
                lengths.output_chars.add(record.output_chars as f64);
            }
            Outcome::Failed => requests.failed += 1,
            Outcome::CutOff => requests.cut_off += 1,
        }
        self.output_tokens.add_known(record.output_tokens.filter(|_| !record.is_failed()));
        self.latencies.add(record);
    }

    pub fn merge(&mut self, other: &Self) {
        let (own, others) = (&mut self.requests, other.requests);
        own.sent += others.sent;
        own.ok += others.ok;
        own.failed += others.failed;
        own.cut_off += others.cut_off;
        let (own, others) = (&mut self.lengths, &other.lengths);
        own.asked_input.merge(&others.asked_input);
        own.input.merge(&others.input);
        own.asked_output.merge(&others.asked_output);
        own.output.merge(&others.output);
        own.output_chars.merge(&others.output_chars);
        self.output_tokens.merge(&other.output_tokens);
        self.latencies.merge(&other.latencies);
    }
}

/// A step's requests by turn, model, replica or shard.
#[derive(Debug, Default)]
pub struct Groups<K> {
    /// While there is one group, the step's own tally stands for it.
    only: Option<K>,
    tallies: BTreeMap<K, Tally>,
}

impl<K: Ord + Clone + ToString> Groups<K> {
    /// `earlier` is the tally of all the step's requests before this one.
    pub fn add(&mut self, key: K, record: &Record, earlier: &Tally) {
        if self.tallies.is_empty() {
            let first = self.only.get_or_insert_with(|| key.clone());
            if *first == key {
                return;
            }
            self.tallies.entry(first.clone()).or_default().merge(earlier);
        }
        // A group takes 2 MiB at full precision, and a tenth of that for each figure less.
        let figures = match self.tallies.len() {
            0..8 => Histogram::FULL_PRECISION,
            8..64 => 3,
            _ => 2,
        };
        let new = || Tally { latencies: LatencyHistograms::with_figures(figures), ..Tally::default() };
        self.tallies.entry(key).or_insert_with(new).add(record);
    }

    /// Empty unless there are at least two groups to tell apart.
    pub fn summary(&self, duration_s: Option<f64>) -> Vec<Group> {
        let group = |(key, tally): (&K, &Tally)| Group {
            name: key.to_string(),
            requests: tally.requests,
            mean_lengths: tally.lengths.means(),
            output_tokens_per_s: per_second(tally.output_tokens.total(), duration_s),
            latencies: tally.latencies.summary(),
        };
        self.tallies.iter().map(group).collect()
    }
}

pub fn per_second(count: Option<u64>, seconds: Option<f64>) -> Option<f64> {
    Some(count? as f64 / seconds?)
}
