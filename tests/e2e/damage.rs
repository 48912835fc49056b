//! Run folders that were damaged after they were saved, and those that a later release added to.

use crate::formats::FORMAT_1;
use crate::support::Sandbox;

/// Copies a sample into the sandbox as `to`, with one of its files changed.
fn copy(sandbox: &Sandbox, sample: &str, to: &str, file: &str, change: impl Fn(&str) -> String) {
    std::fs::create_dir_all(sandbox.path(to)).unwrap();
    for name in ["run.json", "requests.jsonl", "timeline.jsonl"] {
        let text = std::fs::read_to_string(format!("{FORMAT_1}/{sample}/{name}")).unwrap();
        std::fs::write(sandbox.path(to).join(name), if name == file { change(&text) } else { text }).unwrap();
    }
}

fn lines_where(text: &str, keep: impl Fn(&str) -> bool) -> String {
    text.split_inclusive('\n').filter(|line| keep(line)).collect()
}

#[test]
fn lost_records_do_not_turn_a_failed_slo_into_a_pass() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("gate '{FORMAT_1}/run' --slo 'errors<1%'")).exits(1);
    copy(&sandbox, "run", "cut", "requests.jsonl", |text| {
        lines_where(text, |line| !line.contains("\"failed\""))
    });
    sandbox.run("gate cut --slo 'errors<1%'").exits(4).says("lacks 3 requests");
    sandbox.run("report cut").exits(0).says("lacks 1 of the requests");
}

#[test]
fn doubled_lines_and_an_empty_object_are_refused() {
    let sandbox = Sandbox::new();
    copy(&sandbox, "run", "each", "requests.jsonl", |text| {
        text.split_inclusive('\n').map(|line| line.repeat(2)).collect()
    });
    sandbox.run("report each").exits(2).says("holds 12 requests of step 0, which sent 6");
    copy(&sandbox, "run", "whole", "requests.jsonl", |text| text.repeat(2));
    sandbox.run("report whole").exits(2).says("comes again");
    copy(&sandbox, "run", "empty", "requests.jsonl", |text| format!("{{}}\n{text}"));
    sandbox.run("report empty").exits(2).says("line 1: it is not the record of a request");
}

#[test]
fn an_emptied_shard_is_merged_only_as_an_incomplete_run() {
    let sandbox = Sandbox::new();
    copy(&sandbox, "shards/shard-0", "job/shard-0", "", str::to_owned);
    copy(&sandbox, "shards/shard-1", "job/shard-1", "requests.jsonl", |_| String::new());
    sandbox.run("merge job --out whole").exits(2).says("shard-1 lacks the records of");
    sandbox.run("merge job --out part --allow-missing").says("incomplete");
    sandbox.run("gate part --slo 'e2e.max<1h'").exits(4).says("lacks");
}

#[test]
fn kinds_of_event_from_a_later_release_are_skipped() {
    let sandbox = Sandbox::new();
    let figures = |run: &str| sandbox.run(&format!("report '{run}' --format csv")).exits(0).stdout.clone();
    for file in ["timeline.jsonl", "requests.jsonl"] {
        copy(&sandbox, "run", file, file, |text| format!("{text}{{\"kind\":\"cooling\",\"watts\":[300]}}\n"));
        assert_eq!(figures(file), figures(&format!("{FORMAT_1}/run")));
    }
}
