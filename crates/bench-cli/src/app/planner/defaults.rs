//! The lengths and counts that apply where the user gave none.

use crate::app::terminal;
use crate::data::api::Task;
use crate::data::plan::{Load, Pattern, StepPlan, Workload};
use crate::data::units::{Lengths, SECOND, Span};
use crate::load::endpoint::Endpoint;
use crate::load::workload::{DEFAULT_INPUT_TOKENS, DEFAULT_OUTPUT_TOKENS};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    pub input: u32,
    output: u32,
    requests_per_user: u64,
}

const fn size(input: u32, output: u32, requests_per_user: u64) -> Size {
    Size { input, output, requests_per_user }
}

const STANDARD: Size = size(DEFAULT_INPUT_TOKENS, DEFAULT_OUTPUT_TOKENS, 4);
/// For the bundled engine, which may have only a laptop's cores. The sizes lie far apart, so that one machine
/// keeps choosing the same. With three requests a user there is a steady window between the first and the last.
const SIZES: [Size; 5] = [STANDARD, size(128, 64, 4), size(64, 32, 4), size(48, 16, 3), size(40, 8, 3)];
/// A first try should not take longer.
const BUNDLED_BUDGET_S: f64 = 40.0;
/// Mixed prefill and decode of short requests against one long prefill.
const BATCH_EFFICIENCY: f64 = 0.8;
/// Tool calls and JSON end by themselves, and one that a limit cuts short is invalid.
const CONSTRAINED_OUTPUT_TOKENS: u32 = 512;
const FEWEST_REQUESTS: u64 = 20;
const RATE_DURATION: Span = Span(30 * SECOND);

/// Fills in the steps of one target. `endpoint` is absent before the preflight.
pub fn fill_defaults(mut steps: Vec<&mut StepPlan>, endpoint: Option<&Endpoint>) {
    let is_open = steps.iter().all(|step| step.workload.has_no_lengths());
    let engine = endpoint.filter(|_| is_open).and_then(|engine| Some((engine, engine_speed(engine)?)));
    let size = engine.map_or(STANDARD, |(engine, tokens_per_s)| {
        let size = largest_that_fits(&steps, tokens_per_s);
        terminal::say(&format!(
            "The engine reads about {:.0} tokens a second here, so the workload is --input-tokens {} --output-tokens {}.",
            prefill_speed(engine), size.input, size.output
        ));
        size
    });
    steps.iter_mut().for_each(|step| fill(step, size));
}

/// The tokens a second, in and out, that the bundled engine computes under load. Absent for other servers.
pub(super) fn engine_speed(endpoint: &Endpoint) -> Option<f64> {
    (endpoint.plan.bundled && !endpoint.plan.simulated).then_some(prefill_speed(endpoint) * BATCH_EFFICIENCY)
}

/// The tokens of a usual prompt over its whole wait, a second.
fn prefill_speed(endpoint: &Endpoint) -> f64 {
    let tokens = f64::from(DEFAULT_INPUT_TOKENS);
    tokens / endpoint.costs.seconds_alone(tokens, 1.0).max(1e-6)
}

impl Workload {
    /// At least `each` for every user, in whole conversations.
    pub fn requests_for(&self, users: u32, each: u64) -> u64 {
        let is_of_agents = self.dataset.as_ref().is_some_and(|file| file.sample.holds.agent_sessions);
        let turns = if is_of_agents || !self.classes.is_empty() {
            self.mean_turns().ceil() as u32
        } else {
            self.turns.unwrap_or(1).max(1)
        };
        u64::from(users) * each.next_multiple_of(turns.into())
    }

    fn has_no_lengths(&self) -> bool {
        self.input_tokens.is_none()
            && self.output_tokens.is_none()
            && self.dataset.is_none()
            && self.classes.is_empty()
    }
}

/// The largest size that ends within the budget, and that the engine can keep up with at a rate.
pub fn largest_that_fits(steps: &[&mut StepPlan], tokens_per_s: f64) -> Size {
    // One user's decode is bound by memory, not arithmetic.
    const LONE_DECODE_COST: f64 = 8.0;
    let seconds = |size: &Size, step: &StepPlan| {
        let load = filled(step, *size);
        let decode_cost = 1.0 + LONE_DECODE_COST / f64::from(load.pattern.concurrency().unwrap_or(1));
        let each = (f64::from(size.input) + decode_cost * f64::from(size.output)) / tokens_per_s;
        let keeps_up = load.pattern.rate_per_s().is_none_or(|rate| rate * each < 1.0);
        if keeps_up {
            load.requests.map_or(0.0, |requests| (requests + load.warmup) as f64 * each)
        } else {
            f64::INFINITY
        }
    };
    let fits = |size: &&Size| steps.iter().map(|step| seconds(size, step)).sum::<f64>() <= BUNDLED_BUDGET_S;
    *SIZES.iter().find(fits).unwrap_or(&SIZES[SIZES.len() - 1])
}

fn filled(step: &StepPlan, size: Size) -> Load {
    let mut load = step.load.clone();
    if load.requests.is_none() && load.duration.is_none() {
        load.requests = load
            .pattern
            .concurrency()
            .map(|users| step.workload.requests_for(users, size.requests_per_user).max(FEWEST_REQUESTS));
        load.duration = load.pattern.rate_per_s().map(|_| RATE_DURATION);
    }
    load
}

pub fn most_dataset_requests(users: u32) -> u64 {
    (u64::from(users) * STANDARD.requests_per_user).max(1000)
}

fn fill(step: &mut StepPlan, size: Size) {
    let (workload, load) = (&mut step.workload, &mut step.load);
    if let Some(file) = &workload.dataset {
        let held = file.sample.requests(workload.turns);
        if matches!(load.pattern, Pattern::Trace { .. }) {
            load.requests = Some(held.min(load.requests.unwrap_or(held)));
        } else if load.requests.is_none() && load.duration.is_none() && load.pattern.shape().is_none() {
            let users = load.pattern.concurrency().unwrap_or(0);
            load.requests = Some(if file.sample.holds.agent_sessions {
                // Whole passes through the file, until every user has had a session.
                let passes = u64::from(users.max(1)).div_ceil(file.kept.max(1));
                (held * passes)
                    .min(most_dataset_requests(users).max(2 * workload.requests_for(users.max(1), 1)))
            } else {
                let rows_each = if file.sample.holds.documents { 1 } else { workload.batch.unwrap_or(1) };
                held.div_ceil(rows_each.into()).min(most_dataset_requests(users))
            });
        }
        return;
    }
    fill_lengths(workload, size);
    step.load = filled(step, size);
}

fn fill_lengths(workload: &mut Workload, size: Size) {
    workload.classes.iter_mut().for_each(|class| fill_lengths(&mut class.workload, size));
    if workload.dataset.is_some() || !workload.classes.is_empty() {
        return;
    }
    let prefix = workload.shared_prefix.map_or(0, |prefix| prefix.tokens);
    if workload.task != Task::Transcribe {
        workload.input_tokens.get_or_insert(Lengths::Fixed((prefix + size.input).min(Lengths::LONGEST)));
    }
    if workload.task.generates() {
        let output = if workload.constraints.is_some() { CONSTRAINED_OUTPUT_TOKENS } else { size.output };
        workload.output_tokens.get_or_insert(Lengths::Fixed(output));
    }
}
