//! Whole diagnoses of the real vLLM, whose card is a stand-in with known costs.

use serde_json::Value;

use super::{finding, warnings};
use crate::real::server::RealServer;
use crate::support::Sandbox;

#[track_caller]
fn diagnosis(flags: &str, expected: &[&str]) -> Value {
    let server = RealServer::python_vllm(flags);
    let run = Sandbox::new().measure(&format!("diagnose --url {}", server.url));
    assert_eq!(warnings(&run), expected, "{:#}\n{:#}", run["findings"], run["checklist"]);
    run
}

#[test]
#[ignore = "needs vLLM"]
fn healthy() {
    diagnosis("", &[]);
}

#[test]
#[ignore = "needs vLLM"]
fn without_prefix_caching() {
    diagnosis("--no-enable-prefix-caching", &["prefix-cache-miss"]);
}

#[test]
#[ignore = "needs vLLM"]
fn with_a_stream_interval() {
    diagnosis("--stream-interval 10", &["buffered-stream"]);
}

#[test]
#[ignore = "needs vLLM"]
fn with_48_sequences() {
    let run = diagnosis("--max-num-seqs 48", &["queueing"]);
    assert_eq!(finding(&run, "queueing")["evidence"]["admitted"], 48);
}

#[test]
#[ignore = "needs vLLM"]
fn with_a_small_kv_cache() {
    let run = diagnosis("--num-gpu-blocks-override 130 --max-model-len 8192", &["kv-pressure"]);
    assert!(!run["findings"].to_string().contains("--max-num-seqs"));
}

#[test]
#[ignore = "needs vLLM"]
fn with_a_large_token_budget() {
    let run = diagnosis("--max-num-batched-tokens 8192", &["prefill-stall"]);
    let advice = finding(&run, "prefill-stall")["advice"].as_str().unwrap();
    assert!(advice.contains("--max-num-batched-tokens") && !advice.contains("chunked"), "{advice}");
}

#[test]
#[ignore = "needs vLLM"]
fn a_short_healthy_sweep_is_told_nothing() {
    let server = RealServer::python_vllm("");
    let run = Sandbox::new().measure(&format!(
        "sweep --url {} --rate 2/s --duration 14s --seed 7 --input-tokens 2000",
        server.url
    ));
    assert!(warnings(&run).iter().all(|code| *code == "client-limited"), "{:#}", run["findings"]);
}
