//! `compare`, `gate` and `ab`.

use serde_json::{Value, json};

use crate::support::{BINARY, Engine, Sandbox};

const WORKLOAD: &str = "--input-tokens 30 --output-tokens 3 --requests 3";

/// A real run whose times are then replaced, so that no verdict depends on how busy this machine is.
fn saved_run(sandbox: &Sandbox, name: &str, command: &str, ttft_ms: u64) {
    sandbox.run(&format!("{command} --model builtin:simulated --repeats 5 --out {name}")).exits(0);
    let mut requests = String::new();
    for mut record in sandbox.lines(&format!("{name}/requests.jsonl")) {
        let start = 1_000_000 * record["index"].as_u64().unwrap();
        let chunks: Vec<u64> = (0..3).map(|chunk| start + ttft_ms * 1000 + chunk * 10_000).collect();
        (record["planned_us"], record["start_us"]) = (json!(start), json!(start));
        (record["end_us"], record["chunks_us"]) = (json!(chunks[2]), json!(chunks));
        requests += &format!("{record}\n");
    }
    sandbox.write(&format!("{name}/requests.jsonl"), requests);
    let ends =
        sandbox.lines(&format!("{name}/timeline.jsonl")).into_iter().filter(|entry| entry["kind"] == "end");
    sandbox
        .write(&format!("{name}/timeline.jsonl"), ends.map(|entry| format!("{entry}\n")).collect::<String>());
}

#[test]
fn gate_gives_each_exit_code() {
    let sandbox = Sandbox::new();
    let sweep = format!("sweep {WORKLOAD}");
    for (name, ttft_ms) in [("old", 100), ("same", 100), ("near", 104), ("slow", 120)] {
        saved_run(&sandbox, name, &sweep, ttft_ms);
    }
    saved_run(&sandbox, "sampled", &format!("{sweep} --temperature 0.7"), 100);
    sandbox.run("gate same --baseline old").exits(0).says("1% is assumed (--noise)");
    sandbox.run("gate slow --baseline old").exits(1).says("FAIL: ttft.p50 at concurrency 1");
    sandbox.run("gate slow --baseline old --max-regression ttft=30%").exits(0);
    sandbox.run("gate slow --baseline old --noise 10%").exits(4).says("No number of repeats");
    sandbox.run("gate near --baseline old").exits(4);
    sandbox
        .run("gate near --baseline old same --baseline slow")
        .exits(4)
        .says("spread of the 3 baselines, pooled");
    sandbox.run("gate sampled --baseline old").exits(2).says("temperature is 0.0 in the baseline and 0.7");
    sandbox.run("gate sampled --baseline old --allow temperature").exits(0);
    sandbox.run("gate slow --slo 'ttft.mean<110ms'").exits(1);
    sandbox.run("gate old --slo 'ttft.mean<110ms'").exits(0);
    sandbox.run("gate old").exits(2).says("nothing to gate on");
    sandbox.run("gate old --baseline absent").exits(2).says("not a run folder");
    sandbox.run("compare old slow").exits(0).says("ttft.p50 ms 100.0 120.0 1.200 1.167..1.234 worse");
    let junit = sandbox.run("gate slow --baseline old --format junit");
    junit.exits(1).says(r#"tests="4" failures="1""#);
}

#[test]
fn a_scenario_saves_its_limits_with_the_run() {
    let sandbox = Sandbox::new();
    sandbox.write("s.toml", "max-regression = ['5%', 'ttft=30%']\nnoise = '0.5%'");
    saved_run(&sandbox, "old", &format!("sweep {WORKLOAD}"), 100);
    saved_run(&sandbox, "slow", &format!("run s.toml {WORKLOAD}"), 120);
    sandbox.run("gate slow --baseline old").exits(0).says("0.5% is assumed");
    sandbox.run("gate slow --baseline old --max-regression ttft=10%").exits(1);
}

fn labels(run: &Value) -> String {
    run["steps"].as_array().unwrap().iter().map(|step| &step["label"].as_str().unwrap()[..1]).collect()
}

#[test]
fn ab_fails_a_slower_url_and_passes_a_faster_one() {
    let sandbox = Sandbox::new();
    let [fast, slow] =
        [20, 60].map(|ms| Engine::start(&format!("--model builtin:simulated --sim-step-ms {ms}")));
    let ab = |baseline: &Engine, candidate: &Engine, out: &str| {
        sandbox.run(&format!(
            "ab --baseline {} --candidate {} {WORKLOAD} --repeats 3 --max-repeats 60 --out {out}",
            baseline.url, candidate.url
        ))
    };
    ab(&fast, &slow, "worse").exits(1).says("FAIL");
    let run = sandbox.json("worse/run.json");
    assert!(labels(&run).starts_with("cbbccb") && run["comparison"]["verdict"] == "fail", "{run}");
    sandbox.run("gate worse").exits(1);
    sandbox.run("compare worse worse").exits(2).says("holds both sides");
    ab(&slow, &fast, "better").exits(0).says("PASS");
}

#[test]
fn ab_restarts_commands_each_turn_and_never_runs_two_at_once() {
    let sandbox = Sandbox::new();
    let command = |name: &str| {
        format!(
            "'for p in $(cat pids); do kill -0 $p && touch overlap; done; echo $$ >> pids; printf {name} >> starts; \
             exec {BINARY} serve --model builtin:simulated --sim-step-ms 2 --port {{port}}'"
        )
    };
    sandbox.write("pids", "");
    // No noise of this size lets a verdict be reached, so the whole budget is spent.
    let flags = format!("{WORKLOAD} --repeats 2 --max-repeats 3 --noise 100% --out run");
    sandbox.run(&format!("ab --baseline {} --candidate {} {flags}", command("b"), command("c"))).exits(4);
    assert_eq!(
        (sandbox.read("starts"), labels(&sandbox.json("run/run.json"))),
        ("cbbccb".into(), "cbbccb".into())
    );
    assert!(!sandbox.path("overlap").exists());
    sandbox
        .run(&format!("ab --baseline {} --candidate 'exit 9 {{port}}'", command("b")))
        .exits(3)
        .says("the candidate");
    sandbox.run("ab --baseline 'a b' --candidate 'c d'").exits(2).says("--baseline needs {port}");
}
