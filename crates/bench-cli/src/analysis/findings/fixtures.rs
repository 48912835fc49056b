//! Small runs for the rules' tests. Times are in milliseconds.

pub use super::prelude::*;
pub use crate::data::experiment::Experiment;
pub use crate::data::plan::{Load, Pattern, SharedPrefix, StepPlan, TokenSource, Workload};
pub use crate::data::record::{Fault, FaultKind, Outcome};
pub use crate::data::units::{Lengths, Span};

pub fn closed(users: u32, input: u32, output: u32) -> StepPlan {
    let [input_tokens, output_tokens] = [input, output].map(|tokens| Some(Lengths::Fixed(tokens)));
    StepPlan {
        workload: Workload { input_tokens, output_tokens, ..Workload::default() },
        load: Load { pattern: Pattern::closed(users), ..Load::default() },
        ..StepPlan::default()
    }
}

pub fn request(start_ms: u64, input: u32, chunks_ms: impl IntoIterator<Item = u64>) -> Record {
    Record {
        asked_input_tokens: Some(input),
        input_tokens: Some(input),
        input_source: Some(TokenSource::Server),
        ..Record::streamed_at(start_ms, chunks_ms)
    }
}

/// `chunks_ms` gives each request's chunks, from its own start.
pub fn one_after_another(count: usize, input: u32, chunks_ms: impl Fn(usize) -> Vec<u64>) -> Vec<Record> {
    let start = |place: usize| place as u64 * 10_000;
    (0..count).map(|n| request(start(n), input, chunks_ms(n).into_iter().map(|ms| start(n) + ms))).collect()
}

/// One user's equal requests, with these times to the first token.
pub fn serial(first_ms: impl IntoIterator<Item = u64>) -> Run {
    let times: Vec<u64> = first_ms.into_iter().collect();
    let chunks = |place: usize| (0..20).map(|token| times[place] + 10 * token).collect();
    Run::of(vec![(closed(1, 1134, 20), one_after_another(times.len(), 1134, chunks))])
}

pub fn codes(run: &Run) -> Vec<&'static str> {
    run.findings().iter().map(|finding| finding.code).collect()
}

/// Every finding, so that a snapshot also shows that no other came up.
pub fn wording(run: &Run) -> String {
    let text = |finding: Finding| {
        format!(
            "{}[{}]\n{}\ntry: {}\n",
            finding.severity.name(),
            finding.code,
            finding.message,
            finding.advice
        )
    };
    run.findings().into_iter().map(text).collect()
}

pub fn failed(start_ms: u64, lasted_ms: u64, kind: FaultKind) -> Record {
    Record {
        outcome: Outcome::Failed,
        error: Some(Fault::new(kind, "it broke")),
        end_us: 1000 * (start_ms + lasted_ms),
        ..request(start_ms, 32, [])
    }
}

/// A diagnosis that tests for `checks`, which commas divide.
pub fn diagnosis(checks: &str, steps: Vec<(Experiment, StepPlan, Vec<Record>)>) -> Run {
    let step = |(experiment, plan, records)| (StepPlan { experiment: Some(experiment), ..plan }, records);
    let mut run = Run::of(steps.into_iter().map(step).collect());
    run.header.plan.checks = checks.split(',').map(str::to_owned).collect();
    run
}
