//! The sums over a step's requests that only the whole step states. The order of the requests plays no part.

use std::collections::{BTreeMap, BTreeSet};

use super::histogram::Histogram;
use super::moments::Moments;
use super::summary::Connections;
use crate::data::answer::Flaw;
use crate::data::data_file::DataFile;
use crate::data::plan::{StepPlan, TokenSource};
use crate::data::record::{Record, Reuse};
use crate::data::units::{Micros, to_seconds};

#[derive(Debug, Default)]
pub struct Totals {
    pub errors: BTreeMap<String, ErrorCount>,
    pub reused_rows: u64,
    pub input_tokens: Moments,
    pub reasoning_tokens: Moments,
    pub textless_tokens: Moments,
    pub without_answer: u64,
    pub flawed_answers: BTreeMap<Flaw, u64>,
    pub cached_tokens: Moments,
    pub input_source: LeastTrusted,
    pub output_source: LeastTrusted,
    pub starts: Moments,
    pub ends: Moments,
    /// When each request that did not fail had its last output, and each successful one.
    pub last_outputs: Moments,
    pub last_finished: Option<Micros>,
    pub time_in_flight: Moments,
    pub backoff_s: f64,
    pub tpot_estimated: bool,
    pub shares_prefixes: bool,
    pub first_byte: Histogram,

    pub queued: Histogram,
    pub service_ttft: Histogram,
    pub service_e2e: Histogram,
    pub connections: Connections,
    /// The shards that sent a request.
    pub senders: BTreeSet<u32>,
}

#[derive(Debug)]
pub struct ErrorCount {
    pub count: u64,
    /// The message of the earliest, with its planned start.
    pub first: (Micros, String),
}

/// The least trusted counter of tokens: among the successful requests, or else among those that were cut off.
#[derive(Debug, Default)]
pub struct LeastTrusted([Option<TokenSource>; 2]);

impl LeastTrusted {
    fn add(&mut self, record: &Record, source: Option<TokenSource>) {
        let known = &mut self.0[usize::from(!record.is_ok())];
        *known = source.max(*known);
    }

    pub fn get(&self) -> Option<TokenSource> {
        self.0[0].or(self.0[1])
    }
}

impl Totals {
    pub fn add(&mut self, record: &Record, plan: &StepPlan) {
        if let Some(fault) = &record.error {
            let this = || (record.planned_us, fault.message.clone());
            let known = self
                .errors
                .entry(fault.kind.to_string())
                .or_insert_with(|| ErrorCount { count: 0, first: this() });
            known.count += 1;
            if record.planned_us < known.first.0 {
                known.first = this();
            }
        }
        // A row with documents is a batch by itself.
        let rows_each =
            |file: &DataFile| plan.workload.batch.filter(|_| !file.has_documents).map_or(1, u64::from);
        self.reused_rows += u64::from(
            plan.workload
                .dataset
                .as_ref()
                .is_some_and(|file| record.index.saturating_mul(rows_each(file)) >= file.kept),
        );
        record.flaw.into_iter().for_each(|flaw| *self.flawed_answers.entry(flaw).or_default() += 1);
        self.starts.add(record.start_us as f64);
        self.ends.add(record.end_us as f64);
        self.time_in_flight.add(record.end_us.saturating_sub(record.start_us) as f64);
        self.backoff_s += to_seconds(record.backoff_us);
        self.shares_prefixes |= record.shared_tokens > 0;
        self.queued.add_known(plan.load.max_concurrency.map(|_| record.queued_us));
        self.connections.new += u64::from(record.connection == Reuse::New);
        self.connections.resent += u64::from(record.connection == Reuse::Resent);
        self.senders.extend(record.shard);
        if !record.is_failed() {
            self.add_output(record);
        }
    }

    fn add_output(&mut self, record: &Record) {
        let since = |from: Micros, at: Option<Micros>| Some(at?.saturating_sub(from));
        let (first, last) = (record.chunks_us.first().copied(), record.last_output_us());
        self.input_tokens.add_known(record.input_tokens);
        self.reasoning_tokens.add_known(record.reasoning_tokens);
        self.textless_tokens.add_known(record.textless_tokens);
        self.cached_tokens.add_known(record.cached_tokens);
        self.input_source.add(record, record.input_source);
        self.output_source.add(record, record.output_source);
        self.last_outputs.add_known(last);
        self.first_byte.add_known(since(record.planned_us, record.first_byte_us));

        self.service_ttft.add_known(record.ttft().and(since(record.start_us, first)));
        if record.is_ok() {
            self.without_answer += u64::from(record.lacks_answer());
            self.last_finished = self.last_finished.max(last);
            self.service_e2e.add_known(since(record.start_us, last));
            self.tpot_estimated |= record.tpot_is_estimated();
        }
    }
}
