//! Small runs for the rules' tests. Times are in milliseconds.

pub use super::prelude::*;
pub use crate::data::plan::{Load, SharedPrefix, StepPlan, Workload};

pub use crate::data::{record::Fault, record::Outcome, server_notes::ServerNotes};
pub use insta::assert_snapshot;

pub const NOTHING: [&str; 0] = [];
pub type Measured = (StepPlan, Vec<Record>);

pub fn closed(users: u32, input: u32, output: u32) -> StepPlan {
    let [input_tokens, output_tokens] = [input, output].map(|tokens| Some(Lengths::Fixed(tokens)));
    let load = Load { pattern: Pattern::closed(users), ..Load::default() };
    let workload = Workload { input_tokens, output_tokens, ..Workload::default() };
    StepPlan { workload, load, ..StepPlan::default() }
}

pub fn request(start_ms: u64, input: u32, chunks_ms: impl IntoIterator<Item = u64>) -> Record {
    let (record, input_source) = (Record::streamed_at(start_ms, chunks_ms), Some(TokenSource::Server));
    Record { asked_input_tokens: Some(input), input_tokens: Some(input), input_source, ..record }
}

pub fn failed(start_ms: u64, lasted_ms: u64, kind: FaultKind) -> Record {
    let (error, end_us) = (Some(Fault::new(kind, "it broke")), 1000 * (start_ms + lasted_ms));
    Record { outcome: Outcome::Failed, error, end_us, ..request(start_ms, 32, []) }
}

/// Users that start together. `at_ms` gives the time of a user's token.
pub fn burst(users: u32, input: u32, output: u32, at_ms: impl Fn(u64, u64) -> u64) -> Measured {
    let answer = |user| request(0, input, (0..output.into()).map(|token| at_ms(user, token)));
    (closed(users, input, output), (0..users.into()).map(answer).collect())
}

/// One user's requests. `at_ms` gives the time of a request's token, from that request's start.
pub fn in_turn(count: usize, input: u32, output: u32, at_ms: impl Fn(usize, u64) -> u64) -> Measured {
    let start = |place: usize| place as u64 * 20_000;
    let answer = |n| request(start(n), input, (0..output.into()).map(|token| start(n) + at_ms(n, token)));
    (closed(1, input, output), (0..count).map(answer).collect())
}

/// One user's equal requests, with these times to the first token.
pub fn serial(first_ms: impl IntoIterator<Item = u64>) -> Run {
    let times = Vec::from_iter(first_ms);
    run_of([in_turn(times.len(), 1134, 20, |place, token| times[place] + 10 * token)])
}

/// One user's prompts of 2,000 tokens with one prefix. `seen` gives each one's TTFT and its count of cached tokens.
pub fn repeated(count: usize, prefix: u32, seen: impl Fn(usize) -> (u64, Option<u32>)) -> Measured {
    let (mut plan, records) = in_turn(count, 2000, 2, |place, token| seen(place).0 + 10 * token);
    plan.workload.shared_prefix = Some(SharedPrefix { tokens: prefix, share: 1.0, groups: 1 });
    let shared = |(place, record)| Record { shared_tokens: prefix, cached_tokens: seen(place).1, ..record };
    (plan, records.into_iter().enumerate().map(shared).collect())
}

pub fn after_idling(seconds: u64, (plan, records): Measured) -> Measured {
    (StepPlan { pause: Span(seconds * SECOND), ..plan }, records)
}

pub fn run_of(steps: impl IntoIterator<Item = Measured>) -> Run {
    Run::of(Vec::from_iter(steps))
}

/// A diagnosis that tests for `checks`, which commas divide.
pub fn diagnosis(checks: &str, steps: impl IntoIterator<Item = (Experiment, Measured)>) -> Run {
    let step = |(experiment, (plan, records))| (StepPlan { experiment: Some(experiment), ..plan }, records);
    let mut run = run_of(steps.into_iter().map(step));
    run.header.plan.checks = checks.split(',').map(str::to_owned).collect();
    run
}

pub fn codes(run: &Run) -> Vec<&'static str> {
    run.findings().iter().map(|finding| finding.code).collect()
}

/// Every finding, so that a snapshot also shows that no other came up.
pub fn wording(run: &Run) -> String {
    let all = run.findings().into_iter().map(|one| (one.severity.name(), one));
    all.map(|(level, one)| format!("{level}[{}]\n{}\ntry: {}\n", one.code, one.message, one.advice)).collect()
}
