//! A step's figures by vLLM's definitions, from one pass over its records.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::options::{Latency, Options};
use crate::analysis::run::Run;
use crate::analysis::stats::{Histogram, Step};
use crate::data::api::Api;
use crate::data::plan::Pattern;
use crate::data::record::Record;
use crate::data::units::{Micros, SECOND, to_seconds};

/// Exact to the microsecond up to a quarter of a second, since vLLM states every digit.
const SIGNIFICANT_FIGURES: u8 = 5;

/// One request's times.
#[derive(Clone, Copy)]
pub struct Timing {
    /// When the step's first request was sent.
    began: Micros,
    all_arrive_at_once: bool,
}

impl Timing {
    pub fn new(step: &Step, options: &Options) -> Self {
        let began = step.sample.iter().map(|record| record.start_us).min().unwrap_or(0);
        Self { began, all_arrive_at_once: options.all_arrive_at_once }
    }

    /// In microseconds. A request has many gaps, and so no one ITL.
    pub fn of(self, record: &Record, latency: Latency) -> Option<f64> {
        let since_send = |at: Option<Micros>| Some(at?.saturating_sub(record.start_us) as f64);
        match latency {
            Latency::Ttft => since_send(record.chunks_us.first().copied().filter(|_| record.streamed)),
            Latency::E2el => since_send(record.last_output_us()),
            Latency::Tpot => {
                let later_tokens = record.output_tokens?.checked_sub(1).filter(|tokens| *tokens > 0)?;
                Some(
                    (self.of(record, Latency::E2el)? - self.of(record, Latency::Ttft)?)
                        / f64::from(later_tokens),
                )
            }
            Latency::Itl => None,
            Latency::ClientQueue if self.all_arrive_at_once => {
                Some(record.start_us.saturating_sub(self.began) as f64)
            }
            Latency::ClientQueue => Some(record.queued_us as f64),
            Latency::E2elWithClientQueue => {
                Some(self.of(record, Latency::E2el)? + self.of(record, Latency::ClientQueue)?)
            }
        }
    }
}

pub struct Figures<'a> {
    run: &'a Run,
    step: &'a Step,
    options: &'a Options,
    timing: Timing,
    ended: Micros,
    /// For each of the options' latencies, over the successful requests.
    times: Vec<Histogram>,
    good: u64,
    chunks_by_second: BTreeMap<u64, u64>,
    /// In a ramp, when each whole rate was first planned.
    reached: BTreeMap<u64, Micros>,
}

