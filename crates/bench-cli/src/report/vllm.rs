//! The result JSON of `vllm bench serve`, by its definitions: timed from the actual send, with interpolated
//! percentiles. One object a line, a line a step, as its `--append-result` writes them.

use serde_json::{Value, json};

use crate::analysis::run::{Run, Step};
use crate::analysis::stats;
use crate::data::api::Api;
use crate::data::plan::Pattern;
use crate::data::record::Record;
use crate::data::units::{Micros, SECOND, to_ms, to_seconds};

pub fn render(run: &Run) -> String {
    run.steps.iter().map(|step| format!("{}\n", result(run, step))).collect()
}

fn result(run: &Run, step: &Step) -> Value {
    let (summary, target) = (&step.summary, run.target_of(step).cloned().unwrap_or_default());
    let ok: Vec<&Record> = step.records.iter().filter(|record| record.is_ok()).collect();
    let began = step.records.iter().map(|record| record.start_us).min().unwrap_or(0);
    let duration =
        to_seconds(step.records.iter().map(|record| record.end_us.saturating_sub(began)).max().unwrap_or(0));
    let per_second = |count: u64| count as f64 / duration;
    let inputs = stats::known_total(ok.iter().map(|record| record.input_tokens));
    let outputs = stats::known_total(ok.iter().map(|record| record.output_tokens));
    let backend =
        if target.api == Api::OpenaiCompletions { "openai".to_owned() } else { target.api.to_string() };
    let date =
        jiff::Timestamp::from_microsecond(run.header.origin_unix_us.saturating_add(began).cast_signed())
            .unwrap_or_default();
    let since_send = |record: &Record, at: Option<&Micros>| Some(at?.saturating_sub(record.start_us));
    let e2e = |record: &Record| since_send(record, record.chunks_us.last());
    let tpot = |record: &Record| {
        let (first, last) =
            record.chunks_us.first().zip(record.chunks_us.last()).filter(|_| record.streamed)?;
        Some(
            to_ms(last.saturating_sub(*first))
                / f64::from(record.output_tokens?.checked_sub(1).filter(|later| *later > 0)?),
        )
    };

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
        "max_output_tokens_per_s": busiest_second(&ok, began),
        "max_concurrent_requests": summary.peak_in_flight,
        "rtfx": 0.0,
        "latencies": step.records.iter().map(|record| e2e(record).map_or(0.0, to_seconds)).collect::<Vec<_>>(),
        "queue_times": step.records.iter().map(|record| to_seconds(record.queued_us)).collect::<Vec<_>>(),
    });
    let streamed = || ok.iter().filter(|record| record.streamed);
    let metrics: [(&str, Vec<f64>); 4] = [
        (
            "ttft",
            streamed().filter_map(|record| since_send(record, record.chunks_us.first())).map(to_ms).collect(),
        ),
        ("tpot", ok.iter().filter_map(|record| tpot(record)).collect()),
        ("itl", ok.iter().flat_map(|record| record.gaps()).map(to_ms).collect()),
        ("e2el", ok.iter().filter_map(|record| e2e(record)).map(to_ms).collect()),
    ];
    for (metric, mut samples) in metrics {
        samples.sort_by(f64::total_cmp);
        let mean = stats::mean(samples.iter().copied());
        let deviation = mean
            .and_then(|mean| stats::mean(samples.iter().map(|sample| (sample - mean).powi(2))))
            .map(f64::sqrt);
        let percentiles = [("median", 0.5), ("p50", 0.5), ("p90", 0.9), ("p95", 0.95), ("p99", 0.99)];
        let percentiles = percentiles.map(|(name, quantile)| (name, interpolated(&samples, quantile)));
        for (name, value) in [("mean", mean), ("std", deviation)].into_iter().chain(percentiles) {
            result[format!("{name}_{metric}_ms")] = json!(value);
        }
    }
    result
}

fn interpolated(sorted: &[f64], quantile: f64) -> Option<f64> {
    let rank = quantile * sorted.len().checked_sub(1)? as f64;
    let (below, above) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    Some(below + (above - below) * rank.fract())
}

/// Chunks in the fullest whole second, which vLLM takes for tokens.
fn busiest_second(records: &[&Record], began: Micros) -> Option<u64> {
    let mut seconds = std::collections::HashMap::<u64, u64>::new();
    for at in records.iter().filter(|record| record.streamed).flat_map(|record| &record.chunks_us) {
        *seconds.entry(at.saturating_sub(began) / SECOND).or_default() += 1;
    }
    seconds.into_values().max()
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
        let result: Value = serde_json::from_str(&super::render(&run)).unwrap();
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
