//! Findings on running servers. What depends on real time is ignored unless asked for: `.ci/findings.sh` does.

mod engine;
mod real;
mod scenarios;

use serde_json::Value;

use crate::support::{Engine, Sandbox};

#[track_caller]
fn finding<'a>(run: &'a Value, code: &str) -> &'a Value {
    let found = run["findings"].as_array().unwrap().iter().find(|finding| finding["code"] == code);
    found.unwrap_or_else(|| panic!("no {code} in {:#}\n{:#}", run["findings"], run["checklist"]))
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
