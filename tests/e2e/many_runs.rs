//! `compare` of many, `history`, and a gate whose baselines changed. The runs are copies of one, with set times.

use serde_json::{Value, json};

use crate::support::Sandbox;

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.measure("sweep --model builtin:simulated --engine '--sim-step-ms 1' -c 2 -n 6 --repeats 3 --input-tokens 40 --output-tokens 4");
    sandbox
}

/// Saves a run of `day` whose requests take `slowness` times as long as the usual ones, give or take half a percent.
fn copy(sandbox: &Sandbox, name: &str, day: u64, slowness: f64, change: impl Fn(&mut Value)) {
    std::fs::create_dir(sandbox.path(name)).unwrap();
    let mut run = sandbox.json("run/run.json");
    (run["origin_unix_us"], run["commit"]) =
        (json!((20_000 + day) * 86_400_000_000), json!(format!("c{day}")));
    change(&mut run);
    sandbox.write(&format!("{name}/run.json"), run.to_string());
    let request = |(mut record, place): (Value, u64)| {
        let wobble = 1.0 + 0.005 * ((day * 7 + record["step"].as_u64().unwrap() * 3) as f64).sin();
        let at = |ms: u64| ((place * 100 + ms) as f64 * 1e3 * slowness * wobble) as u64;
        let times = json!({"planned_us": at(0), "start_us": at(0), "first_byte_us": at(50), "answer_us": at(50),
            "end_us": at(80), "noticed_late_us": 0, "chunks_us": [at(50), at(60), at(70), at(80)]});
        record.as_object_mut().unwrap().extend(times.as_object().unwrap().clone());
        format!("{record}\n")
    };
    sandbox.write(
        &format!("{name}/requests.jsonl"),
        sandbox.lines("run/requests.jsonl").into_iter().zip(1..).map(request).collect::<String>(),
    );
    let ends = (0..3).map(|step| format!("{}\n", json!({"step": step, "kind": "end"})));
    sandbox.write(&format!("{name}/timeline.jsonl"), ends.collect::<String>());
}

fn json_of(sandbox: &Sandbox, line: &str) -> Value {
    serde_json::from_str(&sandbox.run(&format!("{line} --format json")).exits(0).stdout).unwrap()
}

#[test]
fn many_runs_are_ranked_and_those_of_another_workload_are_only_shown() {
    let sandbox = sandbox();
    for (day, (name, slowness)) in (0..).zip([("slow", 1.5), ("fast", 1.0), ("twin", 1.002)]) {
        copy(&sandbox, name, day, slowness, |_| ());
    }
    copy(&sandbox, "other", 9, 0.1, |run| {
        (0..3).for_each(|step| run["plan"]["steps"][step]["workload"]["seed"] = json!(77))
    });

    let ranking = json_of(&sandbox, "compare old=slow fast twin other");
    let ranks = |load: usize| -> Vec<String> {
        ranking["loads"][load]["runs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|run| format!("{} {}", run["run"].as_str().unwrap(), run["rank"]))
            .collect()
    };
    assert_eq!(ranks(0), ["fast 1", "twin 1", "old 3"]);
    assert_eq!(ranks(1), ["other null"]);
    let [low, high] = [0, 1].map(|end| ranking["loads"][0]["runs"][2]["interval"][end].as_f64().unwrap());
    assert!(0.6 < low && low < 1.0 / 1.5 && 1.0 / 1.5 < high && high < 0.75, "{low} to {high}");

    sandbox
        .run("compare slow fast twin other")
        .exits(0)
        .says("fast and twin share first place")
        .says("Not ranked");
    sandbox.run("compare slow fast --by ttft.p75").exits(0).says("fast is first").says("TTFT p75");
    sandbox.run("compare fast other").exits(2).says("--side-by-side");
    sandbox.run("compare fast other --side-by-side").exits(0).says("without a verdict").says("workload.seed");
    for (format, part) in
        [("html", "tokens a second per user"), ("markdown", "| rank |"), ("csv", "concurrency 2,slow,3,")]
    {
        sandbox.run(&format!("compare slow fast twin --format {format}")).exits(0).says(part);
    }
}

#[test]
fn history_names_the_build_that_got_slower_and_a_gate_forgets_what_came_before() {
    let sandbox = sandbox();
    (1..=12).for_each(|day| {
        copy(&sandbox, &format!("build-{day}"), day, if day < 8 { 1.0 } else { 1.2 }, |_| ())
    });
    // The shell puts build-10 before build-2.
    let changes = json_of(&sandbox, "history build-*")["changes"].as_array().unwrap().clone();
    let metrics: Vec<&Value> = changes.iter().map(|change| &change["metric"]).collect();
    assert_eq!(metrics, ["ttft.p50", "tpot.p50", "throughput"]);
    assert!(changes.iter().all(|change| change["run"] == "build-8" && change["worse"] == true));
    assert!((changes[0]["ratio"].as_f64().unwrap() - 1.2).abs() < 0.01, "{changes:?}");
    sandbox
        .run("history build-*")
        .exits(0)
        .says("Worse from build-8 (commit c8, 2024-10-12")
        .says("--good c7 --bad c8");
    sandbox.run("history build-* --format html").exits(0).says("build, from the oldest");
    sandbox.run("history build-[1-7]").exits(0).says("No change in 7 builds");

    copy(&sandbox, "same", 13, 1.2, |_| ());
    copy(&sandbox, "worse", 14, 1.32, |_| ());
    sandbox
        .run("gate same --baseline build-*")
        .exits(0)
        .says("The baselines before build-8 are left out (7 of 12)");
    sandbox.run("gate worse --baseline build-*").exits(1);
}
