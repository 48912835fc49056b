//! The result JSON of `vllm bench serve`, by its definitions: timed from the actual send, with interpolated
//! percentiles. One object a line, a line a step, as its `--append-result` writes them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, Write};

use itertools::Itertools;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::analysis::run::Run;
use crate::analysis::stats::{Histogram, Step};
use crate::data::api::Api;
use crate::data::event::{Entry, Event};
use crate::data::exit::Result;
use crate::data::plan::Pattern;
use crate::data::record::{Phase, Record};
use crate::data::units::{Micros, SECOND, to_seconds};

/// Exact to the microsecond up to a quarter of a second, since vLLM states every digit.
const SIGNIFICANT_FIGURES: u8 = 5;

/// Takes the run's events three times over: for the figures, and for each of the two lists with every request.
pub fn write(
    out: &mut dyn Write,
    run: &Run,
    passes: [impl Iterator<Item = Result<Entry>>; 3],
) -> io::Result<()> {
    #[derive(Serialize)]
    struct Line<'a> {
        #[serde(flatten)]
        figures: Value,
        latencies: List<'a>,
        queue_times: List<'a>,
    }
    let [mut first, mut second, mut third] = passes.map(Iterator::peekable);
    for step in &run.steps {
        let mut sums = Sums::new(step);
        for record in records(step, &mut first) {
            sums.add(&record.map_err(io::Error::other)?);
        }
        let line = Line {
            figures: figures(run, step, &sums),
            latencies: List(RefCell::new(records(step, &mut second)), |record| e2e(record).unwrap_or(0)),
            queue_times: List(RefCell::new(records(step, &mut third)), |record| record.queued_us),
        };
        serde_json::to_writer(&mut *out, &line)?;
        writeln!(out)?;
    }
    Ok(())
}

type Records<'a> = Box<dyn Iterator<Item = Result<Record>> + 'a>;

/// The step's measured requests: by planned start if its sample has them all, and else as they ended.
fn records<'a>(
    step: &'a Step,
    events: &'a mut std::iter::Peekable<impl Iterator<Item = Result<Entry>>>,
) -> Records<'a> {
    if step.sample_is_complete() {
        return Box::new(step.sample.iter().cloned().map(Ok));
    }
    let index = step.summary.step;
    let so_far =
        events.peeking_take_while(move |entry| !entry.as_ref().is_ok_and(|entry| entry.step > index));
    Box::new(so_far.filter_map_ok(move |entry| match entry.event {
        Event::Request(record) if entry.step == index && record.phase == Phase::Measured => Some(*record),
        _ => None,
    }))
}

/// One time of each request, in seconds, written as the records are read.
struct List<'a>(RefCell<Records<'a>>, fn(&Record) -> Micros);

impl Serialize for List<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut records = self.0.borrow_mut();
        let times = records.by_ref().map_ok(|record| to_seconds(self.1(&record)));
        times.process_results(|times| serializer.collect_seq(times)).map_err(serde::ser::Error::custom)?
    }
}

fn e2e(record: &Record) -> Option<Micros> {
    Some(record.last_output_us()?.saturating_sub(record.start_us))
}

struct Sums {
    began: Micros,
    ended: Micros,
    /// TTFT, TPOT, ITL and E2E of the successful requests.
    times: [Histogram; 4],
    chunks_by_second: BTreeMap<u64, u64>,
}

impl Sums {
    fn new(step: &Step) -> Self {
        let began = step.sample.iter().map(|record| record.start_us).min().unwrap_or(0);
        let times = std::array::from_fn(|_| Histogram::with_figures(SIGNIFICANT_FIGURES));
        Self { began, ended: began, times, chunks_by_second: BTreeMap::new() }
    }

    fn add(&mut self, record: &Record) {
        self.ended = self.ended.max(record.end_us);
        if !record.is_ok() {
            return;
        }
        let [ttft, tpot, itl, e2el] = &mut self.times;
        e2el.add_known(e2e(record));
        let Some((first, last)) =
            record.chunks_us.first().zip(record.last_output_us()).filter(|_| record.streamed)
        else {
            return;
        };
        ttft.add(first.saturating_sub(record.start_us) as f64);
        if let Some(tokens @ 2..) = record.output_tokens {
            tpot.add(last.saturating_sub(*first) as f64 / f64::from(tokens - 1));
        }
        record.gaps().for_each(|gap| itl.add(gap as f64));
        for at in &record.chunks_us {
            *self.chunks_by_second.entry(at.saturating_sub(self.began) / SECOND).or_default() += 1;
        }
    }
}

