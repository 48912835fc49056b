//! Small questions to a step or a record, and whether llmbench's own lateness could answer them.

use super::effects::NOTABLE;
use crate::analysis::finding::Absent;
use crate::analysis::stats::Step;
use crate::data::experiment::Experiment;
use crate::data::metric::Statistic;
use crate::data::plan::Pattern;
use crate::data::record::Record;
use crate::data::units::{Lengths, to_ms};

/// How a finding names a step. An experiment's label would mean nothing to the reader.
pub fn title(step: &Step) -> String {
    match (step.plan.experiment, &step.plan.load.pattern) {
        (None, _) => step.plan.title(),
        (Some(_), Pattern::Script { .. }) => format!("concurrency {}", step.summary.peak_in_flight),
        (Some(_), pattern) => pattern.to_string(),
    }
}

/// Whether the user chose the step's load, and not an experiment.
pub fn is_users_load(step: &Step) -> bool {
    step.plan.experiment.is_none_or(|experiment| experiment == Experiment::GivenLoad)
}

pub fn is_lone(step: &Step) -> bool {
    step.summary.peak_in_flight == 1 && step.summary.requests.ok > 0
}

pub fn is_same_work(a: &Step, b: &Step) -> bool {
    (&a.plan.workload, a.plan.mode) == (&b.plan.workload, b.plan.mode)
}

/// Whether it asks one model for one turn of fixed lengths.
pub fn has_fixed_lengths(step: &Step) -> bool {
    let workload = &step.plan.workload;
    matches!(
        (workload.input_tokens, workload.output_tokens),
        (Some(Lengths::Fixed(_)), Some(Lengths::Fixed(_)))
    ) && workload.turns.unwrap_or(1) == 1
        && workload.mix.len() < 2
}

/// Whether its requests are all alike, with nothing to cache.
pub fn has_equal_requests(step: &Step) -> bool {
    has_fixed_lengths(step)
        && step.plan.workload.shared_prefix.is_none()
        && step.lengths.output.min() >= step.lengths.output.max().map(|longest| longest / NOTABLE)
}

/// The successful requests of the step's sample.
pub fn finished(step: &Step) -> impl Iterator<Item = &Record> {
    step.sample.iter().filter(|record| record.is_ok())
}

pub fn all_finished<'a>(steps: &[&'a Step]) -> impl Iterator<Item = &'a Record> {
    steps.iter().flat_map(|step| finished(step))
}

/// From the actual start, so that nothing that held the request inside llmbench is laid to the server.
pub fn first_output_ms(record: &Record) -> Option<f64> {
    let first = record.chunks_us.first().filter(|_| !record.is_failed())?;
    Some(to_ms(first.saturating_sub(record.start_us)))
}

pub fn last_output_ms(record: &Record) -> Option<f64> {
    Some(to_ms(record.last_output_us().filter(|_| record.is_ok())?.saturating_sub(record.start_us)))
}

/// The longest that any request went on giving output, whether or not llmbench waited for its end.
pub fn longest_answer_ms(steps: &[&Step]) -> Option<f64> {
    let records = steps.iter().flat_map(|step| &step.sample).filter(|record| !record.is_failed());
    most(records.filter_map(|record| Some(to_ms(record.last_output_us()?.saturating_sub(record.start_us)))))
}

/// The length of the prompt: as counted, else as built.
pub fn prompt_tokens(record: &Record) -> Option<u32> {
    record.input_tokens.or(record.asked_input_tokens)
}

pub fn least(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    values.into_iter().reduce(f64::min)
}

pub fn most(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    values.into_iter().reduce(f64::max)
}

/// The part of `all` that `holds`; 0 if there are none.
pub fn share_of<T>(all: impl IntoIterator<Item = T>, holds: impl Fn(T) -> bool) -> f64 {
    crate::analysis::stats::mean(all.into_iter().map(|one| f64::from(holds(one)))).unwrap_or(0.0)
}

/// Whether llmbench was behind with the streams for so much of the step that no time in it can be trusted.
pub fn is_swamped(step: &Step) -> bool {
    const MOST_SATURATED: f64 = 0.4;
    step.summary.client.saturated > MOST_SATURATED
}

/// Whether llmbench's own loop stood still for half of `pause_ms`.
pub fn has_stalled(step: &Step, pause_ms: f64) -> bool {
    is_swamped(step) || step.summary.client.loop_lateness_max_ms.is_some_and(|late| 2.0 * late >= pause_ms)
}

/// Whether its lateness could account for half of an effect on the typical request.
pub fn was_late(step: &Step, effect_ms: f64) -> bool {
    let client = &step.summary.client;
    is_swamped(step)
        || (client.is_saturated() && has_stalled(step, effect_ms))
        || client
            .error_bounds
            .iter()
            .any(|one| one.statistic == Statistic::P50 && 2.0 * one.error_ms >= effect_ms)
}

/// The records cannot tell, if llmbench lagged in most of the steps.
pub fn rule_out_lag(steps: &[&Step], has_lagged: impl Fn(&Step) -> bool) -> Result<(), Absent> {
    match 2.0 * share_of(steps, |step| has_lagged(step)) > 1.0 {
        true => Err(Absent::Lagged(steps.iter().map(|step| step.summary.step).collect())),
        false => Ok(()),
    }
}
