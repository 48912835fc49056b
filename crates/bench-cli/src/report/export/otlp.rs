//! Requests as the client metrics of OpenTelemetry's GenAI conventions, in the JSON form of OTLP.
//!
//! The histograms are cumulative, so an export that is dropped loses nothing that the next one lacks.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::data::api::{Api, Task};
use crate::data::class::ClassName;
use crate::data::header::Header;
use crate::data::plan::TokenSource;
use crate::data::record::{Outcome, Record};
use crate::data::units::{Micros, to_seconds};

/// Older steps are no longer sent, so that the size of an export is bounded.
const MOST_STEPS: usize = 16;
const CUMULATIVE: u8 = 2;

const SECONDS: &[f64] =
    &[0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56, 5.12, 10.24, 20.48, 40.96, 81.92];
/// Finer than the conventions advise, whose first bucket would hold every gap of a fast server.
const GAP_SECONDS: &[f64] =
    &[0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.06, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56, 5.12];
const TOKENS: &[f64] = &[
    1.0, 4.0, 16.0, 64.0, 256.0, 1024.0, 4096.0, 16384.0, 65536.0, 262144.0, 1048576.0, 4194304.0,
    16777216.0, 67108864.0,
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Instrument {
    Duration,
    FirstChunk,
    Gap,
    Tokens,
}

impl Instrument {
    const ALL: [Self; 4] = [Self::Duration, Self::FirstChunk, Self::Gap, Self::Tokens];

    /// Its name, its unit and the upper bounds of its buckets.
    fn definition(self) -> (&'static str, &'static str, &'static [f64]) {
        match self {
            Self::Duration => ("gen_ai.client.operation.duration", "s", SECONDS),
            Self::FirstChunk => ("gen_ai.client.operation.time_to_first_chunk", "s", SECONDS),
            Self::Gap => ("gen_ai.client.operation.time_per_output_chunk", "s", GAP_SECONDS),
            Self::Tokens => ("gen_ai.client.token.usage", "{token}", TOKENS),
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SeriesKey {
    step: usize,
    instrument: Instrument,
    /// Set in a mix of models, and with replicas.
    model: Option<String>,
    replica: Option<String>,
    class: Option<ClassName>,
    /// The kind of error or of token.
    kind: Option<(&'static str, String)>,
}

struct Histogram {
    counts: Vec<u64>,
    sum: f64,
}

#[derive(Default)]
pub struct Metrics {
    series: BTreeMap<SeriesKey, Histogram>,
}

impl Metrics {
    pub fn add(&mut self, record: &Record) {
        let error = match (&record.error, record.outcome) {
            (Some(fault), _) => Some(fault.kind.to_string()),
            (None, Outcome::CutOff) => Some("cut_off".into()),
            _ => None,
        };
        let duration = record.e2e().unwrap_or(record.end_us.saturating_sub(record.planned_us));
        self.record(
            record,
            Instrument::Duration,
            error.map(|kind| ("error.type", kind)),
            [to_seconds(duration)],
        );
        self.record(record, Instrument::FirstChunk, None, record.ttft().map(to_seconds));
        self.record(record, Instrument::Gap, None, record.gaps().map(to_seconds));
        // The conventions allow only true counts.
        let output = record.output_tokens.filter(|_| record.output_source != Some(TokenSource::Chunks));
        for (kind, tokens) in [("input", record.input_tokens), ("output", output)] {
            let kind = Some(("gen_ai.token.type", kind.to_owned()));
            self.record(record, Instrument::Tokens, kind, tokens.map(f64::from));
        }
        while self.series.first_key_value().is_some_and(|(oldest, _)| oldest.step + MOST_STEPS <= record.step)
        {
            self.series.pop_first();
        }
    }

    fn record(
        &mut self,
        record: &Record,
        instrument: Instrument,
        kind: Option<(&'static str, String)>,
        values: impl IntoIterator<Item = f64>,
    ) {
        let mut values = values.into_iter().peekable();
        if values.peek().is_none() {
            return;
        }
        let (model, replica, bounds) =
            (record.model.clone(), record.replica.clone(), instrument.definition().2);
        let histogram = (self.series.entry(SeriesKey {
            step: record.step,
            instrument,
            model,
            replica,
            class: record.class.clone(),
            kind,
        }))
        .or_insert_with(|| Histogram { counts: vec![0; bounds.len() + 1], sum: 0.0 });
        for value in values {
            histogram.counts[bounds.partition_point(|bound| *bound < value)] += 1;
            histogram.sum += value;
        }
    }

    /// The body of an export; `None` before the first request. Later entries of `resource` replace earlier ones.
    pub fn export(&self, header: &Header, resource: &[(String, String)], now: Micros) -> Option<String> {
        let nanos = |at: Micros| (u128::from(header.origin_unix_us.saturating_add(at)) * 1000).to_string();
        let metric = |instrument: Instrument| {
            let (name, unit, bounds) = instrument.definition();
            let own = self.series.iter().filter(|(key, _)| key.instrument == instrument);
            let points: Vec<Value> = own
                .map(|(key, histogram)| {
                    json!({
                        "attributes": attributes(header, key),
                        "startTimeUnixNano": nanos(0),
                        "timeUnixNano": nanos(now),
                        // Receivers must take numbers or strings here, and some silently drop strings.
                        "count": histogram.counts.iter().sum::<u64>(),
                        "sum": histogram.sum,
                        "bucketCounts": histogram.counts,
                        "explicitBounds": bounds,
                    })
                })
                .collect();
            (!points.is_empty()).then(|| {
                json!({"name": name, "unit": unit, "histogram": {"aggregationTemporality": CUMULATIVE, "dataPoints": points}})
            })
        };
        let metrics: Vec<Value> = Instrument::ALL.into_iter().filter_map(metric).collect();
        let shard = header.plan.shards.as_ref().and_then(|shards| shards.indices.first());
        let instance = format!(
            "{}{}",
            header.origin_unix_us,
            shard.map(|index| format!("-{index}")).unwrap_or_default()
        );
        let own = [
            ("service.name", "llmbench"),
            ("service.version", &header.llmbench),
            ("service.instance.id", &instance),
        ];
        let resource: BTreeMap<&str, &str> =
            own.into_iter().chain(resource.iter().map(|(key, value)| (&**key, &**value))).collect();
        let resource: Vec<Value> = resource.into_iter().map(|(key, value)| text(key, value)).collect();
        let scope = json!({"name": "llmbench", "version": header.llmbench});
        (!metrics.is_empty()).then(|| {
            json!({"resourceMetrics": [{"resource": {"attributes": resource}, "scopeMetrics": [{"scope": scope, "metrics": metrics}]}]})
                .to_string()
        })
    }
}

fn text(key: &str, value: &str) -> Value {
    json!({"key": key, "value": {"stringValue": value}})
}

fn number(key: &str, value: usize) -> Value {
    json!({"key": key, "value": {"intValue": value.to_string()}})
}

fn attributes(header: &Header, key: &SeriesKey) -> Vec<Value> {
    let mut attributes = vec![number("llmbench.step", key.step)];
    attributes.extend(key.kind.as_ref().map(|(name, kind)| text(name, kind)));
    attributes.extend(key.class.as_ref().map(|class| text("llmbench.class", class)));
    let Some(step) = header.plan.steps.get(key.step) else { return attributes };
    attributes.push(text("llmbench.load", &step.load.pattern.to_string()));
    attributes.extend(step.label.as_ref().map(|label| text("llmbench.label", label)));
    let Some(target) = header.plan.targets.get(step.target) else { return attributes };
    let operation = match (target.api.task(), target.api) {
        (Task::Embed, _) => "embeddings",
        (Task::Rerank, _) => "rerank",
        (Task::Transcribe, _) => "transcription",
        (_, Api::OpenaiChat | Api::OpenaiResponses | Api::Anthropic | Api::Ollama) => "chat",
        _ => "text_completion",
    };
    // The conventions name the flavour of the API here, not who runs the server.
    let api = target.api.to_string();
    attributes.extend([
        text("gen_ai.operation.name", operation),
        text("gen_ai.provider.name", api.split('-').next().unwrap_or_default()),
        text("gen_ai.request.model", key.model.as_ref().unwrap_or(&target.model)),
    ]);
    if let Ok(url) = url::Url::parse(key.replica.as_ref().unwrap_or(&target.url)) {
        attributes.extend(url.host_str().map(|host| text("server.address", host)));
        attributes.extend(url.port_or_known_default().map(|port| number("server.port", port.into())));
    }
    attributes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::plan::{Plan, StepPlan, TargetPlan};

    #[test]
    fn a_value_on_a_bound_falls_into_the_bucket_below_and_old_steps_go() {
        let target =
            TargetPlan { url: "http://host:8000".into(), model: "m".into(), ..TargetPlan::default() };
        let plan = Plan { targets: vec![target], steps: vec![StepPlan::default(); 20], ..Plan::default() };
        let (header, mut metrics) = (Header { plan, ..Header::default() }, Metrics::default());
        assert_eq!(metrics.export(&header, &[], 0), None);
        (0..20).for_each(|step| metrics.add(&Record { step, ..Record::streamed_at(0, [40, 45, 55]) }));
        let body: Value = serde_json::from_str(&metrics.export(&header, &[], 7).unwrap()).unwrap();
        let first_chunk = &body["resourceMetrics"][0]["scopeMetrics"][0]["metrics"][1];
        assert_eq!(first_chunk["name"], "gen_ai.client.operation.time_to_first_chunk");
        let points = first_chunk["histogram"]["dataPoints"].as_array().unwrap();
        assert_eq!(
            (points.len(), &points[0]["bucketCounts"][2], &points[0]["sum"]),
            (16, &json!(1), &json!(0.04))
        );
        let attributes = points[0]["attributes"].as_array().unwrap();
        for wanted in
            [number("llmbench.step", 4), text("gen_ai.operation.name", "chat"), number("server.port", 8000)]
        {
            assert!(attributes.contains(&wanted), "{wanted}");
        }
    }
}
