//! No command replaces a file that the user made.

use crate::support::Sandbox;
use crate::support::mock::Mock;

const LOAD: &str = "-n 2 --input-tokens 9 --output-tokens 2";

#[test]
fn every_command_refuses_a_folder_that_has_a_file_of_a_runs_name() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    let url = &mock.url;
    sandbox.run(&format!("sweep --url {url} {LOAD} --shard 0/1 --out earlier")).exits(0);
    let (sent, slo) = (mock.load().len(), "--slo 'e2e.p50<1min'");
    for (line, place) in [
        format!("sweep --url {url} {LOAD}"),
        format!("run smoke --url {url}"),
        format!("bench serve --base-url {url}"),
        format!("search --url {url} {slo}"),
        format!("diagnose --url {url}"),
        format!("predict --url {url} -c 2"),
        format!("ab --baseline {url} --candidate {url}"),
        format!("tune --serve 'false {{port}} {{n}}' --try n=1 {slo}"),
        "bisect --good a --bad b --serve 'false {port}'".into(),
        "merge earlier".into(),
        "selftest --max-streams 1".into(),
    ]
    .iter()
    .zip(0..)
    {
        for name in ["report.html", "run.json", "requests.jsonl", "timeline.jsonl"] {
            let folder = format!("{place}-{name}");
            std::fs::create_dir(sandbox.path(&folder)).unwrap();
            sandbox.write(&format!("{folder}/{name}"), "mine");
            sandbox.run(&format!("{line} --out {folder}")).exits(2).says(&folder);
            assert_eq!(sandbox.read(&format!("{folder}/{name}")), "mine", "{line}");
            assert_eq!(std::fs::read_dir(sandbox.path(&folder)).unwrap().count(), 1, "{line}");
        }
    }
    assert_eq!(mock.load().len(), sent);
}

#[test]
fn charts_and_man_pages_replace_only_their_like() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    sandbox.measure(&format!("sweep --url {} {LOAD}", mock.url));
    let chart = sandbox.run("report run --charts out").exits(0).stdout.lines().last().unwrap().to_owned();
    sandbox.run("man --out out").exits(0);
    for (line, file) in [("report run --charts out", &*chart), ("man --out out", "out/llmbench.1")] {
        sandbox.run(line).exits(0);
        sandbox.write(file, "mine");
        sandbox.run(line).exits(2).says(file);
        assert_eq!(sandbox.read(file), "mine");
    }
}

#[test]
fn a_result_file_replaces_only_an_earlier_one() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    let flags =
        "--backend openai-chat --num-prompts 2 --input-len 9 --output-len 3 --save-result --result-filename";
    let run = |file: &str| sandbox.run(&format!("bench serve --base-url {} {flags} {file}", mock.url));
    sandbox.write("notes.json", "mine");
    run("notes.json").exits(2).says("notes.json");
    assert_eq!((sandbox.read("notes.json").as_str(), mock.load().len()), ("mine", 0));
    for _ in 0..2 {
        run("result.json").exits(0);
    }
}
