//! Files that were saved with a format version must open, whole, in every later release. The samples are never
//! regenerated; a new version gets a folder of its own.

use std::collections::HashMap;

use crate::support::Sandbox;

pub const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/samples/format-1");

fn rows(csv: &str) -> Vec<HashMap<String, String>> {
    csv::Reader::from_reader(csv.as_bytes()).deserialize().map(Result::unwrap).collect()
}

#[track_caller]
fn assert_same_figures(saved: &str, now: &str, steps: usize) {
    let (then, now) = (rows(&std::fs::read_to_string(format!("{FORMAT_1}/{saved}")).unwrap()), rows(now));
    assert_eq!((then.len(), now.len()), (steps, steps));
    for (then, now) in then.iter().zip(&now) {
        then.iter().for_each(|(column, cell)| assert_eq!(&now[column], cell, "{column}"));
    }
}

#[test]
fn a_run_of_format_1_gives_the_figures_that_it_gave() {
    let report = Sandbox::new().run(&format!("report '{FORMAT_1}/run' --format csv"));
    assert_same_figures("steps.csv", &report.exits(0).stdout, 3);
}

#[test]
fn a_scenario_of_format_1_makes_the_plan_that_it_made() {
    let ran = Sandbox::new().run(&format!("run '{FORMAT_1}/scenario.toml' --dry-run"));
    ran.exits(0)
        .says("--error-rate")
        .says("closed, concurrency 2, non-stream 40..60 4 1 6")
        .says("open, rate 6000/min");
}

#[test]
fn a_run_of_a_later_format_is_refused_by_name() {
    let sandbox = Sandbox::new();
    sandbox.write("run.json", r#"{"format": 2}"#);
    sandbox.run("report .").exits(2).says("format 2").says("upgrade");
}

#[test]
fn shards_of_format_1_merge_to_the_figures_that_they_gave() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("merge '{FORMAT_1}/shards' --out merged")).exits(0);
    assert_same_figures("merged.csv", &sandbox.run("report merged --format csv").exits(0).stdout, 2);
}

/// It names each step's experiment only in the label.
#[test]
fn a_diagnosis_of_format_1_finds_what_it_found() {
    let report = Sandbox::new().run(&format!("report '{FORMAT_1}/diagnosis'"));
    report.exits(0).says("[found] queueing").says("admits 2 at a time");
}
