//! Findings on running servers. What depends on real time is ignored unless asked for: `.ci/findings.sh` does.

mod engine;
mod gateways;
mod real;
mod scenarios;
mod vllm;

use serde_json::Value;

use crate::support::mock::Mock;
use crate::support::{Engine, Sandbox, finding_codes};

#[track_caller]
fn finding<'a>(run: &'a Value, code: &str) -> &'a Value {
    let found = run["findings"].as_array().unwrap().iter().find(|finding| finding["code"] == code);
    found.unwrap_or_else(|| panic!("no {code} in {:#}\n{:#}", run["findings"], run["checklist"]))
}

/// The codes of the findings that are more than a note.
fn warnings(run: &Value) -> Vec<&str> {
    let graver = run["findings"].as_array().unwrap().iter().filter(|finding| finding["severity"] != "info");
    graver.map(|finding| finding["code"].as_str().unwrap()).collect()
}

/// `passed`, `found` or `could_not_tell`.
#[track_caller]
fn assert_outcome(run: &Value, code: &str, outcome: &str) {
    let check = run["checklist"].as_array().unwrap().iter().find(|check| check["code"] == code).unwrap();
    assert_eq!(check["outcome"], outcome, "{check:#}");
}

#[test]
fn a_saved_diagnosis_gives_the_same_findings_and_checklist() {
    let engine = Engine::start(
        "--model builtin:simulated --sim-step-ms 1 --sim-prefill-ms 0.01 --truncate-prompts 300",
    );
    let sandbox = Sandbox::new();
    let diagnosed = sandbox.run(&format!("diagnose --url {} --only truncated-prompt --out run", engine.url));
    diagnosed
        .exits(0)
        .says("error[truncated-prompt]")
        .says("[found] truncated-prompt: The server counted 300 tokens");
    let run = sandbox.json("run/run.json");
    assert_eq!(finding(&run, "truncated-prompt")["evidence"]["counted_tokens"], 300);
    assert_eq!(run["checklist"].as_array().unwrap().len(), 1);
    drop(engine);
    assert_eq!(sandbox.run("report run").exits(0).stdout, diagnosed.stdout);
}

#[test]
fn an_unknown_code_is_refused_with_the_known_ones() {
    Sandbox::new()
        .run("diagnose --only queuing")
        .exits(2)
        .says("slot-pollution")
        .says("similar value exists: 'queueing'");
}

#[test]
fn a_dry_run_states_the_gentle_budget_and_sends_nothing() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    let ran = sandbox.run(&format!("diagnose --url {} --gentle --dry-run", mock.url));
    ran.exits(0).says("at most 2 requests in flight").says("repeated prefixes");
    assert!(!ran.stdout.contains("ladder") && mock.load().is_empty() && !sandbox.path("runs").exists());
    sandbox.run(&format!("diagnose --url {} --gentle -c 8", mock.url)).exits(2).says("no workload or load");
}

#[test]
fn garbage_is_found_in_a_sweep_and_can_be_read_and_traced() {
    let mock = Mock::after_probes(|request, wire| {
        let text = if request.number % 2 == 0 { "!!!!!!" } else { "Once upon a time" };
        let event = serde_json::json!({"id": format!("reply-{}", request.number), "choices": [{"delta": {"content": text}, "finish_reason": "length"}]});
        wire.begin_stream();
        wire.chunk(&format!("data: {event}\n\n"));
        wire.end_stream();
    });
    let (sandbox, sweep) =
        (Sandbox::new(), format!("sweep --url {} -n 8 --input-tokens 20 --slo 'e2e.p50<1min'", mock.url));
    sandbox.run(&format!("{sweep} --save-text --out run"));
    let run = sandbox.json("run/run.json");
    assert_eq!(finding(&run, "corrupt-output")["evidence"]["flawed"], 4);
    assert_eq!(run["steps"][0]["slo"]["attainment"], 0.5);
    for (record, request) in sandbox.lines("run/requests.jsonl").iter().zip(mock.load()) {
        assert!(request.head.contains(&format!("x-request-id: {}", record["request_id"].as_str().unwrap())));
        assert_eq!(record["response_id"], format!("reply-{}", request.number));
        assert_eq!(record["text"]["prompt"], request.body["messages"][0]["content"]);
        assert_eq!(record["text"]["answer"] == "!!!!!!", record["flaw"] == "degenerate");
    }
    sandbox.run(&format!("{sweep} --out plain"));
    assert!(finding_codes(&sandbox.json("plain/run.json")).contains(&"corrupt-output"));
    assert!(!sandbox.read("plain/requests.jsonl").contains("Once upon"));
}

/// Saved from `run streaming-overload`. First tokens came ever later, while the engine's own queue stayed empty.
#[test]
fn a_backlog_in_the_frontend_is_no_limit_of_the_engine() {
    let run = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/samples/slow-detokenizer");
    let report = Sandbox::new().run(&format!("report '{run}' --format json"));
    let run: Value = serde_json::from_str(&report.exits(0).stdout).unwrap();
    assert_eq!(finding_codes(&run), ["overloaded", "prefix-cache-miss", "streaming-penalty"]);
}
