//! What a rule looks at: the steps of one target, and in a diagnosis those of one experiment.

use crate::analysis::model::Model;
use crate::analysis::run::Run;
use crate::analysis::stats::Step;
use crate::data::experiment::Experiment;
use crate::data::metric::Statistic;
use crate::data::plan::{Pattern, TargetPlan};
use crate::data::record::Record;
use crate::data::server_notes::ServerNotes;
use crate::data::units::{Lengths, to_ms};

pub struct Scope<'a> {
    pub run: &'a Run,
    pub target: &'a TargetPlan,
    pub steps: Vec<&'a Step>,
    index: usize,
}

impl<'a> Scope<'a> {
    pub fn each(run: &'a Run) -> impl Iterator<Item = Self> {
        run.plan().targets.iter().enumerate().map(move |(index, target)| Self {
            run,
            target,
            index,
            steps: run.steps.iter().filter(|step| step.plan.target == index).collect(),
        })
    }

    pub fn is_diagnosis(&self) -> bool {
        self.run.plan().is_diagnosis()
    }

    pub fn model(&self) -> Option<&'a Model> {
        self.run.explanation().models.get(self.index)?.as_ref()
    }

    pub fn notes(&self) -> Option<&'a ServerNotes> {
        self.run.header.servers.get(self.index)
    }

    /// The steps of `experiment`; in any other run, all.
    pub fn of(&self, experiment: Experiment) -> Vec<&'a Step> {
        self.of_any(&[experiment])
    }

    pub fn of_any(&self, experiments: &[Experiment]) -> Vec<&'a Step> {
        let belongs = |step: &&Step| step.plan.experiment.is_some_and(|own| experiments.contains(&own));
        self.steps.iter().copied().filter(|step| !self.is_diagnosis() || belongs(step)).collect()
    }
}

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

/// Whether the step's requests are all alike: one turn, one model and fixed lengths, with nothing to cache.
pub fn has_equal_requests(step: &Step) -> bool {
    let (workload, lengths) = (&step.plan.workload, &step.lengths);
    let is_fixed = |lengths| matches!(lengths, Some(Lengths::Fixed(_)));
    is_fixed(workload.input_tokens)
        && is_fixed(workload.output_tokens)
        && workload.turns.unwrap_or(1) == 1
        && workload.mix.len() < 2
        && workload.shared_prefix.is_none()
        && lengths.output.min() >= lengths.output.max().map(|longest| 0.8 * longest)
}

pub fn numbers<'a>(steps: impl IntoIterator<Item = &'a &'a Step>) -> Vec<usize> {
    let mut numbers: Vec<usize> = steps.into_iter().map(|step| step.summary.step).collect();
    numbers.sort_unstable();
    numbers.dedup();
    numbers
}

/// The successful requests of the step's sample.
pub fn finished(step: &Step) -> impl Iterator<Item = &Record> {
    step.sample.iter().filter(|record| record.is_ok())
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
pub fn longest_answer_ms(scope: &Scope) -> Option<f64> {
    let records = scope.steps.iter().flat_map(|step| &step.sample).filter(|record| !record.is_failed());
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

/// Whether llmbench's own lateness could account for half of an effect on the typical request in most steps.
pub fn lateness_explains(steps: &[&Step], effect_ms: f64) -> bool {
    let explains = |step: &&&Step| {
        let client = &step.summary.client;
        is_swamped(step)
            || (client.is_saturated() && stall_explains(&[step], effect_ms))
            || client
                .error_bounds
                .iter()
                .any(|bound| bound.statistic == Statistic::P50 && 2.0 * bound.error_ms >= effect_ms)
    };
    2 * steps.iter().filter(explains).count() >= steps.len().max(1)
}

/// Whether llmbench's own loop stood still for half of `pause_ms` in every step.
pub fn stall_explains(steps: &[&Step], pause_ms: f64) -> bool {
    steps.iter().all(|step| {
        is_swamped(step)
            || step.summary.client.loop_lateness_max_ms.is_some_and(|late| 2.0 * late >= pause_ms)
    })
}

/// Whether llmbench was behind with the streams for so much of the step that no time in it can be trusted.
pub fn is_swamped(step: &Step) -> bool {
    const MOST_SATURATED: f64 = 0.4;
    step.summary.client.saturated > MOST_SATURATED
}
