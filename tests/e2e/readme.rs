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
    let commands = |rest: &str| {
        let lines = rest.lines().take_while(|line| *line != "```");
        lines.filter(|line| !line.starts_with('#')).map(str::to_owned).collect()
    };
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
    let lines = blocks(README).split_off(1).concat();
    let builds = |line: &String| line.contains("builds/");
    let blocks: Vec<_> = lines.chunk_by(|a, b| builds(a) && builds(b)).map(<[_]>::to_vec).collect();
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

#[test]
fn the_answer_that_the_readme_shows_is_the_real_one() {
    let (line, answer) = README.split("```text\n$ llmbench ").nth(1).unwrap().split_once('\n').unwrap();
    let answer: Vec<&str> = answer.split("```").next().unwrap().split_whitespace().collect();
    Sandbox::new().run(&line.replace(" docs/", DOCS)).exits(0).says(&answer.join(" "));
}

#[test]
fn every_link_of_the_manual_leads_to_a_file_and_a_heading() {
    let root = std::path::Path::new(DOCS.trim()).join("..");
    let pages =
        ["", "docs", "docs/guides"].into_iter().flat_map(|folder| root.join(folder).read_dir().unwrap());
    let anchor = |heading: &str| -> String {
        let kept = heading
            .trim_start_matches(['#', ' '])
            .chars()
            .filter(|c| c.is_alphanumeric() || " -".contains(*c));
        kept.collect::<String>().replace(' ', "-").to_lowercase()
    };
    let mut broken = Vec::new();
    for page in
        pages.map(|entry| entry.unwrap().path()).filter(|path| path.extension() == Some("md".as_ref()))
    {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next())
            .filter(|link| !link.contains("://"))
        {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading =
                |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == heading);
            if !target.exists()
                || !(heading.is_empty() || std::fs::read_to_string(&target).is_ok_and(has_heading))
            {
                broken.push(format!("{link} in {}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
