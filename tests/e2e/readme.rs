//! The commands of the README and the guides, as they stand there. Only the server's address is put in.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::{BINARY, Engine, Sandbox};

const README: &str = include_str!("../../README.md");
const DOCS: &str = concat!(" ", env!("CARGO_MANIFEST_DIR"), "/../../docs/");
const FIRST: &str = "cargo run --release -- ";
/// Quicker than the default, and with few enough slots to give a search a sharp boundary.
const SERVER: &str = "--model builtin:simulated --sim-step-ms 3 --slots 32";

const GUIDES: [&str; 9] = [
    include_str!("../../docs/guides/incident.md"),
    include_str!("../../docs/guides/mix.md"),
    include_str!("../../docs/guides/change.md"),
    include_str!("../../docs/guides/day.md"),
    include_str!("../../docs/guides/size.md"),
    include_str!("../../docs/guides/slow.md"),
    include_str!("../../docs/guides/compare.md"),
    include_str!("../../docs/guides/tune.md"),
    include_str!("../../docs/guides/gate.md"),
];

/// The commands of each block of shell.
fn blocks(page: &str) -> Vec<Vec<String>> {
    let commands = |rest: &str| rest.lines().take_while(|line| *line != "```").map(str::to_owned).collect();
    page.replace("\\\n", "").split("```sh\n").skip(1).map(commands).collect()
}

/// A server's repository in which the last commit but one is slow.
fn make_repository(sandbox: &Sandbox) {
    let git = |line: &str| {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=test", "-c", "user.email=test@example.invalid"]).args(line.split(' '));
        assert!(git.current_dir(sandbox.path("")).output().unwrap().status.success(), "git {line}");
    };
    git("init");
    sandbox.write("Makefile", "server: server.sh\n\tcp server.sh server\n");
    for (subject, decode_ms) in [("first", 0.0), ("culprit", 0.2), ("last", 0.2)] {
        sandbox.write(
            "server.sh",
            format!("#!/bin/sh\nexec '{BINARY}' serve {SERVER} --sim-decode-ms {decode_ms} \"$@\"\n"),
        );
        std::fs::set_permissions(sandbox.path("server.sh"), PermissionsExt::from_mode(0o755)).unwrap();
        git("add server.sh Makefile");
        git(&format!("commit --allow-empty -m {subject}"));
    }
    git("tag v1 HEAD~2");
}

fn run_block(block: &[String]) {
    let (sandbox, engine) = (Sandbox::new(), Engine::start(SERVER));
    make_repository(&sandbox);
    for line in block {
        let arguments =
            line.strip_prefix("llmbench ").unwrap_or_else(|| panic!("no test knows how to run {line}"));
        let ran = sandbox.run(&arguments.replace("localhost:8000", &engine.url).replace(" docs/", DOCS));
        // On a busy machine, llmbench is right to withhold a verdict.
        if ran.code == Some(4) && ran.stdout.contains("client-limited") {
            continue;
        }
        // A spike is meant to break its SLO.
        ran.exits(i32::from(arguments.starts_with("sweep") && arguments.contains("--shape"))).says(
            match arguments.split(' ').next().unwrap() {
                _ if arguments.contains(" > ") => "",
                _ if arguments.contains("--dry-run") => "4 settings",
                "sweep" if arguments.contains("--mode both") => "Streaming penalty at concurrency 64",
                "sweep" if arguments.contains("--shape") => "came back at",
                "sweep" if arguments.contains("--classes") => "summarise",
                "search" if arguments.contains("--classes") => "The class rag limits it",
                "predict" if arguments.contains("--autoscale") => "A fixed fleet needs",
                "predict" if arguments.contains("replicas=") => "Cheapest that meets the SLOs",
                "predict" if arguments.contains("kv_tokens=") => "Fastest: kv_tokens=",
                "predict" if arguments.contains("--url") => "Predicted from",
                "search" | "predict" => "for a million output tokens",
                "explain" => "team search's prompts grew",
                "diagnose" => "] queueing",
                "tune" => "Best: slots=32",
                "compare" => "95% interval",
                "history" => "No change in 3 builds",
                "gate" => "PASS",
                "bisect" => "culprit",
                _ => "Saved in",
            },
        );
    }
}

#[test]
#[ignore = "needs the model hub and a minute of both cores"]
fn the_first_command_measures_the_real_model() {
    let first = blocks(README).remove(0);
    assert_eq!(first[1..], ["cargo test"]);
    let run = Sandbox::new().measure(first[0].strip_prefix(FIRST).unwrap());
    assert_eq!(run["plan"]["model"], "HuggingFaceTB/SmolLM2-135M-Instruct");
    for (step, users) in run["steps"].as_array().unwrap().iter().zip([60, 120]) {
        assert_eq!(
            (&step["peak_in_flight"], &step["requests"]["ok"]),
            (&users.into(), &step["requests"]["sent"])
        );
    }
}

#[test]
#[ignore = "needs minutes of real time"]
fn the_other_commands_do_what_they_say() {
    let blocks = blocks(README).split_off(1);
    assert!(blocks.len() > 5);
    run_side_by_side(&blocks);
}

#[test]
#[ignore = "needs minutes of real time"]
fn the_guides_do_what_they_say() {
    run_side_by_side(&GUIDES.map(|guide| blocks(guide).concat()));
}

fn run_side_by_side(blocks: &[Vec<String>]) {
    std::thread::scope(|scope| {
        for block in blocks {
            scope.spawn(move || run_block(block));
        }
    });
}
