use serde_json::{Value, json};

use super::{Latency, Options};
use crate::analysis::run::Run;
use crate::data::record::Record;

/// Two requests over 1.02 s, with TTFTs of 200 and 100 ms from the send and a TPOT of 5 ms.
fn result(options: &Options) -> Value {
    let waited = Record {
        start_us: 900_000,
        queued_us: 900_000,
        first_chunk_tokens: Some(3),
        output_tokens: Some(5),
        ..Record::streamed_at(0, [1000, 1010, 1020])
    };
    let run = Run::of(vec![(Default::default(), vec![Record::streamed_at(0, [200, 205, 210]), waited])]);
    let mut line = Vec::new();
    super::write(&mut line, &run, options, || Ok(std::iter::empty())).unwrap();
    serde_json::from_slice(&line).unwrap()
}

#[track_caller]
fn assert_figures(result: &Value, expected: &[(&str, f64)]) {
    for (key, expected) in expected {
        assert!((result[key].as_f64().unwrap() - expected).abs() < 1e-9, "{key}: {}", result[key]);
    }
}

#[test]
fn figures_follow_vllms_definitions() {
    let result = result(&Options::default());
    let expected = [
        ("median_ttft_ms", 150.0),
        ("p99_ttft_ms", 199.0),
        ("std_ttft_ms", 50.0),
        ("mean_tpot_ms", 5.0),
        ("duration", 1.02),
    ];
    assert_figures(&result, &expected);
    assert_eq!(
        (&result["request_rate"], &result["total_output_tokens"], &result["queue_times"]),
        (&json!("inf"), &json!(8), &json!([0.0, 0.9]))
    );
}

#[test]
fn only_the_metrics_and_percentiles_asked_for_are_written() {
    let latencies = vec![Latency::Ttft, Latency::E2elWithClientQueue];
    let result = result(&Options { latencies, percentiles: vec![25.0, 99.9], ..Options::default() });
    let expected =
        [("p25_ttft_ms", 125.0), ("p99.9_ttft_ms", 199.9), ("mean_e2el_including_client_queue_ms", 615.0)];
    assert_figures(&result, &expected);
    assert_eq!([result.get("p99_ttft_ms"), result.get("mean_tpot_ms"), result.get("ttfts")], [None; 3]);
}

#[test]
fn goodput_counts_the_requests_within_every_limit() {
    for (limits, good) in
        [("ttft:200", 2.0), ("ttft:199", 1.0), ("ttft:200 e2el:120", 1.0), ("ttft:200 tpot:4.9", 0.0)]
    {
        let goodput = limits.split(' ').map(|limit| limit.parse().unwrap()).collect();
        assert_figures(
            &result(&Options { goodput, ..Options::default() }),
            &[("request_goodput", good / 1.02)],
        );
    }
}

#[test]
fn details_list_each_request_and_metadata_replaces_no_figure() {
    let metadata =
        serde_json::from_value(json!({"tp": "2", "label": "x", "completed": "9", "ttfts": "9"})).unwrap();
    let result = result(&Options { detailed: true, metadata, ..Options::default() });
    assert_eq!(
        json!(["tp", "label", "completed", "ttfts", "itls", "output_lens", "errors"].map(|key| &result[key])),
        json!(["2", "x", 2, [0.2, 0.1], [[0.005, 0.005], [0.01, 0.01]], [3, 5], ["", ""]])
    );
}
