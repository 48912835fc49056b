//! `predict` and the server's model, on a saved run of the real vLLM and on tables.

use serde_json::Value;

use crate::support::{Engine, Ran, Sandbox};

/// At 2 a second and 2,000 tokens in. Its card took 15 ms a step and 0.1 ms a prompt token.
pub const VLLM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/samples/vllm-filling-its-batch");

/// From the same costs and 0.05 ms a request, worked out by hand for users who send four requests each.
const TABLE: &str = "concurrency,input_tokens,output_tokens,ttft_ms,tpot_ms
1,200,200,40,15.1
1,2000,200,220,15.3
8,200,200,130,16.2
32,200,200,330,20.3
";

/// One more row, which fills the cache as far as a queue of long prompts does.
const FULL_CACHE: &str = "16,2000,200,750,32\n";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

#[track_caller]
fn assert_near(value: &Value, truth: f64, share: f64) {
    assert!((number(value) / truth - 1.0).abs() <= share, "{value} is not within {share} of {truth}");
}

fn measured(sandbox: &Sandbox) -> Value {
    serde_json::from_str(&sandbox.run(&format!("report {VLLM} --format json --price 3.6/h")).exits(0).stdout)
        .unwrap()
}

#[test]
fn a_run_of_vllm_gives_its_costs_no_limit_that_it_never_met_and_parts_that_add_up() {
    let sandbox = Sandbox::new();
    let run = measured(&sandbox);
    let (model, step) = (&run["server_model"], &run["steps"][0]);
    assert_near(&model["step_ms"], 15.0, 0.05);
    assert_near(&model["prefill_ms_per_token"], 0.1, 0.05);
    assert!(
        model["max_running"].is_null() && model["kv_tokens"].is_null() && model["prefix_reuse"].is_null(),
        "{model}"
    );
    assert_eq!((&run["predicted"], &model["fit"]["explains_run"]), (&false.into(), &true.into()));
    for metric in ["ttft", "tpot"] {
        let parts: f64 = step["breakdown_ms"][metric].as_object().unwrap().values().map(number).sum();
        assert_near(&step[format!("{metric}_ms")]["mean"], parts, 1e-4);
    }
    assert_near(&step["cost_per_million_output_tokens"], 1000.0 / number(&step["output_tokens_per_s"]), 1e-9);
    sandbox.run(&format!("report {VLLM}")).says("% prefill; TPOT");
}

#[test]
fn a_prediction_gives_back_the_measured_load_and_says_where_it_goes_further() {
    let sandbox = Sandbox::new();
    let run = sandbox.measure(&format!("predict {VLLM} --rate 2/s,20/s --duration 14s --seed 7"));
    let (truth, [same, further]) = (&measured(&sandbox)["steps"][0], [0, 1].map(|step| &run["steps"][step]));
    assert_eq!((&run["predicted"], &same["requests"]["sent"]), (&true.into(), &truth["requests"]["sent"]));
    assert_near(&same["tpot_ms"]["mean"], number(&truth["tpot_ms"]["mean"]), 0.05);
    assert_near(&same["ttft_ms"]["mean"], number(&truth["ttft_ms"]["mean"]), 0.15);
    let range = &same["range"]["tpot_ms"];
    assert!(
        number(&range[0]) < number(&same["tpot_ms"]["mean"])
            && number(&same["tpot_ms"]["mean"]) < number(&range[1])
    );
    assert_eq!((&same["extrapolated"], &further["extrapolated"]), (&false.into(), &true.into()));
    sandbox
        .run("report run")
        .exits(0)
        .says("Predicted from")
        .says("#1 is extrapolated")
        .says("would help most");
    let saved: Value = serde_json::from_str(&sandbox.run("report run --format json").stdout).unwrap();
    assert_eq!(saved["steps"], run["steps"]);
}

#[test]
fn a_prediction_passes_no_gate_and_is_no_source() {
    let sandbox = Sandbox::new();
    sandbox.measure(&format!("predict {VLLM} --rate 2/s --duration 14s --seed 7 --slo 'ttft.p50<1min'"));
    sandbox.run("gate run").exits(4).says("is a prediction");
    sandbox.run("report run --format junit").says("<skipped");
    sandbox.run("predict run -c 2").exits(2).says("is a prediction itself");
    sandbox.run(&format!("predict {VLLM} --url localhost:1")).exits(2).says("not both");
}

#[test]
fn a_table_predicts_another_shape_and_one_that_no_batch_explains_gives_a_warning() {
    let sandbox = Sandbox::new();
    sandbox.write("table.csv", TABLE);
    let run = sandbox.measure("predict table.csv -c 16 --input-tokens 1000 --output-tokens 200");
    // 15 + 16 × (0.05 + 0.11) for a step, and 13 others' prompts of 100 ms over 200 tokens.
    assert_near(&run["steps"][0]["tpot_ms"]["mean"], 24.1, 0.1);
    assert_eq!(run["prediction"]["warnings"], serde_json::json!([]));
    sandbox.write("wild.csv", TABLE.replace("16.2", "90").replace("20.3", "4"));
    sandbox.run("predict wild.csv -c 2").exits(0).says("does not explain its source");
}

#[test]
fn vllms_result_file_is_a_source() {
    let sandbox = Sandbox::new();
    sandbox.write("result.json", &sandbox.run(&format!("report {VLLM} --format vllm")).stdout);
    let run = sandbox.measure("predict result.json -c 1");
    assert_near(&run["steps"][0]["mean_lengths"]["input"], 2000.0, 0.01);
}

