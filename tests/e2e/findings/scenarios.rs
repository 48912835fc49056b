//! Each field report shows its pattern and its findings on the bundled engine, and its twin none.

use serde_json::Value;

use super::finding;
use crate::support::{Engine, Sandbox, finding_codes};

#[track_caller]
fn scenario(name: &str, expected: &[&str]) -> Value {
    let run = Sandbox::new().measure(&format!("run {name}"));
    let mut codes = finding_codes(&run);
    codes.sort_unstable();
    assert_eq!(codes, expected, "{:#}", run["findings"]);
    for step in run["steps"].as_array().unwrap() {
        assert_eq!(step["requests"]["failed"], 0, "{}", step["error_samples"]);
    }
    run
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
#[ignore = "needs a minute of real time"]
fn simulated_streaming_overload() {
    let run = scenario("streaming-overload", &["overloaded", "prefix-cache-miss", "streaming-penalty"]);
    let sustained = number(&finding(&run, "overloaded")["evidence"]["sustained_per_s"]);
    assert!((1.0..1.6).contains(&sustained), "{sustained}");
    let [overloaded] = &finding(&run, "overloaded")["steps"].as_array().unwrap()[..] else {
        panic!("{run:#}")
    };
    let step = &run["steps"][overloaded.as_u64().unwrap() as usize];
    assert_eq!((number(&step["rate_per_s"]), &step["mode"]), (2.0, &"stream".into()));
}

#[test]
#[ignore = "needs a minute of real time"]
fn simulated_frontend_penalty() {
    let run = scenario("frontend-penalty", &["streaming-penalty", "streaming-penalty", "unequal-output"]);
    let [triton, chat] = [0, 1].map(|frontend| number(&run["streaming_penalties"][frontend]["penalty"]));
    assert!(triton < 0.45 && chat > 0.7, "{triton} and {chat}");
    assert!(number(&finding(&run, "unequal-output")["evidence"]["ratio"]) > 2.0);
}

#[test]
#[ignore = "needs a minute of real time"]
fn simulated_fake_streaming() {
    let run = scenario("fake-streaming", &["buffered-stream", "queueing"]);
    let evidence = &finding(&run, "queueing")["evidence"];
    assert_eq!((&evidence["admitted"], &evidence["in_flight"]), (&16.into(), &64.into()));
    let (few, many) = (&run["steps"][0], &run["steps"][1]);
    assert!(number(&many["ttft_ms"]["p50"]) > 10.0 * number(&few["ttft_ms"]["p50"]));
    assert!(number(&many["queued_ms"]["p50"]) > number(&many["service_ttft_ms"]["p50"]));
}

#[test]
#[ignore = "needs a minute of real time"]
fn simulated_kv_pressure() {
    let run = scenario("kv-pressure", &["kv-pressure"]);
    let evidence = &finding(&run, "kv-pressure")["evidence"];
    assert!(number(&evidence["preemptions"]) > 0.0, "{evidence}");
    assert!((number(&evidence["kv_tokens"]) / 16_384.0 - 1.0).abs() < 0.2, "{evidence}");
}

#[test]
#[ignore = "needs a core of its own for a minute"]
fn computed_slot_slowdown() {
    let run = scenario("slot-slowdown", &["slot-pollution"]);
    let slots = number(&finding(&run, "slot-pollution")["evidence"]["slots"]);
    assert!((slots - 15.0).abs() <= 3.0, "{slots}");
}

#[test]
#[ignore = "needs a core of its own for a minute"]
fn computed_idle_slots() {
    let run = scenario("idle-slots", &["slot-pollution"]);
    let slots = number(&finding(&run, "slot-pollution")["evidence"]["slots"]);
    assert!((slots - 4.0).abs() <= 1.0, "{slots}");
}

macro_rules! without_findings {
    ($($test:ident: $name:literal;)*) => {$(
        #[test]
        #[ignore = "needs a minute of real time"]
        fn $test() {
            scenario($name, &[]);
        }
    )*};
}

without_findings! {
    simulated_streaming_overload_fixed: "streaming-overload-fixed";
    simulated_frontend_penalty_fixed: "frontend-penalty-fixed";
    simulated_fake_streaming_fixed: "fake-streaming-fixed";
    simulated_kv_pressure_fixed: "kv-pressure-fixed";
    computed_slot_slowdown_fixed: "slot-slowdown-fixed";
    computed_idle_slots_fixed: "idle-slots-fixed";
    simulated_chat: "chat";
    simulated_rag: "rag";
    simulated_summarise: "summarise";
    simulated_agents: "agents";
}

/// With `--url`, each scenario sends its report's lengths in its report's protocol.
#[test]
fn against_a_users_server_they_keep_their_reports_lengths() {
    let engine = Engine::start(
        "--model builtin:simulated --sim-step-ms 0 --sim-prefill-ms 0 --sim-decode-ms 0 --sim-attention-ms 0",
    );
    for (name, api, input, output) in [
        ("streaming-overload", "triton", 2000.0, 128.0),
        ("frontend-penalty", "openai-chat", 200.0, 500.0),
        ("fake-streaming", "triton", 1024.0, 1024.0),
        ("slot-slowdown", "llamacpp", 2500.0, 32.0),
        ("idle-slots", "llamacpp", 1134.0, 20.0),
    ] {
        let run = Sandbox::new()
            .measure(&format!("run {name} --url {} --requests 1 --repeats 1 --pause 0s", engine.url));
        assert!(
            run["plan"]["targets"]
                .as_array()
                .unwrap()
                .iter()
                .any(|target| target["api"] == api && target["bundled"] == false)
        );
        let mut lengths = run["steps"].as_array().unwrap().iter().map(|step| &step["mean_lengths"]);
        assert!(
            lengths.any(|lengths| lengths["input"] == input && lengths["asked_output"] == output),
            "{name}"
        );
    }
}
