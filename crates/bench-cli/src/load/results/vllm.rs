//! The JSON that `vllm bench serve --save-result` writes: one result, several appended, or a list of them.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::measured::{Measured, Stated};
use crate::data::plan::TokenSource;
use crate::data::record::{Fault, FaultKind, Outcome, Record};
use crate::data::units::{Micros, SECOND, Span};

/// A cap that the arrivals would fill to this share decides the load, and the rate does not.
const BINDING_CAP: f64 = 0.9;

#[derive(Deserialize)]
struct Saved {
    model_id: Option<String>,
    /// A number, or "inf".
    #[serde(default)]
    request_rate: Value,
    max_concurrency: Option<f64>,
    completed: f64,
    total_input_tokens: f64,
    total_output_tokens: f64,
    mean_ttft_ms: f64,
    mean_tpot_ms: f64,
    /// These are there with `--save-detailed`. Times are in seconds.
    #[serde(default)]
    input_lens: Vec<Option<u32>>,
    #[serde(default)]
    output_lens: Vec<Option<u32>>,
    #[serde(default)]
    start_times: Vec<f64>,
    #[serde(default)]
    ttfts: Vec<f64>,
    #[serde(default)]
    itls: Vec<Vec<f64>>,
}

pub fn read(text: &str) -> Result<Vec<Measured>, String> {
    // Python writes these, and JSON has no word for them.
    let text = text.replace(": Infinity", ": null").replace(": NaN", ": null");
    let mut results: Vec<&RawValue> = Vec::new();
    let not_json = |error: serde_json::Error| format!("it is not valid JSON: {error}");
    for value in serde_json::Deserializer::from_str(&text).into_iter::<&RawValue>() {
        let value = value.map_err(not_json)?;
        results.extend(if value.get().starts_with('[') {
            serde_json::from_str(value.get()).map_err(not_json)?
        } else {
            vec![value]
        });
    }
    let one = |(result, number): (&RawValue, usize)| {
        let saved = serde_json::from_str(result.get()).map_err(|error| {
            format!(
                "it is not what `vllm bench serve --save-result` writes for a streaming server: {}",
                error.to_string().split(" at line").next().unwrap_or_default()
            )
        });
        saved.and_then(Saved::measured).map_err(|cause| format!("result {number}: {cause}"))
    };
    results.into_iter().zip(1..).map(one).collect()
}

impl Saved {
    fn measured(self) -> Result<Measured, String> {
        if self.completed < 1.0 {
            return Err("no request succeeded".into());
        }
        let output_tokens = self.total_output_tokens / self.completed;
        let rate_per_s = self
            .request_rate
            .as_f64()
            .or_else(|| self.request_rate.as_str()?.parse().ok())
            .filter(|rate: &f64| rate.is_finite());
        let in_flight =
            rate_per_s.map(|rate| rate * (self.mean_ttft_ms + self.mean_tpot_ms * output_tokens) / 1e3);
        let users = match in_flight {
            Some(in_flight) => self.max_concurrency.filter(|cap| in_flight >= cap * BINDING_CAP),
            None => Some(self.max_concurrency.unwrap_or(self.completed).min(self.completed)),
        };
        let stated = Stated {
            users,
            rate_per_s,
            requests: Some(self.completed),
            input_tokens: self.total_input_tokens / self.completed,
            output_tokens,
            ttft_ms: self.mean_ttft_ms,
            tpot_ms: self.mean_tpot_ms,
        };
        let means = stated.checked()?;
        Ok(Measured { records: self.records(), means, model: self.model_id })
    }

    fn records(&self) -> Vec<Record> {
        let origin =
            self.start_times.iter().copied().filter(|start| *start > 0.0).reduce(f64::min).unwrap_or(0.0);
        let micros = |seconds: f64| ((seconds * SECOND as f64) as Micros).min(Span::LONGEST);
        let requests =
            itertools::izip!(&self.start_times, &self.ttfts, &self.itls, &self.input_lens, &self.output_lens);
        let record =
            |(start, ttft, gaps, input, output): (&f64, &f64, &Vec<f64>, &Option<u32>, &Option<u32>)| {
                let start_us = micros(start - origin);
                let mut record = Record {
                    planned_us: start_us,
                    start_us,
                    end_us: start_us,
                    streamed: true,
                    input_tokens: *input,
                    ..Record::default()
                };
                let Some(tokens) = output.filter(|tokens| *tokens > 0 && *ttft > 0.0) else {
                    return Record {
                        outcome: Outcome::Failed,
                        error: Some(Fault::new(FaultKind::StreamError, "failed")),
                        ..record
                    };
                };
                for gap in std::iter::once(ttft).chain(gaps) {
                    record.end_us = record.end_us.saturating_add(micros(*gap));
                    record.chunks_us.push(record.end_us);
                }
                // vLLM also times a closing chunk without a token.
                record.chunks_us.truncate(tokens as usize);
                Record {
                    asked_output_tokens: tokens,
                    output_tokens: Some(tokens),
                    output_source: Some(TokenSource::Server),
                    ..record
                }
            };
        let mut records: Vec<Record> = requests.map(record).collect();
        records.sort_by_key(|record| record.start_us);
        // The file names no users. Each request goes to the one that has been free for longest.
        let mut free_since = std::collections::BinaryHeap::new();
        for record in &mut records {
            let is_free =
                free_since.peek().is_some_and(|std::cmp::Reverse((end, _))| *end <= record.start_us);
            let users = free_since.len() as u32;
            record.user = if is_free {
                free_since.pop().map_or(users, |std::cmp::Reverse((_, user))| user)
            } else {
                users
            };
            free_since.push(std::cmp::Reverse((record.end_us, record.user)));
        }
        records
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn result(load: &str) -> String {
        format!(
            r#"{{{load}, "completed": 40, "total_input_tokens": 4000, "total_output_tokens": 2000, "mean_ttft_ms": 100.0, "mean_tpot_ms": 18.0}}"#
        )
    }

    #[test]
    fn the_load_is_whichever_of_the_cap_and_the_rate_decided_it() {
        let loads = [
            r#""request_rate": "inf", "max_concurrency": 8"#,
            r#""request_rate": Infinity, "max_concurrency": null"#,
            r#""request_rate": 2.0, "max_concurrency": 8"#,
            r#""request_rate": 20.0, "max_concurrency": 8"#,
        ];
        let read = read(&loads.map(result).join("\n")).unwrap();
        let loads: Vec<_> = read.iter().map(|load| (load.means.users, load.means.rate_per_s)).collect();
        assert_eq!(loads, [(Some(8), None), (Some(40), None), (None, Some(2.0)), (Some(8), None)]);
        assert_eq!((read[0].means.input_tokens, read[0].means.output_tokens), (100, 50));
    }

    #[test]
    fn other_json_is_refused_by_the_key_that_it_lacks() {
        assert!(read(r#"[{"prompt": "hi"}]"#).err().unwrap().contains("result 1: it is not what `vllm bench serve --save-result` writes for a streaming server: missing field `completed`"));
    }
}
