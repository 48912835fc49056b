//! A step's figures by vLLM's definitions, from one pass over its records.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::options::{Latency, Options};
use super::request::{Request, Timing};
use crate::analysis::run::Run;
use crate::analysis::stats::{Histogram, Step};
use crate::data::api::Api;
use crate::data::plan::Pattern;
use crate::data::record::{Outcome, Record};
use crate::data::units::{Micros, SECOND, to_seconds};

/// Exact to the microsecond up to a quarter of a second, since vLLM states every digit.
const SIGNIFICANT_FIGURES: u8 = 5;
/// Far above the six hours that vLLM allows a request. It bounds the work on a damaged record.
const MOST_SECONDS_OPEN: usize = 86_400;

pub struct Figures<'a> {
    run: &'a Run,
    step: &'a Step,
    options: &'a Options,
    timing: Timing,
    ended: Micros,
    /// For each of the options' latencies, over the successful requests.
    times: Vec<Histogram>,
    good: u64,
    completed: u64,
    failed: u64,
    /// Of the completed requests. Unknown once one of them has no count.
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    /// The tokens that came in each second, and the requests that were open at any time in it.
    seconds: BTreeMap<u64, (f64, u64)>,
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
            completed: 0,
            failed: 0,
            input_tokens: Some(0),
            output_tokens: Some(0),
            seconds: BTreeMap::new(),
            reached: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, record: &Record) {
        self.ended = self.ended.max(record.end_us);
        if let Pattern::Ramp(ramp) = self.step.plan.load.pattern {
            let first = self.reached.entry(ramp.rate_at(record.index) as u64).or_insert(record.planned_us);
            *first = record.planned_us.min(*first);
        }
        let request = self.timing.of(record);
        if !request.is_completed() {
            self.failed += u64::from(record.outcome != Outcome::CutOff);
            return;
        }
        self.completed += 1;
        let sum = |sum: Option<u64>, tokens: Option<u32>| Some(sum? + u64::from(tokens?));
        self.input_tokens = sum(self.input_tokens, request.input_tokens());
        self.output_tokens = sum(self.output_tokens, request.output_tokens());
        for (latency, times) in self.options.latencies.iter().zip(&mut self.times) {
            match latency {
                Latency::Itl => request.gaps().for_each(|gap| times.add(gap as f64)),
                _ => request.latency(*latency).into_iter().for_each(|micros| times.add(micros)),
            }
        }
        // An answer of one token has no TPOT, and meets any limit on it.
        let misses = |latency, ms: f64| request.latency(latency).is_some_and(|micros| micros > ms * 1e3);
        self.good += u64::from(!self.options.goodput.iter().any(|limit| misses(limit.latency, limit.ms)));
        self.add_to_seconds(&request);
    }

    /// vLLM spreads a request's tokens evenly over its chunks.
    fn add_to_seconds(&mut self, request: &Request) {
        let second = |at: Micros| at.saturating_sub(self.timing.first_completed) / SECOND;
        let Some(last) = request.chunks_us.last() else { return };
        let each = f64::from(request.output_tokens().unwrap_or(0)) / request.chunks_us.len() as f64;
        for at in request.chunks_us.iter() {
            self.seconds.entry(second(*at)).or_default().0 += each;
        }
        for open in (second(request.record.start_us)..=second(*last)).take(MOST_SECONDS_OPEN) {
            self.seconds.entry(open).or_default().1 += 1;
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
        let (inputs, outputs) = (self.input_tokens, self.output_tokens);
        let peak_tokens = self.seconds.values().map(|(tokens, _)| *tokens).fold(0.0, f64::max);
        let goodput = if self.options.goodput.is_empty() {
            summary.slo.as_ref().and_then(|slo| slo.goodput_per_s)
        } else {
            Some(per_second(self.good))
        };
        fields(json!({
            "duration": duration,
            "completed": self.completed,
            "failed": self.failed,
            "total_input_tokens": inputs,
            "total_output_tokens": outputs,
            "request_throughput": per_second(self.completed),
            "request_goodput": goodput,
            "output_throughput": outputs.map(per_second),
            "total_token_throughput": outputs.map(|outputs| per_second(outputs + inputs.unwrap_or(0))),
            "max_output_tokens_per_s": outputs.map(|_| peak_tokens),
            "max_concurrent_requests": self.seconds.values().map(|(_, open)| *open).max().unwrap_or(0),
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
