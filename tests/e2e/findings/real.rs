//! `diagnose` against software that llmbench's authors did not write.

use serde_json::Value;

use super::{assert_outcome, finding, warnings};
use crate::real::server::RealServer;
use crate::support::Sandbox;

fn llama_cpp(cache: &str, flags: &str) -> Value {
    let server = RealServer::llama_cpp(&format!("-c 8192 -np 4 --cache-ram 0 -fa off {cache}"));
    Sandbox::new().measure(&format!("diagnose --url {} {flags}", server.url))
}

const ONLY: &str = "--api llamacpp --only slot-pollution";

#[test]
#[ignore = "needs llama.cpp"]
fn llama_cpp_with_a_unified_cache_pollutes_its_slots() {
    assert_outcome(&llama_cpp("-kvu", ONLY), "slot-pollution", "found");
}

#[test]
#[ignore = "needs llama.cpp"]
fn llama_cpp_with_a_cache_for_each_slot_does_not() {
    assert_outcome(&llama_cpp("-no-kvu", ONLY), "slot-pollution", "passed");
}

#[test]
#[ignore = "needs llama.cpp"]
fn llama_cpp_in_a_whole_diagnosis_is_told_of_its_unified_cache() {
    assert_outcome(&llama_cpp("-kvu", ""), "slot-pollution", "found");
}

#[test]
#[ignore = "needs llama.cpp"]
fn llama_cpp_in_a_whole_diagnosis_is_not_told_of_one_that_it_lacks() {
    let run = llama_cpp("-no-kvu", "");
    assert!(!warnings(&run).contains(&"slot-pollution"), "{:#}", run["findings"]);
}

#[test]
#[ignore = "needs Ollama"]
fn ollama_serves_one_at_a_time_and_cuts_prompts() {
    let server = RealServer::ollama();
    let run =
        Sandbox::new().measure(&format!("diagnose --url {} --only queueing,truncated-prompt", server.url));
    assert_eq!(finding(&run, "queueing")["evidence"]["admitted"], 1);
    assert!(finding(&run, "truncated-prompt")["evidence"]["counted_tokens"].as_u64().unwrap() <= 4096);
}

/// Its four slots are a true cap, so that is all that it may be told.
#[test]
#[ignore = "needs llama.cpp"]
fn llama_cpp_that_is_healthy_is_told_of_its_slots_and_no_more() {
    let server = RealServer::llama_cpp("-c 16384 -np 4 -b 256 --metrics");
    let run = Sandbox::new().measure(&format!("diagnose --url {}", server.url));
    assert_eq!(finding(&run, "queueing")["evidence"]["admitted"], 4);
    assert!(warnings(&run).iter().all(|code| *code == "queueing"), "{:#}", run["findings"]);
}

/// Saved from vLLM 0.35, with a stand-in for the card, at 2.9 requests a second. It holds 3.7.
#[test]
fn a_vllm_whose_batch_is_still_filling_is_not_overloaded() {
    let run = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/samples/vllm-filling-its-batch");
    let report = Sandbox::new().run(&format!("report '{run}'"));
    report.exits(0).says("16/41");
    assert!(!report.stdout.contains("overloaded"), "{}", report.stdout);
}

/// Saved from llama.cpp with a cache for each slot. Over two short rounds of probes, its TPOT wandered by a tenth.
#[test]
fn a_llama_cpp_whose_speed_wanders_is_not_polluted() {
    let run = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/samples/llama.cpp-wandering");
    Sandbox::new().run(&format!("report '{run}'")).exits(0).says("[passed] slot-pollution");
}
