//! The figures of one step: an entry of `steps` in `run.json`. `docs/metrics.md` defines each.

use std::collections::BTreeMap;

use serde::Serialize;

use super::steady::Steady;
use super::{ClientSummary, Distribution, ServerSummary, known_total, peak_overlap};
use crate::analysis::slo::SloSummary;
use crate::analysis::stats::Overlap;
use crate::data::metric::Metric;
use crate::data::plan::{Mode, StepPlan, TokenSource};
use crate::data::record::{Outcome, Record, Reuse};
use crate::data::slo::Slo;
use crate::data::timeline::Timeline;
use crate::data::units::{Micros, to_seconds};

#[derive(Clone, Debug, Serialize)]
pub struct StepSummary {
    pub step: usize,
    pub label: Option<String>,
    pub concurrency: Option<u32>,
    pub rate_per_s: Option<f64>,
    pub mode: Mode,
    pub repeat: u32,
    /// The step ran to its planned end.
    pub complete: bool,
    pub stopped: Option<String>,
    pub requests: Requests,
    /// Due before the deadline, and still behind `--max-concurrency` when it came.
    pub unsent: u64,
    /// Requests beyond the dataset's last row, for which it started over.
    pub reused_rows: u64,
    pub errors: BTreeMap<String, u64>,
    pub error_samples: BTreeMap<String, String>,
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    /// Cached over input tokens, among the requests that report both.
    pub cache_hit_rate: Option<f64>,
    pub input_token_source: Option<TokenSource>,
    pub output_token_source: Option<TokenSource>,
    pub mean_lengths: MeanLengths,
    pub duration_s: Option<f64>,
    pub requests_per_s: Option<f64>,
    pub output_tokens_per_s: Option<f64>,
    pub sent_per_s: Option<f64>,
    pub peak_in_flight: u64,
    pub mean_in_flight: Option<f64>,
    #[serde(flatten)]
    pub latencies: Latencies,
    /// Chunks carried several tokens and the server did not tell the first one's size.
    pub tpot_estimated: bool,
    pub first_byte_ms: Option<Distribution>,
    pub first_answer_ms: Option<Distribution>,
    pub queued_ms: Option<Distribution>,
    pub service_ttft_ms: Option<Distribution>,
    pub service_e2e_ms: Option<Distribution>,
    pub steady: Option<Steady>,
    pub connections: Connections,
    pub client: ClientSummary,
    pub server: Option<ServerSummary>,
    pub slo: Option<SloSummary>,
    pub by_turn: Vec<Group>,
    pub by_model: Vec<Group>,
    pub by_replica: Vec<Group>,
    pub by_shard: Vec<Group>,
    pub overlap: Option<Overlap>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Requests {
    pub sent: u64,
    pub ok: u64,
    pub failed: u64,
    pub cut_off: u64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Latencies {
    pub ttft_ms: Option<Distribution>,
    pub tpot_ms: Option<Distribution>,
    pub itl_ms: Option<Distribution>,
    pub e2e_ms: Option<Distribution>,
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Connections {
    pub new: u64,
    pub resent: u64,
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

impl StepSummary {
    /// `records` are the step's measured requests, by planned start.
    pub fn new(step: usize, plan: &StepPlan, slos: &[Slo], records: &[Record], timeline: &Timeline) -> Self {
        let all: Vec<&Record> = records.iter().collect();
        let kept = || records.iter().filter(|record| !record.is_failed());
        let ok = || records.iter().filter(|record| record.is_ok());
        let since_start = |record: &Record, at: Option<&Micros>| Some(at?.saturating_sub(record.start_us));
        let since_planned = |record: &Record, at: Option<Micros>| Some(at?.saturating_sub(record.planned_us));
        let with_reuse = |reuse| records.iter().filter(|record| record.connection == reuse).count() as u64;
        let least_trusted = |source: fn(&Record) -> Option<TokenSource>| {
            ok().filter_map(source).max().or(kept().filter_map(source).max())
        };

        let (mut errors, mut error_samples) = (BTreeMap::new(), BTreeMap::new());
        for fault in records.iter().filter_map(|record| record.error.as_ref()) {
            *errors.entry(fault.kind.to_string()).or_default() += 1;
            error_samples.entry(fault.kind.to_string()).or_insert_with(|| fault.message.clone());
        }
        let requests = Requests::of(&all);
        let duration_s = duration_s(records, timeline);
        let output_tokens = known_total(kept().map(|record| record.output_tokens));
        let cached_tokens = known_total(kept().map(|record| record.cached_tokens));
        let cacheable = known_total(kept().map(|record| record.cached_tokens.and(record.input_tokens)));
        let sending_s = seconds_spanned(records.iter().map(|record| record.start_us));
        let active_s = seconds_spanned(records.iter().flat_map(|record| [record.start_us, record.end_us]));
        let in_flight_s: f64 =
            records.iter().map(|record| to_seconds(record.end_us.saturating_sub(record.start_us))).sum();

        let mut summary = Self {
            step,
            label: plan.label.clone(),
            concurrency: plan.load.pattern.concurrency(),
            rate_per_s: plan.load.pattern.rate_per_s(),
            mode: plan.mode,
            repeat: plan.repeat,
            complete: !timeline.ends.is_empty()
                && timeline.ends.iter().all(|end| !end.interrupted && end.stopped.is_none()),
            stopped: timeline.stopped().cloned(),
            requests,
            unsent: timeline.ends.iter().fold(0, |sum, end| sum.saturating_add(end.unsent)),
            reused_rows: records
                .iter()
                .filter(|record| plan.workload.dataset.as_ref().is_some_and(|file| record.index >= file.kept))
                .count() as u64,
            errors,
            error_samples,
            input_tokens: known_total(kept().map(|record| record.input_tokens)),
            output_tokens,
            cached_tokens,
            cache_hit_rate: cached_tokens
                .zip(cacheable)
                .map(|(cached, input)| cached as f64 / input.max(1) as f64),
            input_token_source: least_trusted(|record| record.input_source),
            output_token_source: least_trusted(|record| record.output_source),
            mean_lengths: MeanLengths::of(&all),
            duration_s,
            requests_per_s: per_second(Some(requests.ok).filter(|ok| *ok > 0), duration_s),
            output_tokens_per_s: per_second(output_tokens, duration_s),
            sent_per_s: per_second(requests.sent.checked_sub(1), sending_s),
            peak_in_flight: peak_overlap(records.iter().map(|record| (record.start_us, record.end_us))),
            mean_in_flight: active_s.map(|active| in_flight_s / active),
            latencies: Latencies::of(&all),
            tpot_estimated: ok().any(|record| {
                record.tpot().is_some()
                    && record.first_chunk_tokens.is_none()
                    && record.output_tokens > Some(record.chunks_us.len() as u32)
            }),
            first_byte_ms: Distribution::of_micros(
                kept().filter_map(|record| since_planned(record, record.first_byte_us)),
            ),
            first_answer_ms: Distribution::of_micros(
                kept().filter_map(|record| record.ttft().and(since_planned(record, record.answer_us))),
            ),
            queued_ms: Distribution::of_micros(
                records.iter().map(|record| record.queued_us).filter(|_| plan.load.max_concurrency.is_some()),
            ),
            service_ttft_ms: Distribution::of_micros(
                kept().filter_map(|record| record.ttft().and(since_start(record, record.chunks_us.first()))),
            ),
            service_e2e_ms: Distribution::of_micros(
                ok().filter_map(|record| since_start(record, record.chunks_us.last())),
            ),
            steady: Steady::of(plan, records, timeline),
            connections: Connections { new: with_reuse(Reuse::New), resent: with_reuse(Reuse::Resent) },
            client: ClientSummary::of(plan, records, timeline),
            server: ServerSummary::of(&timeline.server),
            slo: None,
            by_turn: groups(records, duration_s, |record| record.turn),
            by_model: groups(records, duration_s, |record| record.model.as_deref().unwrap_or_default()),
            by_replica: groups(records, duration_s, |record| record.replica.as_deref().unwrap_or_default()),
            by_shard: groups(records, duration_s, |record| record.shard.unwrap_or_default()),
            overlap: Overlap::of(plan, records, timeline),
        };
        summary.slo = SloSummary::of(slos, records, &summary);
        summary
    }

    /// Whether its output was counted in tokens, and not in chunks.
    pub fn counts_tokens(&self) -> bool {
        self.output_token_source.is_some_and(|source| source != TokenSource::Chunks)
    }

    pub fn overlaps_poorly(&self) -> bool {
        self.overlap.is_some_and(|overlap| overlap.is_poor())
    }
}

fn per_second(count: Option<u64>, seconds: Option<f64>) -> Option<f64> {
    Some(count? as f64 / seconds?)
}

fn seconds_spanned(moments: impl Iterator<Item = Micros> + Clone) -> Option<f64> {
    Some(to_seconds(moments.clone().max()? - moments.min()?)).filter(|seconds| *seconds > 0.0)
}

/// From the first start to the deadline, or else to the last output.
fn duration_s(records: &[Record], timeline: &Timeline) -> Option<f64> {
    let first_start = records.iter().map(|record| record.start_us).min()?;
    let last_output = records
        .iter()
        .filter(|record| !record.is_failed())
        .filter_map(|record| record.chunks_us.last())
        .max();
    seconds_spanned([first_start, timeline.cut_at().or(last_output.copied())?].into_iter())
}

/// Empty unless there are at least two groups to tell apart.
fn groups<'a, K: Ord + ToString>(
    records: &'a [Record],
    duration_s: Option<f64>,
    key: impl Fn(&'a Record) -> K,
) -> Vec<Group> {
    let mut grouped: BTreeMap<K, Vec<&Record>> = BTreeMap::new();
    records.iter().for_each(|record| grouped.entry(key(record)).or_default().push(record));
    let group = |(key, records): (&K, &Vec<&Record>)| Group {
        name: key.to_string(),
        requests: Requests::of(records),
        mean_lengths: MeanLengths::of(records),
        output_tokens_per_s: per_second(
            known_total(records.iter().filter(|r| !r.is_failed()).map(|r| r.output_tokens)),
            duration_s,
        ),
        latencies: Latencies::of(records),
    };
    if grouped.len() < 2 { Vec::new() } else { grouped.iter().map(group).collect() }
}

impl Requests {
    fn of(records: &[&Record]) -> Self {
        let count = |outcome| records.iter().filter(|record| record.outcome == outcome).count() as u64;
        Self {
            sent: records.len() as u64,
            ok: count(Outcome::Ok),
            failed: count(Outcome::Failed),
            cut_off: count(Outcome::CutOff),
        }
    }

    pub fn error_rate(self) -> Option<f64> {
        (self.sent > 0).then(|| self.failed as f64 / self.sent as f64)
    }
}

impl Latencies {
    pub fn of(records: &[&Record]) -> Self {
        Self {
            ttft_ms: Distribution::of_micros(records.iter().filter_map(|record| record.ttft())),
            tpot_ms: Distribution::of(records.iter().filter_map(|record| record.tpot())),
            itl_ms: Distribution::of_micros(records.iter().flat_map(|record| record.gaps())),
            e2e_ms: Distribution::of_micros(records.iter().filter_map(|record| record.e2e())),
        }
    }

    pub fn get(&self, metric: Metric) -> Option<Distribution> {
        [self.ttft_ms, self.tpot_ms, self.itl_ms, self.e2e_ms][metric as usize]
    }

    pub fn named(&self) -> [(&'static str, Option<Distribution>); 4] {
        Metric::ALL.map(|metric| (metric.name(), self.get(metric)))
    }
}

impl MeanLengths {
    fn of(records: &[&Record]) -> Self {
        let mean = |length: fn(&Record) -> Option<f64>| {
            super::mean(records.iter().filter(|r| r.is_ok()).filter_map(|r| length(r)))
        };
        Self {
            asked_input: mean(|record| record.asked_input_tokens.map(f64::from)),
            input: mean(|record| record.input_tokens.map(f64::from)),
            asked_output: mean(|record| Some(record.asked_output_tokens.into())),
            output: mean(|record| record.output_tokens.map(f64::from)),
            output_chars: mean(|record| Some(record.output_chars as f64)),
        }
    }
}