#[test]
fn a_target_rate_gives_replicas_and_their_cost() {
    let sandbox = Sandbox::new();
    sandbox.write("table.csv", format!("{TABLE}{FULL_CACHE}"));
    let run = sandbox.measure("predict table.csv --input-tokens 2000 --output-tokens 20 --slo 'ttft.p90<750ms' --target-rate 10/s --price 3/h");
    let capacity = &run["capacity"];
    let (rate, replicas) = (number(&capacity["rate_per_s"]), number(&capacity["replicas"]));
    // A prompt takes 0.2 s, so 5 a second is the most.
    assert!((1.2..4.8).contains(&rate) && capacity["range"][0] == capacity["rate_per_s"], "{capacity}");
    assert_eq!((replicas, number(&capacity["cost_per_hour"])), ((10.0 / rate).ceil(), replicas * 3.0));
}

#[test]
fn a_capacity_goes_no_further_than_the_measurements() {
    let sandbox = Sandbox::new();
    sandbox.write("table.csv", TABLE);
    let run =
        sandbox.measure("predict table.csv --input-tokens 2000 --output-tokens 20 --slo 'ttft.p90<750ms'");
    assert_eq!(run["steps"][0]["extrapolated"], false);
    assert!(
        run["capacity"]["summary"]
            .as_str()
            .unwrap()
            .contains("lowered to stay within the loads that were measured"),
        "{}",
        run["capacity"]
    );
}

#[test]
fn the_capacity_for_sessions_is_in_users() {
    let sandbox = Sandbox::new();
    let engine = Engine::start("--model builtin:simulated --sim-step-ms 10 --slots 4");
    let load = "--input-tokens 100..300 --output-tokens 10..30 --turns 3 --turn-tokens 20";
    sandbox.run(&format!("sweep --url {} {load} -c 1,12 -n 72 --out measured", engine.url)).exits(0);
    sandbox.run(&format!("predict measured {load} --think-time 1s --slo 'ttft.p90<300ms' --out run"));
    let run = sandbox.json("run/run.json");
    assert!(
        run["steps"][0]["concurrency"].is_u64() && run["capacity"]["rate_per_s"].is_null(),
        "{}",
        run["capacity"]
    );
}

#[test]
fn what_was_not_measured_is_no_capacity_and_no_pass() {
    let sandbox = Sandbox::new();
    sandbox.write("table.csv", TABLE);
    sandbox
        .run("sweep --model builtin:simulated --engine '--ctx 1000' -n 1 --output-tokens 20 --out one")
        .exits(0);
    for (flags, cause) in [
        ("one", "only 1 of the 8 answers"),
        ("one --input-tokens 2000", "context of 1000 would refuse"),
        (
            "table.csv --input-tokens 8000 --output-tokens 20",
            "8000 tokens are in a prompt, where 2000 were measured",
        ),
    ] {
        let _ = std::fs::remove_dir_all(sandbox.path("run"));
        let asked = format!("predict {flags} --slo 'ttft.p90<3s'");
        sandbox.run(&format!("{asked} --target-rate 10/s --price 3/h --out run")).exits(4).says(cause);
        let capacity = &sandbox.json("run/run.json")["capacity"];
        assert!(capacity["rate_per_s"].is_null() && capacity["replicas"].is_null(), "{capacity}");
        sandbox.run(&format!("{asked} -c 1 -n 20")).exits(4).says(cause);
    }
}

#[test]
fn a_capacity_does_not_hide_that_the_users_own_load_misses() {
    let sandbox = Sandbox::new();
    sandbox.write("table.csv", TABLE);
    sandbox
        .write("burst.csv", format!("timestamp_ms,input_length,output_length\n{}", "0,2000,20\n".repeat(20)));
    let ran = sandbox.run("predict table.csv --trace burst.csv --slo 'ttft.p90<750ms' --target-rate 10/s");
    ran.exits(1).says("SLOs missed on the trace. TTFT p90 is").says("Predicted capacity");
}

#[test]
fn two_servers_are_not_pooled_and_only_the_bundled_engine_gets_a_scenarios_toy_lengths() {
    let sandbox = Sandbox::new();
    let engines = [(); 2].map(|()| Engine::start("--model builtin:simulated --sim-step-ms 2"));
    for (engine, out) in engines.iter().zip(["a", "b"]) {
        sandbox.run(&format!("sweep --url {} -n 4 --output-tokens 10 --out {out}", engine.url)).exits(0);
    }
    sandbox.run("predict a b -c 1").exits(2).says("a model is of one server, but url is");
    sandbox.run("predict a b -c 1 --allow url").exits(0);
    sandbox.run(&format!("predict {VLLM} --scenario coding-agents --dry-run")).exits(0).says("12000..16000");
}

#[test]
fn an_absurd_load_is_refused_in_little_memory_and_leaves_its_folder_free() {
    let sandbox = Sandbox::new();
    let absurd = sandbox
        .command_after(
            "ulimit -d 1000000;",
            &format!("predict {VLLM} --rate 1/s,100000/s --duration 60s --out run"),
        )
        .output();
    Ran::from(absurd.unwrap()).exits(2).says("would be waiting at once");
    sandbox.run(&format!("predict {VLLM} -c 1 --out run")).exits(0);
}

#[test]
fn a_search_takes_a_scenario_and_a_dry_run_sends_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "mine.toml",
        "url = 'localhost:1'\ninput-tokens = 777\nrate = ['1/s', '2/s']\nslo = 'ttft.p95<1s'",
    );
    sandbox
        .run("search mine.toml --dry-run")
        .exits(0)
        .says("777")
        .says("ttft.p95<1s")
        .says("the model's estimate");
    sandbox.run("predict --scenario mine.toml --dry-run").exits(0).says("about two minutes");
    assert!(!sandbox.path("runs").exists());
}
