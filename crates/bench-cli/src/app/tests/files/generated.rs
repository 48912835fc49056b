//! Any trace, in each layout and each syntax, plays as it was recorded.
//!
//! The server takes as long as each recorded call took, so the same starts and lengths mean the same parallelism.

use std::io::Write;
use std::sync::Arc;

use itertools::Itertools;
use parquet::basic::{Compression, ConvertedType, Repetition, Type as Physical};
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::played::{TOKEN_MS, lines, play, saved};

const EPOCH_MS: u64 = 1_773_446_400_000;

#[derive(Clone, Copy, Debug)]
struct Call {
    number: usize,
    session: u8,
    start_ms: u64,
    input: u64,
    output: u64,
}

impl Call {
    /// Its start and end in Unix milliseconds.
    fn times(&self) -> [u64; 2] {
        [EPOCH_MS + self.start_ms, EPOCH_MS + self.start_ms + self.output * TOKEN_MS]
    }

    fn dates(&self, format: &str) -> [String; 2] {
        self.times()
            .map(|ms| jiff::Timestamp::from_millisecond(ms as i64).unwrap().strftime(format).to_string())
    }

    fn seconds(&self) -> f64 {
        self.start_ms as f64 / 1e3
    }
}

const ISO: &str = "%Y-%m-%dT%H:%M:%S%.3fZ";

/// Each writes a call as the records that it leaves.
type Layout = fn(&Call) -> Vec<Value>;

const LAYOUTS: [(&str, Layout); 14] = [
    ("Mooncake", |call| {
        vec![json!({"timestamp": call.start_ms, "input_length": call.input, "output_length": call.output})]
    }),
    ("Azure", |call| {
        vec![
            json!({"TIMESTAMP": call.dates("%d %b %Y %H:%M:%S%.3f")[0], "ContextTokens": call.input, "GeneratedTokens": call.output}),
        ]
    }),
    ("BurstGPT", |call| {
        vec![
            json!({"Timestamp": call.seconds(), "Request tokens": call.input, "Response tokens": call.output}),
        ]
    }),
    ("Vidur", |call| {
        vec![
            json!({"arrived_at": call.seconds(), "num_prefill_tokens": call.input, "num_decode_tokens": call.output}),
        ]
    }),
    ("Bailian", |call| {
        vec![
            json!({"chat_id": call.number, "parent_chat_id": -1, "timestamp": call.seconds(), "input_length": call.input, "output_length": call.output}),
        ]
    }),
    ("LiteLLM", |call| {
        let ([start, end], text) = (call.dates("%Y-%m-%d %H:%M:%S%.6f"), "word ".repeat(call.input as usize));
        vec![
            json!({"session_id": call.session, "startTime": start, "endTime": end, "messages": [{"role": "user", "content": text}],
            "prompt_tokens": call.input, "completion_tokens": call.output, "max_tokens": 4096}),
        ]
    }),
    ("TraceLab's table", |call| {
        vec![
            json!({"id": call.number, "arrival_time": call.start_ms, "round_idx": 0, "prefix_len": call.input / 2,
            "input_len": call.input - call.input / 2, "output_len": call.output}),
        ]
    }),
    ("TraceLab", |call| {
        let [start, end] = call.dates(ISO);
        vec![
            json!({"session_id": call.number, "round_index": 0, "input_tokens_total": call.input, "output_tokens": call.output,
            "timing_events": [{"event_type": "user_message", "timestamp": start}, {"event_type": "text", "timestamp": end}]}),
        ]
    }),
    ("OpenTelemetry, traced twice", |call| {
        let [start, end] = call.dates(ISO);
        let span = |layer: u8| {
            json!({"trace_id": call.session, "span_id": format!("{} {layer}", call.number), "parent_span_id": format!("{} {}", call.number, layer - 1),
                "start_time": start, "end_time": end, "attributes": {"gen_ai.usage.input_tokens": call.input, "gen_ai.usage.output_tokens": call.output}})
        };
        vec![span(2), span(1)]
    }),
    ("OTLP", |call| {
        let [start, end] = call.times().map(|ms| format!("{ms}000000"));
        let attributes =
            [("llm.token_count.prompt", call.input), ("llm.token_count.completion", call.output)]
                .map(|(key, count)| json!({"key": key, "value": {"intValue": count.to_string()}}));
        vec![
            json!({"traceId": call.session, "spanId": call.number, "startTimeUnixNano": start, "endTimeUnixNano": end, "attributes": attributes}),
        ]
    }),
    ("Jaeger", |call| {
        let tags =
            [("gen_ai.usage.prompt_tokens", call.input), ("gen_ai.usage.completion_tokens", call.output)]
                .map(|(key, count)| json!({"key": key, "type": "int64", "value": count}));
        vec![
            json!({"traceID": call.session, "spanID": call.number, "startTime": call.times()[0] * 1000, "duration": call.output * TOKEN_MS * 1000, "tags": tags}),
        ]
    }),
    ("Phoenix", |call| {
        let [start, end] = call.times();
        ["LLM", "CHAIN"].map(|kind| json!({"context.trace_id": call.session, "context.span_id": format!("{kind} {}", call.number), "span_kind": kind,
            "start_time": start, "end_time": end, "attributes.llm.token_count.prompt": call.input, "attributes.llm.token_count.completion": call.output})).into()
    }),
    ("Langfuse", |call| {
        let [start, end] = call.dates(ISO);
        let usage = json!({"input": call.input - 1, "input_cached_tokens": 1, "output": call.output, "total": call.input + call.output});
        ["SPAN", "GENERATION"]
            .map(|kind| {
                json!({"id": format!("{kind} {}", call.number), "type": kind, "traceId": call.session,
            "startTime": start, "endTime": end, "input": {"args": []}, "usageDetails": usage})
            })
            .into()
    }),
    ("LangSmith", |call| {
        let [start, end] = call.dates(ISO);
        ["chain", "llm"].map(|kind| json!({"id": format!("{kind} {}", call.number), "run_type": kind, "trace_id": call.session,
            "start_time": start, "end_time": end, "prompt_tokens": call.input, "completion_tokens": call.output})).into()
    }),
];

