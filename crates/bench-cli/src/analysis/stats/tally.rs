//! The counts, lengths and latencies of any set of requests. Tallies merge, in any order.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::histogram::Histogram;
use super::latencies::{Latencies, LatencyHistograms};
use super::moments::Moments;
use crate::data::record::{Outcome, Record};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Requests {
    /// All that were sent.
    pub sent: u64,
    /// Those that succeeded.
    pub ok: u64,
    /// Those that failed.
    pub failed: u64,
    /// Those that llmbench ended, at the deadline or on Ctrl-C.
    pub cut_off: u64,
    /// Those on which the user hung up, as `--cancel` asks.
    #[serde(skip_serializing_if = "is_zero")]
    pub cancelled: u64,
}

/// A request's mean lengths, asked for and achieved, among the successful.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct MeanLengths {
    /// The prompt tokens that were planned.
    pub asked_input: Option<f64>,
    /// The prompt tokens that were counted.
    pub input: Option<f64>,
    /// The output tokens that were asked for.
    pub asked_output: Option<f64>,
    /// The output tokens that were counted.
    pub output: Option<f64>,
    /// The characters of the output.
    pub output_chars: Option<f64>,
}

/// The requests of one turn, or of one model, replica or shard.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Group {
    /// Its class, turn, model, replica or shard.
    pub name: String,
    /// How its requests ended.
    pub requests: Requests,
    /// The mean lengths of its successful requests.
    pub mean_lengths: MeanLengths,
    /// Its share of the throughput.
    pub output_tokens_per_s: Option<f64>,
    #[serde(flatten)]
    pub latencies: Latencies,
}

pub fn is_zero(count: &u64) -> bool {
    *count == 0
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
    lacks_output_counts: bool,
    /// 1 for each valid reply, and 0 for each invalid one.
    pub valid: Moments,
    pub latencies: LatencyHistograms,
}

impl Tally {
    pub fn with_figures(significant_figures: u8) -> Self {
        Self { latencies: LatencyHistograms::with_figures(significant_figures), ..Self::default() }
    }

    /// Unknown if one successful request's is, since its time is in every rate.
    pub fn output_total(&self) -> Option<u64> {
        self.output_tokens.total().filter(|_| !self.lacks_output_counts)
    }

    /// The same for the prompts of the successful requests.
    pub fn input_total(&self) -> Option<u64> {
        self.lengths.input.total().filter(|_| self.counts_every_input())
    }

    pub fn counts_every_input(&self) -> bool {
        self.lengths.input.count == self.requests.ok
    }

    pub fn group(&self, name: String, duration_s: Option<f64>) -> Group {
        Group {
            name,
            requests: self.requests,
            mean_lengths: self.lengths.means(),
            output_tokens_per_s: per_second(self.output_total(), duration_s),
            latencies: self.latencies.summary(),
        }
    }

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
            Outcome::CutOff if record.cancelled => requests.cancelled += 1,
            Outcome::CutOff => requests.cut_off += 1,
        }
        self.output_tokens.add_known(record.output_tokens.filter(|_| !record.is_failed()));
        self.lacks_output_counts |= record.lacks_output_count();
        self.valid.add_known(record.valid);
        self.latencies.add(record);
    }

    pub fn merge(&mut self, other: &Self) {
        let (own, others) = (&mut self.requests, other.requests);
        own.sent += others.sent;
        own.ok += others.ok;
        own.failed += others.failed;
        own.cut_off += others.cut_off;
        own.cancelled += others.cancelled;
        let (own, others) = (&mut self.lengths, &other.lengths);
        own.asked_input.merge(&others.asked_input);
        own.input.merge(&others.input);
        own.asked_output.merge(&others.asked_output);
        own.output.merge(&others.output);
        own.output_chars.merge(&others.output_chars);
        self.output_tokens.merge(&other.output_tokens);
        self.lacks_output_counts |= other.lacks_output_counts;
        self.valid.merge(&other.valid);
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
        self.tallies.entry(key).or_insert_with(|| Tally::with_figures(figures)).add(record);
    }

    pub fn has_room_for(&self, key: &K, most: usize) -> bool {
        self.tallies.len() < most || self.tallies.contains_key(key)
    }

    /// Without the group that has no name. A request that got no reply names no worker.
    pub fn summary_of_named(&self, duration_s: Option<f64>) -> Vec<Group> {
        let mut groups = self.summary(duration_s);
        groups.retain(|group| !group.name.is_empty());
        if groups.len() > 1 { groups } else { Vec::new() }
    }

    /// Empty unless there are at least two groups to tell apart.
    pub fn summary(&self, duration_s: Option<f64>) -> Vec<Group> {
        self.tallies.iter().map(|(key, tally)| tally.group(key.to_string(), duration_s)).collect()
    }
}

pub fn per_second(count: Option<u64>, seconds: Option<f64>) -> Option<f64> {
    Some(count? as f64 / seconds?)
}
