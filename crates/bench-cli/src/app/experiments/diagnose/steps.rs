//! The steps that experiments are made of.

use crate::analysis::stats::Step;
use crate::data::experiment::Experiment;
use crate::data::plan::{Arrival, Load, Pattern, StepPlan, Workload};
use crate::data::record::{FaultKind, Record};
use crate::data::units::{Lengths, Micros, SECOND, Span};

/// One token may be empty text.
pub const FEW_TOKENS: u32 = 2;

pub fn span(seconds: f64) -> Span {
    Span((seconds * SECOND as f64) as Micros)
}

fn step(experiment: Experiment, pattern: Pattern, requests: usize) -> StepPlan {
    StepPlan {
        label: Some(experiment.label().into()),
        experiment: Some(experiment),
        load: Load { pattern, requests: Some(requests as u64), ..Load::default() },
        ..StepPlan::default()
    }
}

pub fn users(experiment: Experiment, users: u32, requests: u32, input: u32, output: u32) -> StepPlan {
    let [input_tokens, output_tokens] = [input, output].map(|tokens| Some(Lengths::Fixed(tokens)));
    StepPlan {
        workload: Workload { input_tokens, output_tokens, ..Workload::default() },
        ..step(experiment, Pattern::closed(users), requests as usize)
    }
}

pub fn one_by_one(experiment: Experiment, requests: u32, input: u32, output: u32) -> StepPlan {
    users(experiment, 1, requests, input, output)
}

/// So many equal requests at once.
pub fn burst(experiment: Experiment, requests: u32, input: u32, output: u32) -> StepPlan {
    users(experiment, requests, requests, input, output)
}

pub fn arrival(at_s: f64, input_tokens: u32, output_tokens: u32) -> Arrival {
    Arrival { at: span(at_s), input_tokens, output_tokens, hang_up_after: None }
}

pub fn script(experiment: Experiment, arrivals: Vec<Arrival>) -> StepPlan {
    let requests = arrivals.len();
    step(experiment, Pattern::Script { arrivals }, requests)
}

/// The least of a time over the step's requests, in seconds.
pub fn quickest(step: &Step, time_ms: fn(&Record) -> Option<f64>) -> Option<f64> {
    Some(step.sample.iter().filter_map(time_ms).reduce(f64::min)? / 1000.0)
}

/// Whether the server turned away every prompt of `length`.
pub fn is_refused(step: &Step, length: u32) -> bool {
    let is_refusal = |record: &Record| {
        let kind = record.error.as_ref().map(|fault| fault.kind);
        record.chunks_us.is_empty()
            && matches!(kind, Some(FaultKind::Http(400 | 413 | 422 | 500) | FaultKind::StreamError))
    };
    let mut prompts =
        step.sample.iter().filter(|record| record.asked_input_tokens == Some(length)).peekable();
    prompts.peek().is_some() && prompts.all(is_refusal)
}
