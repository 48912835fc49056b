//! How long a plan will take.

use super::defaults::engine_speed;
use crate::data::costs::Costs;
use crate::data::plan::{Load, Pattern, StepPlan, Timetable, Workload};
use crate::data::text;
use crate::data::units::to_seconds;
use crate::load::endpoint::Endpoint;

/// The speed that is assumed before the preflight: 50 tokens a second for each user.
pub const ASSUMED: Costs = Costs::of_one_user(50.0, 0.1, 20.0);

/// How long a step or its warm-up takes if every user is served as if alone.
pub(super) fn phase_seconds(workload: &Workload, load: &Load, costs: Costs) -> f64 {
    let (input, output) = workload.mean_lengths();
    let each = costs.seconds_alone(input, output);
    let (turns, thinking) = (workload.mean_turns(), workload.mean_pause_s());
    let for_requests = |requests: u64| {
        let users = load.pattern.concurrency().or(load.max_concurrency).map(f64::from);
        let serving = users.map_or(0.0, |users| (requests as f64 / users).ceil() * (each + thinking));
        let rate = match load.pattern {
            Pattern::Ramp(ramp) => Some(ramp.mean_rate()),
            _ => load.pattern.rate_per_s(),
        };
        serving.max(rate.map_or(0.0, |rate| requests as f64 / turns / rate))
    };
    let planned = match (&load.pattern, &workload.dataset) {
        (Pattern::Trace { speed }, Some(file)) => {
            let most_s =
                workload.max_wait.map_or(f64::MAX, |most| to_seconds(most.0) * (file.kept as f64 - 1.0));
            let last_session =
                if file.sample.holds.agent_sessions { turns * (each + thinking / speed) } else { each };
            Some((to_seconds(file.sample.span().0) / speed).min(most_s) + last_session)
        }
        (Pattern::Shape { shape, .. }, _) => {
            let sent_by = load.requests.and_then(|requests| shape.time_of(requests as f64 / turns));
            Some(sent_by.unwrap_or(to_seconds(shape.length().0)) + each)
        }
        _ => load.requests.map(for_requests),
    };
    let limits = [planned, load.duration.map(|duration| to_seconds(duration.0))];
    limits.into_iter().flatten().reduce(f64::min).unwrap_or(0.0)
}

/// The measured requests of a step. If it ends by time, they are those that fit at the assumed speed.
pub fn expected_requests(step: &StepPlan) -> f64 {
    // Large enough that rounding up to whole waves of users does not matter.
    const MANY: u64 = 1 << 40;
    let shaped =
        step.load.pattern.shape().map(|shape| (shape.arrivals() * step.workload.mean_turns()) as u64);
    let requests = step.load.requests.or(shaped).unwrap_or(MANY);
    let untimed = Load { requests: Some(requests), duration: None, ..step.load.clone() };
    let needed_s = phase_seconds(&step.workload, &untimed, ASSUMED);
    let share = step.load.duration.map_or(1.0, |duration| to_seconds(duration.0) / needed_s);
    requests as f64 * share.min(1.0)
}

/// The bundled engine's total throughput is known, and limits a step however many users it has.
pub(super) fn step_seconds(step: &StepPlan, endpoint: Option<&Endpoint>) -> f64 {
    let costs = endpoint.map_or(ASSUMED, |endpoint| endpoint.costs);
    let phase = |load: &Load| {
        let alone = phase_seconds(&step.workload, load, costs);
        let (input, output) = step.workload.mean_lengths();
        match (endpoint.and_then(engine_speed), load.requests, load.duration) {
            (Some(tokens_per_s), Some(requests), None) => {
                alone.max(requests as f64 * (input + output) / tokens_per_s)
            }
            _ => alone,
        }
    };
    to_seconds(step.pause.0) + phase(&step.load.warm_up()) + phase(&step.load)
}

/// `endpoints` are the targets whose preflight has run.
pub fn duration_in_words(steps: &[StepPlan], timetable: Option<Timetable>, endpoints: &[Endpoint]) -> String {
    let seconds = |step: &StepPlan| step_seconds(step, endpoints.get(step.target));
    let count = if steps.len() == 1 { "1 step".to_owned() } else { format!("{} steps", steps.len()) };
    if let Some((times, last)) = timetable.and_then(|mut table| table.steps.pop()).zip(steps.last()) {
        let total = to_seconds(times.warm_up_us.unwrap_or(times.measured_us)) + seconds(last);
        return format!("{count} at set times, estimated duration {} from --start-at", text::roughly(total));
    }
    let total = text::roughly(steps.iter().map(seconds).sum());
    let is_timed =
        |step: &StepPlan| step.load.pattern.concurrency().is_none() || step.load.requests.is_none();
    let is_known = |step: &StepPlan| endpoints.get(step.target).and_then(engine_speed).is_some();
    if steps.iter().all(|step| is_timed(step) || is_known(step)) {
        format!("{count}, estimated duration {total}")
    } else if endpoints.is_empty() {
        format!("{count}, estimated duration {total} at 50 tokens a second for each user")
    } else {
        format!("{count}, estimated duration {total} or more: that is at the server's speed for one user")
    }
}
