//! Shards as separate processes, and `merge`.

use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::support::mock::Mock;
use crate::support::{BINARY, Engine, Ran, Sandbox};

const LOAD: &str = "-c 4,7 -n 50 --warmup 3 --input-tokens 10..60 --output-tokens 9..30";

fn counts(run: &Value) -> Vec<Value> {
    let keys = ["concurrency", "rate_per_s", "requests", "input_tokens", "output_tokens", "complete"];
    let steps = run["steps"].as_array().unwrap().iter();
    steps.map(|step| keys.iter().map(|key| step[key].clone()).collect()).collect()
}

fn unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

#[test]
fn shards_of_an_indexed_job_merge_to_the_counts_of_one_run() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    for index in 0..3 {
        let line = format!("sweep --url {} {LOAD} --shard auto/3 --out job", mock.url);
        let ran: Ran =
            sandbox.command(&line).env("JOB_COMPLETION_INDEX", index.to_string()).output().unwrap().into();
        ran.exits(0).says(&format!("Shard {index} of 3"));
    }
    let prompts: std::collections::HashSet<String> =
        mock.load().iter().map(|request| request.words().join(" ")).collect();
    assert_eq!(prompts.len(), 2 * 53);

    // They ran one after another.
    let merging = sandbox.run("merge job --out merged");
    merging.exits(0).says("warning[poor-overlap]").says("overlap for only 0%");
    let (merged, whole) =
        (sandbox.json("merged/run.json"), sandbox.measure(&format!("sweep --url {} {LOAD}", mock.url)));
    assert_eq!((counts(&merged), &merged["complete"]), (counts(&whole), &json!(true)));
    assert_eq!(sandbox.lines("merged/requests.jsonl").len(), sandbox.lines("run/requests.jsonl").len());
    assert_eq!(sandbox.run("report merged").exits(0).stdout, merging.stdout);
    assert!(sandbox.read("merged/report.html").contains("By shard"));
    sandbox.run("gate merged --slo 'e2e.max<1h'").exits(4).says("overlap poorly");
    sandbox.run("gate job/shard-0 --slo 'e2e.max<1h'").exits(4).says("holds only shard 0 of 3");

    sandbox
        .run("merge job/shard-0 job/shard-2 --out two")
        .exits(2)
        .says("missing: shard 1 of 3")
        .says("--allow-missing");
    sandbox.run("merge job job/shard-2 --out two").exits(2).says("shard 2 is repeated");
    sandbox.run("merge job run --out two").exits(2).says("run is a whole run");
    assert!(!sandbox.path("two").exists());
    sandbox.run("merge job/shard-0 job/shard-2 --out two --allow-missing").exits(0).says("without shard 1");
    assert_eq!(sandbox.json("two/run.json")["complete"], false);
    sandbox.run("merge job --out merged").exits(2).says("already holds a run");
}

#[test]
fn a_late_shard_says_so_and_one_with_no_user_succeeds() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    let line = format!("sweep --url {} -c 2 -n 4 --start-at {}", mock.url, unix_seconds() - 100);
    sandbox
        .run(&format!("{line} --shard 1/3 --out late"))
        .exits(0)
        .says("warning: shard 1 began 10")
        .says("s late");
    sandbox.run("report late").says("shard 1 began 10");
    let idle = sandbox.measure(&format!("{line} --shard 2/3"));
    assert_eq!((&idle["steps"][0]["requests"]["sent"], mock.load().len()), (&json!(0), 2));
}

#[test]
fn commands_that_choose_their_steps_refuse_shards() {
    for command in ["search --slo 'e2e.p50<1s'", "ab --baseline h:1 --candidate h:2"] {
        Sandbox::new().run(&format!("{command} --shard 0/2")).exits(2).says("with sweep or run");
    }
}

#[test]
#[ignore = "needs Slurm"]
fn three_shards_under_slurm_merge_to_the_counts_of_one_run() {
    let (sandbox, engine) = (Sandbox::new(), Engine::start("--model builtin:simulated"));
    let sweep =
        format!("sweep --url {} -c 6,12 -n 60 --input-tokens 40..90 --output-tokens 20..40", engine.url);
    let mut sbatch = Command::new("sbatch");
    sbatch.args([
        "--wait",
        "--ntasks=3",
        "--output=slurm.log",
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/slurm.sh"),
    ]);
    sbatch.args(sweep.split(' ')).env("LLMBENCH", BINARY).env("LEAD_SECONDS", "10").env("OUT", "job");
    let submitted: Ran =
        sbatch.current_dir(sandbox.path("")).output().expect("Slurm is not installed").into();
    assert_eq!(submitted.code, Some(0), "{}\n{}", submitted.stderr, sandbox.read("slurm.log"));

    let merged = sandbox.json("job/merged/run.json");
    assert_eq!(counts(&merged), counts(&sandbox.measure(&sweep)));
    for step in merged["steps"].as_array().unwrap() {
        assert_eq!(step["by_shard"].as_array().unwrap().len(), 3);
        assert_eq!(step["peak_in_flight"], step["concurrency"], "{:#}", step["overlap"]);
    }
}
