//! The JSON that `vllm bench serve --save-result` writes: one result, several appended, or a list of them.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::measured::{Measured, Stated};
use crate::data::header::{FORMAT, Header};
use crate::data::imported::{Imported, ImportedStep};
use crate::data::metric::{Metric, Statistic};
use crate::data::plan::{Load, Pattern, Plan, StepPlan, TargetPlan, TokenSource};
use crate::data::record::{Fault, FaultKind, Outcome, Record};
use crate::data::secrets;
use crate::data::units::{Micros, Rate, SECOND, Span};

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
    #[serde(flatten)]
    others: serde_json::Map<String, Value>,
}

pub fn read(text: &str) -> Result<Vec<Measured>, String> {
    each_result(text, Saved::measured)
}

/// The results as the steps of one run. Those of one load are its repeats.
pub fn import(text: &str, file: &str) -> Result<Imported, String> {
    let results = each_result(text, |saved| Ok((saved.as_step()?, saved)))?;
    let imported_from = Some(secrets::redact_in_name(file));
    let mut header = Header { format: FORMAT, complete: true, imported_from, ..Header::default() };
    header.origin_unix_us = results.first().and_then(|(_, first)| first.unix_us()).unwrap_or(0);
    let (plan, mut steps, mut ended_us): (&mut Plan, _, Micros) = (&mut header.plan, Vec::new(), 0);
    for ((load, mut step), saved) in results {
        let model = saved.model_id.as_deref().map(secrets::redact_in_name).unwrap_or_default();
        plan.model.get_or_insert_with(|| model.clone());
        let target = plan.targets.iter().position(|known| known.model == model).unwrap_or_else(|| {
            plan.targets.push(TargetPlan { model, ..TargetPlan::default() });
            plan.targets.len() - 1
        });
        let label = saved.others.get("label").and_then(Value::as_str).map(secrets::redact_in_name);
        let own = StepPlan { label, target, load, ..StepPlan::default() };
        let repeat = plan.steps.iter().filter(|earlier| earlier.same_point(&own)).count() as u32;
        plan.steps.push(StepPlan { repeat, ..own });
        step.records.iter_mut().for_each(|record| record.shift(ended_us));
        ended_us = step.records.iter().map(|record| record.end_us).fold(ended_us, Micros::max);
        steps.push(step);
    }
    Ok(Imported { header, steps })
}

fn each_result<T>(text: &str, take: impl Fn(Saved) -> Result<T, String>) -> Result<Vec<T>, String> {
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
        saved.and_then(&take).map_err(|cause| format!("result {number}: {cause}"))
    };
    results.into_iter().zip(1..).map(one).collect()
}

impl Saved {
    fn check(&self) -> Result<(), String> {
        match self.others.get("predicted") {
            Some(Value::Bool(true)) => Err("it is a prediction of llmbench's, and was not measured".into()),
            _ if self.completed < 1.0 => Err("no request succeeded".into()),
            _ => Ok(()),
        }
    }

    fn rate_per_s(&self) -> Option<f64> {
        let rate = self.request_rate.as_f64().or_else(|| self.request_rate.as_str()?.parse().ok());
        rate.filter(|rate: &f64| rate.is_finite())
    }

    /// vLLM names no time zone.
    fn unix_us(&self) -> Option<u64> {
        let date =
            jiff::civil::DateTime::strptime("%Y%m%d-%H%M%S", self.others.get("date")?.as_str()?).ok()?;
        jiff::tz::Offset::UTC.to_timestamp(date).ok()?.as_microsecond().try_into().ok()
    }

    /// The load is the one that was asked for, whatever the server made of it.
    fn as_step(&self) -> Result<(Load, ImportedStep), String> {
        self.check()?;
        let number = |key: &str| self.others.get(key)?.as_f64().filter(|number| *number >= 0.0);
        // Counts are held to what 32 bits hold, so that no sum of them overflows.
        let (completed, failed) = (u64::from(self.completed as u32), number("failed"));
        let failed = failed.or(number("num_prompts").map(|sent| sent - self.completed)).unwrap_or(0.0) as u32;
        let (sent, cap) =
            (completed + u64::from(failed), self.max_concurrency.map(|cap| (cap as u32).max(1)));
        let load = match self.rate_per_s().filter(|rate| *rate > 0.0) {
            Some(rate) => Load {
                pattern: Pattern::Rate { rate: Rate::each_second(rate), burstiness: number("burstiness") },
                max_concurrency: cap,
                ..Load::default()
            },
            None => Load { pattern: Pattern::closed(cap.unwrap_or(sent as u32)), ..Load::default() },
        };
        let means = [(Metric::Ttft, self.mean_ttft_ms), (Metric::Tpot, self.mean_tpot_ms)];
        let stated = self.others.iter().filter_map(|(key, ms)| {
            let (statistic, metric) = key.strip_suffix("_ms")?.split_once('_')?;
            let metric = Metric::ALL.into_iter().find(|own| own.name() == metric.replace("e2el", "e2e"))?;
            Some((metric, statistic.replace("median", "p50").parse().ok()?, ms.as_f64()?))
        });
        let step = ImportedStep {
            records: self.records(),
            completed,
            failed: failed.into(),
            input_tokens: self.total_input_tokens as u64,
            output_tokens: self.total_output_tokens as u64,
            duration_s: number("duration").filter(|seconds| *seconds > 0.0),
            latencies_ms: means
                .map(|(metric, ms)| (metric, Statistic::Mean, ms))
                .into_iter()
                .chain(stated)
                .collect(),
        };
        Ok((Load { requests: Some(sent), ..load }, step))
    }

    fn measured(self) -> Result<Measured, String> {
        self.check()?;
        let (output_tokens, rate_per_s) = (self.total_output_tokens / self.completed, self.rate_per_s());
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