fn figures(run: &Run, step: &Step, sums: &Sums) -> Value {
    let (summary, target) = (&step.summary, run.target_of(step).cloned().unwrap_or_default());
    let (began, duration) = (sums.began, to_seconds(sums.ended - sums.began));
    let per_second = |count: u64| count as f64 / duration;
    let (inputs, outputs) = (step.lengths.input.total(), step.lengths.output.total());
    let backend =
        if target.api == Api::OpenaiCompletions { "openai".to_owned() } else { target.api.to_string() };
    let date =
        jiff::Timestamp::from_microsecond(run.header.origin_unix_us.saturating_add(began).cast_signed())
            .unwrap_or_default();
    let mut result = json!({
        "date": date.strftime("%Y%m%d-%H%M%S").to_string(),
        "endpoint_type": backend,
        "backend": backend,
        "label": summary.label,
        "model_id": target.model,
        "tokenizer_id": target.tokenizer.as_ref().unwrap_or(&target.model),
        "num_prompts": summary.requests.sent,
        "request_rate": summary.rate_per_s.map_or(json!("inf"), |rate| json!(rate)),
        "burstiness": if let Pattern::Rate { burstiness, .. } = step.plan.load.pattern { burstiness } else { Some(1.0) },
        "max_concurrency": summary.concurrency.or(step.plan.load.max_concurrency),
        "duration": duration,
        "completed": summary.requests.ok,
        "failed": summary.requests.failed,
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": per_second(summary.requests.ok),
        "request_goodput": summary.slo.as_ref().and_then(|slo| slo.goodput_per_s),
        "output_throughput": outputs.map(per_second),
        "total_token_throughput": outputs.map(|outputs| per_second(outputs + inputs.unwrap_or(0))),
        // vLLM takes chunks for tokens here.
        "max_output_tokens_per_s": sums.chunks_by_second.values().max(),
        "max_concurrent_requests": summary.peak_in_flight,
        "rtfx": 0.0,
    });
    for (metric, times) in ["ttft", "tpot", "itl", "e2el"].into_iter().zip(&sums.times) {
        let moments = [("mean", times.moments.mean()), ("std", times.moments.variance().map(f64::sqrt))];
        let percentiles = [("median", 0.5), ("p50", 0.5), ("p90", 0.9), ("p95", 0.95), ("p99", 0.99)];
        let percentiles = percentiles.map(|(name, quantile)| (name, interpolated(times, quantile)));
        for (name, micros) in moments.into_iter().chain(percentiles) {
            result[format!("{name}_{metric}_ms")] = json!(micros.map(|micros| micros / 1e3));
        }
    }
    result
}

fn interpolated(times: &Histogram, quantile: f64) -> Option<f64> {
    let rank = 1.0 + quantile * times.count().checked_sub(1)? as f64;
    let (below, above) = (times.at_rank(rank.floor() as u64)?, times.at_rank(rank.ceil() as u64)?);
    Some(below + (above - below) * rank.fract())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::analysis::run::Run;
    use crate::data::record::Record;

    #[test]
    fn figures_follow_vllms_definitions() {
        let waited = Record {
            start_us: 900_000,
            queued_us: 900_000,
            first_chunk_tokens: Some(3),
            output_tokens: Some(5),
            ..Record::streamed_at(0, [1000, 1010, 1020])
        };
        let run = Run::of(vec![(Default::default(), vec![Record::streamed_at(0, [200, 205, 210]), waited])]);
        let mut line = Vec::new();
        super::write(&mut line, &run, [(); 3].map(|()| std::iter::empty())).unwrap();
        let result: Value = serde_json::from_slice(&line).unwrap();
        for (key, expected) in [
            ("median_ttft_ms", 150.0),
            ("p99_ttft_ms", 199.0),
            ("std_ttft_ms", 50.0),
            ("mean_tpot_ms", 5.0),
            ("duration", 1.02),
        ] {
            assert!((result[key].as_f64().unwrap() - expected).abs() < 1e-9, "{key}: {}", result[key]);
        }
        assert_eq!(
            (&result["request_rate"], &result["total_output_tokens"], &result["queue_times"]),
            (&json!("inf"), &json!(8), &json!([0.0, 0.9]))
        );
    }
}
