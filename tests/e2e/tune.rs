//! `tune` on the simulated engine, whose slots set its speed by a wide margin.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{BINARY, Sandbox, wait_until};

const LOAD: &str = "--concurrency 8 --requests 32 --input-tokens 40 --output-tokens 8 --slo 'e2e.p50<1min'";

fn outcomes(run: &Value, list: &str) -> Vec<String> {
    let outcome = |trial: &Value| {
        format!("{} {}", trial["setting"]["slots"].as_str().unwrap(), trial["outcome"].as_str().unwrap())
    };
    run["tuning"][list].as_array().unwrap().iter().map(outcome).collect()
}

#[test]
fn the_best_setting_wins_past_one_that_does_not_start_and_one_that_is_hopeless() {
    let sandbox = Sandbox::new();
    let ran = sandbox.run(&format!("tune --model builtin:simulated --engine '--slots {{slots}}' --try slots=3,none,8,1 {LOAD} --confirm 2 --out run"));
    ran.exits(0)
        .says("Best: slots=8")
        .says("llmbench serve --model builtin:simulated --slots 8")
        .says("the front");
    let run = sandbox.json("run/run.json");
    assert_eq!(run["best"], json!({"slots": "8"}));
    assert_eq!(outcomes(&run, "trials"), ["3 measured", "none did_not_start", "8 measured", "1 dropped"]);
    assert_eq!(outcomes(&run, "turns"), ["8 measured", "3 measured", "3 measured", "8 measured"]);
    assert_eq!(sandbox.run("report run").exits(0).stdout, ran.stdout);
    assert!(sandbox.read("run/report.html").contains("tokens a second per user"));
    sandbox.run("report run --format csv").exits(0).says("1,dropped,");
    sandbox.run("report run/settings/slots=8").exits(0).says("SLOs met");
}

#[test]
fn an_interrupted_tuning_goes_on_where_it_stopped_and_only_with_the_same_flags() {
    let sandbox = Sandbox::new();
    // The second server hangs on its first start.
    let hang = "[ $1 = 8 ] && [ ! -e hung ] && touch hung && sleep 600";
    sandbox.write(
        "server.sh",
        format!(
            "echo $1 >>starts\n{hang}\nexec '{BINARY}' serve --model builtin:simulated --slots $1 --port $2"
        ),
    );
    let tune =
        format!("tune --serve 'sh server.sh {{slots}} {{port}}' {LOAD} --confirm 0 --out run --try slots=");
    let running = sandbox.start(&format!("{tune}3,8"));
    wait_until("the second server hangs", || sandbox.path("hung").exists());
    running.signal(Signal::INT);
    running.finish().exits(130).says("Best so far: slots=3").says("goes on from here");

    sandbox.run(&format!("{tune}3,8 --seed 5")).exits(2).says("was measured without --seed=5");
    sandbox.run(&format!("{tune}3,8")).exits(0).says("1 of 2 settings are done").says("Best: slots=8");
    assert_eq!(sandbox.read("starts"), "3\n8\n8\n");
}

#[test]
fn without_a_load_the_settings_are_ranked_by_capacity() {
    let (sandbox, flags) =
        (Sandbox::new(), "--model builtin:simulated --input-tokens 40 --output-tokens 40 --confirm 0");
    let run = sandbox.measure(&format!(
        "tune --engine '--slots {{slots}}' --try slots=2,4 {flags} --slo 'ttft.max<220ms'"
    ));
    assert_eq!((&run["tuning"]["goal"], &run["best"]), (&json!("capacity"), &json!({"slots": "4"})));
    sandbox.run("compare run/settings/*").exits(0).says("slots=4 has the highest capacity");
}

#[test]
fn no_winner_has_an_exit_code_of_its_own() {
    let tune = |slots: &str, slo: &str| {
        let flags = format!("--model builtin:simulated -c 2 -n 4 --output-tokens 4 --slo '{slo}'");
        Sandbox::new().run(&format!("tune --engine '--slots {{slots}}' --try slots={slots} {flags}"))
    };
    tune("1,2", "e2e.p50<1ms").exits(1).says("No setting meets the SLOs");
    tune("none", "e2e.p50<1s").exits(3).says("did not start");
}

#[test]
fn too_few_samples_are_no_pass_and_an_edited_scenario_is_another_tuning() {
    let sandbox = Sandbox::new();
    let scenario = "model = 'builtin:simulated'\nconcurrency = 4\nrequests = 20\noutput-tokens = 4\nslo = 'ttft.p99<1min'\n";
    let tune = "tune s.toml --engine '--slots {slots}' --try slots=4 --out run";
    sandbox.write("s.toml", scenario);
    sandbox.run(tune).exits(4).says("this percentile needs 100");
    sandbox.write("s.toml", format!("# A comment changes nothing.\n{scenario}"));
    sandbox.run(tune).exits(4).says("1 of 1 settings are done");
    sandbox.write("s.toml", scenario.replace("concurrency = 4", "concurrency = 5"));
    sandbox.run(tune).exits(2).says("with --concurrency=4 in the scenario");
}

#[test]
fn a_setting_that_skips_work_is_not_ranked_even_where_only_its_rival_shows_that() {
    let sandbox = Sandbox::new();
    sandbox.write("rows.jsonl", format!("{}\n", json!({"prompt": "pear ".repeat(400)})).repeat(16));
    let tune = "tune --model builtin:simulated --engine '--sim-step-ms 2 {fault}' --try 'fault=--truncate-prompts 150,--corrupt-above 0,'";
    let run = sandbox
        .measure(&format!("{tune} --dataset rows.jsonl -c 2 -n 16 --output-tokens 16 --slo 'e2e.p50<1min'"));
    assert_eq!(run["best"], json!({"fault": ""}));
    sandbox
        .run("report run")
        .says("--truncate-prompts 150 is not ranked")
        .says("--corrupt-above 0 is not ranked");
}

#[test]
#[ignore = "needs minutes of real time"]
fn the_model_ranks_a_grid_and_only_its_best_are_started() {
    let sandbox = Sandbox::new();
    let tune = "tune --model builtin:simulated --engine '--slots {slots} --prefill-chunk {chunk}' --try slots=1,2,4,16 \
        --try chunk=16,512 -c 16 -n 64 --input-tokens 200..600 --output-tokens 20..40 --slo 'e2e.p50<1min' --out run";
    sandbox.run(tune).exits(0).says("Best: chunk=512 slots=16").says("not started");
    let starts = || {
        ["trials", "turns"].map(|list| sandbox.json("run/run.json")["tuning"][list].as_array().unwrap().len())
    };
    assert_eq!(starts(), [4, 0]);
    sandbox
        .run(&format!("{tune} --all --confirm 0"))
        .exits(0)
        .says("4 of 8 settings are done")
        .says("Best: chunk=512 slots=16");
    assert_eq!(starts(), [8, 0]);
}
