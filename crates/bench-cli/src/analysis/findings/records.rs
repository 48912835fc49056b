//! Small questions to a step or a record, and whether llmbench's own lateness could answer them.

use super::prelude::*;

/// From one moment to a later one.
pub type Interval = (Micros, Micros);
pub const ALWAYS: Interval = (0, Micros::MAX);

pub fn length_ms((from, to): Interval) -> f64 {
    to_ms(to.saturating_sub(from))
}

/// How a finding names a step. An experiment's label would mean nothing to the reader.
pub fn title(step: &Step) -> String {
    match (step.plan.experiment, &step.plan.load.pattern) {
        (None, _) => step.plan.title(),
        (Some(_), Pattern::Script { .. }) => format!("concurrency {}", step.peak_in_flight),
        (Some(_), pattern) => pattern.to_string(),
    }
}

/// Whether the user chose the step's load, and not an experiment.
pub fn is_users_load(step: &Step) -> bool {
    step.plan.experiment.is_none_or(|experiment| experiment == GivenLoad)
}

pub fn is_lone(step: &Step) -> bool {
    step.peak_in_flight == 1 && step.requests.ok > 0
}

pub fn is_same_work(a: &Step, b: &Step) -> bool {
    (&a.plan.workload, a.plan.mode) == (&b.plan.workload, b.plan.mode)
}

/// The steps of each kind of work, in the order in which they ran.
pub fn by_work<'a>(steps: &[&'a Step]) -> Vec<Vec<&'a Step>> {
    let firsts = steps.iter().filter_map(|step| steps.iter().position(|other| is_same_work(other, step)));
    firsts.unique().map(|first| steps.those(|step| is_same_work(step, steps[first]))).collect()
}

/// Whether it asks one model for one turn of fixed lengths.
pub fn has_fixed_lengths(step: &Step) -> bool {
    let (own, is_fixed) = (&step.plan.workload, |lengths| matches!(lengths, Some(Lengths::Fixed(_))));
    is_fixed(own.input_tokens) && is_fixed(own.output_tokens) && own.turns <= Some(1) && own.mix.len() < 2
}

/// Whether its requests are all alike, with nothing to cache.
pub fn has_equal_requests(step: &Step) -> bool {
    let are_alike = step.lengths.output.min() >= step.lengths.output.max().map(|longest| longest / NOTABLE);
    has_fixed_lengths(step) && step.plan.workload.shared_prefix.is_none() && are_alike
}

/// The successful requests of the step's sample.
pub fn finished(step: &Step) -> impl Iterator<Item = &Record> {
    step.sample.iter().filter(|record| record.is_ok())
}

pub fn sent(steps: &[&Step]) -> u64 {
    steps.iter().map(|step| step.requests.sent).sum()
}

pub fn all_sent<'a>(steps: &[&'a Step]) -> impl Iterator<Item = &'a Record> {
    steps.iter().flat_map(|step| &step.sample)
}

pub fn all_finished<'a>(steps: &[&'a Step]) -> impl Iterator<Item = &'a Record> {
    all_sent(steps).filter(|record| record.is_ok())
}

/// From the actual start, so that nothing that held the request inside llmbench is laid to the server.
pub fn first_output_ms(record: &Record) -> Option<f64> {
    Some(length_ms((record.start_us, *record.chunks_us.first().filter(|_| !record.is_failed())?)))
}

pub fn last_output_ms(record: &Record) -> Option<f64> {
    Some(length_ms((record.start_us, record.last_output_us().filter(|_| record.is_ok())?)))
}

/// When it stopped waiting: with its first output, or else at its end.
pub fn begun_at(record: &Record) -> Micros {
    record.chunks_us.first().copied().unwrap_or(record.end_us)
}

/// The longest that any request went on giving output, whether or not llmbench waited for its end.
pub fn longest_answer_ms(steps: &[&Step]) -> Option<f64> {
    let records = all_sent(steps).filter(|record| !record.is_failed());
    most(records.filter_map(|record| Some(length_ms((record.start_us, record.last_output_us()?)))))
}

/// The length of the prompt: as counted, else as built.
pub fn prompt_tokens(record: &Record) -> Option<u32> {
    record.input_tokens.or(record.asked_input_tokens)
}

/// The requests that a server reports, running or waiting.
pub fn held(reading: ServerSample) -> Option<f64> {
    Some(reading.running? + reading.queued.unwrap_or(0.0))
}

/// Whether llmbench was behind with the streams for so much of the step that no time in it can be trusted.
pub fn is_swamped(step: &Step) -> bool {
    const MOST_SATURATED: f64 = 0.4;
    step.client.saturated > MOST_SATURATED
}

/// Whether llmbench's own loop stood still for half of `pause_ms`.
pub fn has_stalled(step: &Step, pause_ms: f64) -> bool {
    is_swamped(step) || step.client.loop_lateness_max_ms >= Some(pause_ms / 2.0)
}

/// Whether its lateness could account for half of an effect on the typical request.
pub fn was_late(step: &Step, effect_ms: f64) -> bool {
    let mut typical = step.client.error_bounds.iter().filter(|one| one.statistic == Statistic::P50);
    let is_behind = is_swamped(step) || (step.client.is_saturated() && has_stalled(step, effect_ms));
    is_behind || typical.any(|one| 2.0 * one.error_ms >= effect_ms)
}

/// The records cannot tell, if llmbench lagged in most of the steps.
pub fn rule_out_lag(steps: &[&Step], has_lagged: impl Fn(&Step) -> bool) -> Result<(), Absent> {
    let is_most = 2 * steps.those(has_lagged).len() > steps.len();
    if is_most { Err(Absent::Lagged(steps.iter().map(|step| step.number()).collect())) } else { Ok(()) }
}
