//! Files as real tools write them.

use serde_json::json;

use super::played::{PNG, play, read, refusal, sample, saved};
use crate::load::workload::Order;

#[test]
fn tracelabs_sessions_begin_at_their_arrival_times() {
    let table = std::fs::read_to_string(sample("field/tracelab-arrivals.csv")).unwrap();
    let expected = [(0, 200, 8), (850, 248, 8), (1500, 300, 8), (3000, 100, 8)];
    for table in [table.replace("session_id", "id"), table.replace("arrival_time", "arrival_time_ms"), table]
    {
        assert_eq!(play("--trace", &saved(table)).requests, expected);
    }
}

#[test]
fn a_call_that_two_layers_traced_is_sent_once() {
    let nested = play("--trace", &sample("field/otel-nested.jsonl")).requests;
    assert_eq!(nested, [(0, 100, 20), (2500, 200, 30)]);
    let across = play("--trace", &sample("field/otel-client-and-server.json")).requests;
    assert_eq!(across, [0, 600, 1200, 1800, 2400].map(|start| (start, 100, 5)));
}

#[test]
fn wekas_requests_that_overlapped_do_so_again() {
    // They took 1 s where this server takes 9.1, and the last began 0.4 s after the third's end.
    assert_eq!(play("--trace", &sample("field/weka-overlap.json")).starts(), [0, 50, 100, 9600]);
}

#[test]
fn langfuses_generations_are_sent_as_their_messages() {
    let played = play("--trace", &sample("field/langfuse-generations.jsonl"));
    assert_eq!(played.requests, [(0, 5, 90), (1000, 6, 60)]);
    let messages =
        json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it raining?"}]);
    assert_eq!(played.bodies[0]["messages"], messages);
}

#[test]
fn openinferences_spans_give_their_lengths() {
    assert_eq!(
        play("--trace", &sample("field/openinference.jsonl")).requests,
        [(0, 100, 20), (2500, 200, 30)]
    );
}

#[test]
fn a_spreadsheets_dates_are_not_taken_for_seconds() {
    let file = sample("field/spreadsheet-days.csv");
    assert!(refusal(&file, Order::ByTime).contains("--time-unit days"));
    let starts = play("--time-unit days --trace", &file).starts();
    assert!(starts.iter().zip([0, 2000, 5000]).all(|(start, due)| start.abs_diff(due) <= 1), "{starts:?}");
    let a_day = saved("Timestamp,Request tokens,Response tokens\n46095.25,5,1\n46096.5,5,1");
    assert!(refusal(&a_day, Order::ByTime).contains("--time-unit days"));
}

#[test]
fn parts_with_a_value_and_bfcls_questions_are_requests() {
    let parts = play("--dataset", &sample("field/value-parts.jsonl")).bodies;
    assert_eq!(
        (parts.len(), &parts[0]["messages"]),
        (1, &json!([{"role": "user", "content": "Name a river."}]))
    );
    let bfcl = play("--dataset", &sample("field/bfcl.jsonl")).bodies;
    assert_eq!((bfcl.len(), &bfcl[0]["messages"][0]["content"]), (1, &json!("Will it rain in Ely?")));
    let parameters = json!({"type": "object", "properties": {"town": {"type": "string"}}});
    assert_eq!(bfcl[0]["tools"][0]["function"], json!({"name": "forecast", "parameters": parameters}));
}

/// Each was written with its library's defaults: pandas 3.1, Polars 2.2, DuckDB 2.0 or Hugging Face's datasets 5.2.
#[test]
fn parquet_keeps_the_times_of_every_writer() {
    let names = "pandas-timedelta-ms pandas-timedelta-us pandas-timedelta-ns pandas-datetime-ns pandas-index \
        pandas-null polars-duration polars-datetime polars-time duckdb-interval duckdb-decimal duckdb-timestamp hf-duration";
    for name in names.split(' ') {
        let played = play("--trace", &sample(&format!("parquet/{name}.parquet")));
        assert_eq!(played.requests, [(0, 5, 1), (1500, 7, 2)], "{name}");
    }
    assert_eq!(play("--trace", &sample("parquet/pandas-timedelta-s.parquet")).starts(), [0, 2000]);
    assert_eq!(read(&sample("field/polars-default.parquet"), Order::AsWritten).unwrap().requests, 20);
}

#[test]
fn an_image_in_parquet_is_sent_and_not_the_file_that_it_came_from() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(sample("field/hf-image.parquet"), folder.path().join("train-0.parquet")).unwrap();
    std::fs::write(folder.path().join("0001.png"), "another file").unwrap();
    let body = &play("--dataset", folder.path()).bodies[0];
    assert_eq!(body["messages"][0]["content"][1]["image_url"]["url"], format!("data:image/png;base64,{PNG}"));
    let own = play("--dataset", &sample("parquet/hf-images.parquet")).bodies;
    let image = |row: usize| own[row]["messages"][0]["content"][1]["image_url"]["url"].as_str().unwrap();
    assert_ne!(image(0), image(1));
}
