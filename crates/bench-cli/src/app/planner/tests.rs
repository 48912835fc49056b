//! Plans made from command lines.

use super::defaults::largest_that_fits;
use super::disk::{disk_in_words, folder_bytes};
use super::draft::DraftPlan;
use super::timetable::timetable;
use crate::data::plan::{StepPlan, StepTimes};
use crate::data::units::{SECOND, Span};

fn titles(flags: &str) -> Vec<String> {
    DraftPlan::from_line(flags).steps.iter().map(StepPlan::title).collect()
}

#[test]
fn modes_take_turns_at_going_first() {
    assert_eq!(
        titles("--rate 2/s --mode both --repeats 2"),
        ["rate 2/s", "rate 2/s, non-stream", "rate 2/s, non-stream, repeat 1", "rate 2/s, repeat 1"]
    );
}

#[test]
fn lengths_are_swept_like_loads() {
    assert_eq!(
        titles("--input-tokens 10,20..30 -c 1,2"),
        [
            "10 in, concurrency 1",
            "10 in, concurrency 2",
            "20..30 in, concurrency 1",
            "20..30 in, concurrency 2"
        ]
    );
}

#[test]
fn a29_each_step_gets_a_budget_of_its_own() {
    let mut plan = DraftPlan::from_line("-c 1,8,64");
    plan.fill_defaults(&[]);
    assert_eq!(plan.steps.iter().map(|step| step.load.requests.unwrap()).collect::<Vec<_>>(), [20, 32, 256]);
}

#[test]
fn every_user_gets_a_whole_conversation() {
    let mut plan = DraftPlan::from_line("-c 64 --turns 8");
    plan.fill_defaults(&[]);
    assert_eq!(plan.steps[0].load.requests, Some(512));
}

#[test]
fn a_slower_machine_gets_a_smaller_workload() {
    let mut plan = DraftPlan::from_line("-c 60,120");
    let steps: Vec<_> = plan.steps.iter_mut().collect();
    assert_eq!(
        [50_000.0, 2200.0, 1000.0, 10.0].map(|speed| largest_that_fits(&steps, speed).input),
        [256, 64, 48, 40]
    );
}

#[test]
fn a29_a_long_plan_is_announced_as_long() {
    let estimate = |flags| {
        let mut draft = DraftPlan::from_line(flags);
        draft.fill_defaults(&[]);
        draft.duration_in_words(&[])
    };
    assert!(
        estimate("-c 1,64 -n 1000 --output-tokens 1250").starts_with("2 steps, estimated duration 7.1 h")
    );
    assert_eq!(estimate("--rate 2/s,120/min -n 60 --pause 5s"), "2 steps, estimated duration 70 s");
}

fn starts(flags: &str, step_time: Option<Span>) -> Vec<(Option<u64>, u64)> {
    let mut draft = DraftPlan::from_line(flags);
    draft.fill_defaults(&[]);
    let seconds = |times: &StepTimes| (times.warm_up_us.map(|at| at / SECOND), times.measured_us / SECOND);
    timetable(&draft.steps, 0, step_time).steps.iter().map(seconds).collect()
}

#[test]
fn a_timed_step_gets_its_duration_and_the_pause_after_it() {
    assert_eq!(starts("-c 1,2,3 --duration 30s --pause 5s", None), [(None, 0), (None, 37), (None, 74)]);
}

#[test]
fn a_counted_step_or_warm_up_gets_an_estimate_or_the_time_given() {
    let flags = "-c 10,20 -n 40 --warmup 10 --input-tokens 500 --output-tokens 95 --burst";
    assert_eq!(starts(flags, None), [(Some(0), 6), (Some(24), 30)]);
    assert_eq!(starts(flags, Some(Span(60 * SECOND))), [(Some(0), 62), (Some(124), 186)]);
}

fn steps(flags: &str) -> Vec<StepPlan> {
    let mut draft = DraftPlan::from_line(flags);
    draft.fill_defaults(&[]);
    draft.steps
}

#[test]
fn the_disk_for_a_step_that_ends_by_time_follows_from_its_rate_or_the_assumed_speed() {
    // A request of 128 tokens after 256 takes 2.6156 s at the assumed speed.
    for (timed, counted) in [
        ("--rate 20/s --duration 1h", "--rate 20/s -n 72000"),
        ("--rate 20/s --duration 1h -n 1000", "--rate 20/s -n 1000"),
        ("-c 100 --duration 1h", "-c 100 -n 137636"),
        ("--rate 9000/s --max-concurrency 100 --duration 1h", "-c 100 -n 137636"),
    ] {
        let ratio = folder_bytes(&steps(timed)) / folder_bytes(&steps(counted));
        assert!((0.99..1.01).contains(&ratio), "{timed}: {ratio}");
    }
    assert!(
        disk_in_words(&steps("-c 400 --duration 24h")).contains(" GB if each user gets 50 tokens a second")
    );
    assert!(disk_in_words(&steps("--rate 20/s --duration 1h")).ends_with(" MB."));
}
