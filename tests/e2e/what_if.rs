//! `predict --set` and `--autoscale`, on a saved run of the real vLLM.

use serde_json::{Value, json};

use crate::predict::VLLM;
use crate::support::Sandbox;

#[test]
fn a_sweep_names_the_cheapest_that_holds_in_the_servers_own_flags() {
    let sandbox = Sandbox::new();
    let question = "--rate 8/s --duration 1min --slo 'ttft.p90<700ms' --set replicas=1,6,7 --set max_running=1,64 --price 3/h";
    // The sample is older than the note of its server's software.
    std::fs::create_dir(sandbox.path("source")).unwrap();
    for name in ["run.json", "requests.jsonl", "timeline.jsonl"] {
        std::fs::copy(format!("{VLLM}/{name}"), sandbox.path(&format!("source/{name}"))).unwrap();
    }
    let mut source = sandbox.json("source/run.json");
    source["servers"] = json!([{"software": "vllm"}]);
    sandbox.write("source/run.json", source.to_string());
    let ran = sandbox.run(&format!("predict source {question} --out run"));
    ran.exits(0)
        .says("Cheapest that meets the SLOs: 6 workers")
        .says("Next best: 7 workers")
        .says("--max-num-seqs 64");
    let run = sandbox.json("run/run.json");
    assert_eq!(
        (&run["best"], &run["steps"][3]["settings"]),
        (&json!({"max_running": "64", "replicas": "6"}), &run["best"])
    );
    assert_eq!(
        sandbox.run("report run").exits(0).says("a router takes the workers in turn").stdout,
        ran.stdout
    );
    assert!(sandbox.read("run/report.html").contains("TTFT p90 against replicas"));
    sandbox
        .run(&format!(
            "predict {VLLM} --rate 8/s --duration 30s --slo 'ttft.p90<1ms' --set replicas=1,2 --out none"
        ))
        .exits(1)
        .says("None meets");
}

#[test]
fn a_long_prediction_is_packed_without_each_tokens_time_and_opens_again() {
    let sandbox = Sandbox::new();
    let run =
        sandbox.measure(&format!("predict {VLLM} --rate 1/s -n 100001 --input-tokens 50 --output-tokens 30"));
    let (step, size) = (&run["steps"][0], sandbox.path("run/requests.jsonl.gz").metadata().unwrap().len());
    assert!(step["itl_ms"].is_null() && step["tpot_ms"]["count"] == 100_001 && size < 10_000_000, "{size}");
    let saved: Value =
        serde_json::from_str(&sandbox.run("report run --format json").exits(0).stdout).unwrap();
    assert_eq!(saved["steps"], run["steps"]);
}

#[test]
fn a_plan_has_replicas_in_each_window_and_both_costs() {
    let sandbox = Sandbox::new();
    let day = "--shape 10/min..2/s:20min,2/s:10min,10/min:20min --window 10min --slo 'tpot.p90<25ms'";
    let run = sandbox.measure(&format!("predict {VLLM} {day} --autoscale 30s --price 3/h"));
    let replicas = |place: usize| run["steps"][0]["windows"][place]["replicas"].as_u64().unwrap();
    let [fixed, autoscaled] =
        ["cost_fixed", "cost_autoscaled"].map(|key| run["capacity"][key].as_f64().unwrap());
    assert!(replicas(4) == 1 && replicas(2) > 1 && (2.5..fixed).contains(&autoscaled), "{}", run["capacity"]);
    // A plan that rests on fuller batches than were measured is none.
    let loose = sandbox.run(&format!(
        "predict {VLLM} --shape 4/s:10min --slo 'tpot.p90<1s' --autoscale 30s --price 3/h --out loose"
    ));
    loose.exits(4).says("No fleet can be planned");
    assert!(sandbox.json("loose/run.json")["capacity"]["cost_fixed"].is_null());
    sandbox.run("report run").exits(0).says("A fixed fleet needs").says("from min");
    assert!(sandbox.read("run/report.html").contains("<h3>Replicas</h3>"));
}

#[test]
fn what_cannot_be_predicted_is_refused_with_its_cause_and_leaves_no_folder() {
    let sandbox = Sandbox::new();
    for (flags, cause) in [
        ("--set replica=2", "did you mean replicas?"),
        ("--set replicas=2 --set replicas=3", "names replicas twice"),
        ("--set replicas=1..200 --set max_running=1..9", "limit of 512"),
        ("--set kv_tokens=90000,500", "kv_tokens=500 is smaller than one request"),
        ("--autoscale 5min --shape 100000/s:1h --slo 'ttft.p90<1s'", "2 million requests"),
        ("--autoscale 5min --shape 1/s:1h", "needs an objective"),
        ("--autoscale 5min --rate 1/s --slo 'ttft.p90<1s'", "give --trace or --shape"),
        ("--autoscale 5min --shape 1/s:1h --slo 'ttft.p90<1s' --set replicas=2", "chooses the replicas"),
    ] {
        sandbox.run(&format!("predict {VLLM} {flags} --out run")).exits(2).says(cause);
        assert!(!sandbox.path("run").exists());
    }
}