impl<'a> Figures<'a> {
    pub fn new(run: &'a Run, step: &'a Step, options: &'a Options) -> Self {
        let timing = Timing::new(step, options);
        Self {
            run,
            step,
            options,
            timing,
            ended: timing.began,
            times: vec![Histogram::with_figures(SIGNIFICANT_FIGURES); options.latencies.len()],
            good: 0,
            chunks_by_second: BTreeMap::new(),
            reached: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, record: &Record) {
        self.ended = self.ended.max(record.end_us);
        if let Pattern::Ramp(ramp) = self.step.plan.load.pattern {
            let first = self.reached.entry(ramp.rate_at(record.index) as u64).or_insert(record.planned_us);
            *first = record.planned_us.min(*first);
        }
        if !record.is_ok() {
            return;
        }
        for (latency, times) in self.options.latencies.iter().zip(&mut self.times) {
            match latency {
                Latency::Itl => record.gaps().for_each(|gap| times.add(gap as f64)),
                _ => self.timing.of(record, *latency).into_iter().for_each(|micros| times.add(micros)),
            }
        }
        // An answer of one token has no TPOT, and meets any limit on it.
        let misses =
            |latency, ms: f64| self.timing.of(record, latency).is_some_and(|micros| micros > ms * 1e3);
        self.good += u64::from(!self.options.goodput.iter().any(|limit| misses(limit.latency, limit.ms)));
        for at in record.chunks_us.iter().filter(|_| record.streamed) {
            *self.chunks_by_second.entry(at.saturating_sub(self.timing.began) / SECOND).or_default() += 1;
        }
    }

    /// As in vLLM, metadata can replace the keys that describe the run, but not its load or its figures.
    pub fn finish(self) -> Map<String, Value> {
        let (mut result, mut load) = (self.description(), self.load());
        for (key, value) in self.options.settings.clone() {
            if result.contains_key(&key) { &mut result } else { &mut load }.insert(key, value);
        }
        result.extend(self.options.metadata.clone());
        result.extend(load.into_iter().chain(self.totals()));
        for (latency, times) in self.options.latencies.iter().zip(&self.times) {
            let usual = [
                ("mean".to_owned(), times.moments.mean()),
                ("median".to_owned(), interpolated(times, 50.0)),
                ("std".to_owned(), times.moments.variance().map(f64::sqrt)),
            ];
            let asked = self
                .options
                .percentiles
                .iter()
                .map(|percent| (format!("p{percent}"), interpolated(times, *percent)));
            for (name, micros) in usual.into_iter().chain(asked) {
                result.insert(
                    format!("{name}_{}_ms", latency.name()),
                    json!(micros.map(|micros| micros / 1e3)),
                );
            }
        }
        result
    }

    fn moment(&self, at: Micros) -> jiff::Timestamp {
        let unix_us = self.run.header.origin_unix_us.saturating_add(at);
        jiff::Timestamp::from_microsecond(unix_us.cast_signed()).unwrap_or_default()
    }

    fn description(&self) -> Map<String, Value> {
        let target = self.run.target_of(self.step).cloned().unwrap_or_default();
        let backend =
            if target.api == Api::OpenaiCompletions { "openai".to_owned() } else { target.api.to_string() };
        fields(json!({
            "date": self.moment(self.timing.began).strftime("%Y%m%d-%H%M%S").to_string(),
            "endpoint_type": backend,
            "backend": backend,
            "label": self.step.summary.label,
            "model_id": target.model,
            "tokenizer_id": target.tokenizer.as_ref().unwrap_or(&target.model),
            "num_prompts": self.step.summary.requests.sent,
        }))
    }

    fn load(&self) -> Map<String, Value> {
        let load = &self.step.plan.load;
        let burstiness = match load.pattern {
            Pattern::Rate { burstiness, .. } => burstiness,
            Pattern::Ramp(ramp) => ramp.burstiness,
            _ => Some(1.0),
        };
        let mut keys = fields(json!({
            "request_rate": self.step.summary.rate_per_s.map_or(json!("inf"), |rate| json!(rate)),
            "burstiness": burstiness,
            "max_concurrency": self.step.summary.concurrency.or(load.max_concurrency),
        }));
        if let Pattern::Ramp(ramp) = load.pattern {
            let [start, end] = [ramp.from, ramp.to].map(|rate| rate.per_second() as u64);
            // One request can raise the rate past several whole numbers.
            let reached = |rps| Some((rps, *self.reached.range(rps..).next()?.1));
            let events = (start..=end).map_while(reached).map(|(rps, at)| {
                json!({"rps": rps, "timestamp": self.moment(at).strftime("%Y-%m-%dT%H:%M:%S%.6f").to_string()})
            });
            keys.extend(fields(json!({
                "ramp_up_strategy": ramp.curve,
                "ramp_up_start_rps": start,
                "ramp_up_end_rps": end,
                "rps_change_events": events.collect::<Vec<_>>(),
            })));
        }
        keys
    }

    fn totals(&self) -> Map<String, Value> {
        let (summary, duration) = (&self.step.summary, to_seconds(self.ended - self.timing.began));
        let per_second = |count: u64| count as f64 / duration;
        let (inputs, outputs) = (self.step.lengths.input.total(), self.step.lengths.output.total());
        let goodput = if self.options.goodput.is_empty() {
            summary.slo.as_ref().and_then(|slo| slo.goodput_per_s)
        } else {
            Some(per_second(self.good))
        };
        fields(json!({
            "duration": duration,
            "completed": summary.requests.ok,
            "failed": summary.requests.failed,
            "total_input_tokens": inputs,
            "total_output_tokens": outputs,
            "request_throughput": per_second(summary.requests.ok),
            "request_goodput": goodput,
            "output_throughput": outputs.map(per_second),
            "total_token_throughput": outputs.map(|outputs| per_second(outputs + inputs.unwrap_or(0))),
            // vLLM takes chunks for tokens here.
            "max_output_tokens_per_s": self.chunks_by_second.values().max(),
            "max_concurrent_requests": summary.peak_in_flight,
            "rtfx": 0.0,
        }))
    }
}

fn fields(object: Value) -> Map<String, Value> {
    if let Value::Object(fields) = object { fields } else { Map::new() }
}

fn interpolated(times: &Histogram, percent: f64) -> Option<f64> {
    let rank = 1.0 + percent / 100.0 * times.count().checked_sub(1)? as f64;
    let (below, above) = (times.at_rank(rank.floor() as u64)?, times.at_rank(rank.ceil() as u64)?);
    Some(below + (above - below) * rank.fract())
}
