//! When each step begins under `--start-at`. It follows from the flags alone, so shards need not talk to agree on it.

use super::estimate::phase_seconds;
use crate::data::costs::Costs;
use crate::data::plan::{Load, Pattern, StepPlan, StepTimes, Timetable};
use crate::data::units::{Micros, SECOND, Span, to_seconds};

/// For saving one phase and preparing the next.
const CHANGEOVER: Micros = 2 * SECOND;
/// 25 tokens a second for each user: no server's own pace may enter, since each shard would measure another.
const LOADED: Costs = Costs::of_one_user(100.0, 0.2, 40.0);

/// `step_time` is set aside for each phase that does not end at a set time.
pub fn timetable(steps: &[StepPlan], start_unix_us: u64, step_time: Option<Span>) -> Timetable {
    let mut next: Micros = 0;
    let mut times = Vec::new();
    for step in steps {
        let mut reserve = |load: &Load| {
            let begins = next;
            next = (begins + allowance(step, load, step_time) + CHANGEOVER).min(Span::LONGEST);
            begins
        };
        let warm_up = (step.load.warmup > 0).then(|| reserve(&step.load.warm_up()));
        let measured = reserve(&step.load);
        times.push(StepTimes { warm_up_us: warm_up, measured_us: measured });
        next += steps.get(times.len()).map_or(0, |following| following.pause.0);
    }
    Timetable { start_unix_us, steps: times }
}

fn allowance(step: &StepPlan, load: &Load, step_time: Option<Span>) -> Micros {
    let estimate = || {
        // Random arrivals may take longer than their mean: four standard deviations are allowed for.
        let overhang = match (&load.pattern, load.requests) {
            (Pattern::Rate { rate, burstiness }, Some(requests)) => {
                let (input, output) = step.workload.mean_lengths();
                let deviation = burstiness.map_or(0.0, |shape| (requests as f64 / shape).sqrt());
                let turns = f64::from(step.workload.turns.unwrap_or(1));
                let last_conversation = turns * LOADED.seconds_alone(input, output)
                    + (turns - 1.0) * to_seconds(step.workload.think_time.0);
                4.0 * deviation / rate.per_second() + last_conversation
            }
            (Pattern::Closed { ramp, .. }, _) => to_seconds(ramp.0),
            _ => 0.0,
        };
        let seconds = phase_seconds(&step.workload, load, LOADED) + overhang;
        Span((seconds.ceil() as Micros).saturating_mul(SECOND).min(Span::LONGEST))
    };
    match (load.duration, load.requests) {
        (Some(duration), None) => duration.0,
        (Some(duration), Some(_)) => duration.min(step_time.unwrap_or(duration)).0,
        (None, _) => step_time.unwrap_or_else(estimate).0,
    }
}