/// The names of the records' fields, and each record's values as texts.
fn cells(records: &[Value]) -> (Vec<&String>, Vec<Vec<String>>) {
    let names = records[0].as_object().unwrap().keys().collect_vec();
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let rows = records.iter().map(|record| names.iter().map(|name| text(&record[name])).collect()).collect();
    (names, rows)
}

fn table(records: &[Value], delimiter: u8) -> Vec<u8> {
    let ((names, rows), mut writer) =
        (cells(records), csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new()));
    writer.write_record(names).unwrap();
    rows.iter().for_each(|row| writer.write_record(row).unwrap());
    writer.into_inner().unwrap()
}

fn parquet(records: &[Value]) -> Vec<u8> {
    let (names, rows) = cells(records);
    let column = |name: &&String| {
        let text =
            Type::primitive_type_builder(name, Physical::BYTE_ARRAY).with_converted_type(ConvertedType::UTF8);
        Arc::new(text.with_repetition(Repetition::REQUIRED).build().unwrap())
    };
    let schema =
        Type::group_type_builder("rows").with_fields(names.iter().map(column).collect()).build().unwrap();
    let properties =
        WriterProperties::builder().set_compression(Compression::ZSTD(Default::default())).build();
    let mut writer = SerializedFileWriter::new(Vec::new(), schema.into(), properties.into()).unwrap();
    for rows in rows.chunks(3) {
        let mut group = writer.next_row_group().unwrap();
        for place in 0..names.len() {
            let values = rows.iter().map(|row| ByteArray::from(&*row[place])).collect_vec();
            let mut column = group.next_column().unwrap().unwrap();
            column.typed::<ByteArrayType>().write_batch(&values, None, None).unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    writer.into_inner().unwrap()
}

fn in_each_syntax(records: &[Value]) -> [(&str, Vec<u8>); 6] {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&table(records, b'\t')).unwrap();
    [
        ("JSON Lines", lines(records).into()),
        ("a JSON array", serde_json::to_vec_pretty(records).unwrap()),
        ("a list under a key", json!({"data": records, "page": 1}).to_string().into()),
        ("CSV", table(records, b',')),
        ("gzipped TSV", gzip.finish().unwrap()),
        ("Parquet", parquet(records)),
    ]
}

/// In any order. Starts lie on a grid of 50 ms, so that some calls begin together and some as another ends.
fn traces() -> impl Strategy<Value = Vec<Call>> {
    proptest::collection::vec((0..3_u8, 0..80_u64, 2..150_u64, 1..20_u64), 2..14).prop_map(|calls| {
        let call = |(number, (session, step, input, output))| Call {
            number,
            session,
            start_ms: step * 50,
            input,
            output,
        };
        calls.into_iter().enumerate().map(call).collect()
    })
}

fn recorded(calls: &[Call]) -> Vec<(u64, u64, u64)> {
    let first = calls.iter().map(|call| call.start_ms).min().unwrap();
    calls.iter().map(|call| (call.start_ms - first, call.input, call.output)).sorted().collect()
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 32,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(seeded(6))]

    #[test]
    fn a_trace_plays_as_recorded_in_each_layout_and_syntax(calls in traces()) {
        for (layout, write) in LAYOUTS {
            let records = calls.iter().flat_map(write).collect_vec();
            for (syntax, bytes) in in_each_syntax(&records) {
                prop_assert_eq!(play("--trace", &saved(bytes)).requests, recorded(&calls), "{} as {}", layout, syntax);
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    /// Weka's sessions have no start times, so a trace is one session.
    #[test]
    fn a_session_plays_as_recorded_in_wekas_layout(calls in traces()) {
        let request = |call: &Call| {
            json!({"t": call.seconds() + 0.025, "in": call.input, "out": call.output, "api_time": (call.output * TOKEN_MS) as f64 / 1e3})
        };
        let requests = calls.iter().sorted_by_key(|call| call.start_ms).map(request).collect_vec();
        prop_assert_eq!(play("--trace", &saved(json!({"requests": requests}).to_string())).requests, recorded(&calls));
    }

    /// With each answer twice as long, a call still begins only after all that had ended before it.
    #[test]
    fn on_a_slower_server_a_call_waits_for_those_that_it_followed(calls in traces()) {
        let calls = calls.into_iter().map(|call| Call { session: 0, input: call.number as u64 + 2, ..call }).collect_vec();
        let records = calls.iter().flat_map(LAYOUTS[8].1).collect_vec();
        let played = play("--scale-lengths 2 --trace", &saved(lines(&records))).requests;
        let start = |call: &Call| played.iter().find(|(_, input, _)| *input == 2 * call.input).unwrap().0;
        for (earlier, later) in calls.iter().cartesian_product(&calls).filter(|(a, b)| a.times()[1] <= b.times()[0]) {
            prop_assert!(start(later) >= start(earlier) + 2 * earlier.output * TOKEN_MS);
        }
    }
}
