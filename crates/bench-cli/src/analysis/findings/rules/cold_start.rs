//! `cold-start`: the first request after a time of idling, or the first of its kind, is far slower than the next.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{
    Scope, finished, first_output_ms, has_equal_requests, least, most, stall_explains,
};
use crate::analysis::findings::signals::pauses::Pauses;
use crate::analysis::findings::signals::probes::Checkpoint;
use crate::analysis::stats::{Step, median};
use crate::data::experiment::Experiment;
use crate::data::text::milliseconds;
use crate::data::units::{SECOND, to_ms};

/// A first request must take so many times as long as the next, and so much longer, to be no hiccup.
const LEAST_FACTOR: f64 = 3.0;
const LEAST_DELAY_MS: f64 = 400.0;
/// Compiling for a first use takes a second or two. A longer wait is the loading of a model or a machine.
const LOADING_MS: f64 = 4000.0;

fn is_cold(first_ms: f64, later_ms: f64) -> bool {
    first_ms >= (LEAST_FACTOR * later_ms).max(later_ms + LEAST_DELAY_MS)
}

/// The TTFT of the step's first request, and that of the others.
fn first_and_later(step: &Step) -> Option<(f64, f64)> {
    let (first, later) = step.sample.split_first().filter(|_| step.summary.peak_in_flight == 1)?;
    first_output_ms(first).zip(median(later.iter().filter_map(first_output_ms)))
}

pub fn judge(scope: &Scope) -> Outcome {
    let mut rests = scope.of(Experiment::Rest);
    rests.retain(|step| step.plan.pause.0 >= SECOND && step.summary.step > 0);
    let mut outcome = Outcome::unknown("no request followed an idle spell");
    for (step, (first_ms, later_ms)) in rests.iter().filter_map(|step| Some((*step, first_and_later(step)?)))
    {
        let idle = milliseconds(to_ms(step.plan.pause.0));
        // Behind a router, each of the probes may wake a replica of its own.
        let before =
            Checkpoint::all(scope).into_iter().rfind(|one| one.step.summary.step < step.summary.step);
        let (others, later_ms) = match before.filter(|before| is_cold(later_ms, before.ttft_ms)) {
            Some(before) if is_awake_again(scope, step, later_ms) => ("before it", before.ttft_ms),
            _ => ("the next", later_ms),
        };
        let seen = format!(
            "{idle} of idling, a request took {} to its first token, and {others} {}",
            milliseconds(first_ms),
            milliseconds(later_ms)
        );
        if !is_cold(first_ms, later_ms) || first_ms - later_ms < 1.5 * longest_pause_ms(scope) {
            outcome = Outcome::Passed(format!("after {seen}"));
            continue;
        }
        let message = format!(
            "After {seen}. The server goes to sleep when idle: it unloads its model, or is scaled to zero."
        );
        let finding =
            finding(Severity::Warning, message, [first_ms, later_ms], "idle", vec![step.summary.step]);
        // Others would have kept it awake, and may have held its slots just then.
        return Outcome::found_unless(stall_explains(&[step], first_ms), finding).only_likely_if(true);
    }
    at_first_contact(scope).or_else(|| at_first_use(scope)).map_or(outcome, Outcome::Likely)
}

/// Whether any request after the `rest` was quick again, so that the server has not simply become slow.
fn is_awake_again(scope: &Scope, rest: &Step, slow_ms: f64) -> bool {
    let later = scope.steps.iter().filter(|step| step.summary.step > rest.summary.step);
    later.flat_map(|step| finished(step)).filter_map(first_output_ms).any(|ms| is_cold(slow_ms, ms))
}

/// The request may just have met one of the server's pauses.
fn longest_pause_ms(scope: &Scope) -> f64 {
    let steps = scope.steps.iter().filter(|step| step.plan.experiment == Some(Experiment::LongAnswers));
    most(steps.filter_map(|step| Pauses::of(step)).flat_map(|pauses| pauses.all).map(|pause| pause.ms))
        .unwrap_or(0.0)
}

/// The preflight met the server as a user does who comes after a long quiet time.
fn at_first_contact(scope: &Scope) -> Option<Details> {
    let (&first_ms, later) =
        scope.notes().filter(|_| scope.target.serve.is_none())?.test_ttft_ms.split_first()?;
    let later_ms = least(later.iter().copied()).filter(|later_ms| is_cold(first_ms, *later_ms))?;
    let is_loading = first_ms - later_ms >= LOADING_MS;
    let message = format!(
        "The very first test request took {} to its first token, and the next {}. {}",
        milliseconds(first_ms),
        milliseconds(later_ms),
        if is_loading {
            "The server was asleep or had never been used; the figures leave that wait out."
        } else {
            "Something was set up at its first use."
        }
    );
    let severity = if is_loading && scope.is_diagnosis() { Severity::Warning } else { Severity::Info };
    (is_loading || scope.is_diagnosis())
        .then(|| finding(severity, message, [first_ms, later_ms], "first request", Vec::new()))
}

/// Later prompts have other text, so no cache can be why they are quicker.
fn at_first_use(scope: &Scope) -> Option<Details> {
    let is_new_shape = |step: &&&Step| {
        let length = |step: &Step| step.plan.workload.input_tokens;
        has_equal_requests(step)
            && scope
                .steps
                .iter()
                .all(|other| other.summary.step >= step.summary.step || length(other) != length(step))
    };
    scope.steps.iter().filter(is_new_shape).find_map(|step| {
        let (first_ms, later_ms) = first_and_later(step).filter(|(first, later)| is_cold(*first, *later) && step.sample.len() >= 4)?;
        let message = format!(
            "The first prompt of {:.0} tokens took {} to its first token, and others of that length {}. The server \
             compiles or captures something at the first use of a shape.",
            step.summary.mean_lengths.asked_input?,
            milliseconds(first_ms),
            milliseconds(later_ms)
        );
        (!stall_explains(&[step], first_ms)).then(|| finding(Severity::Info, message, [first_ms, later_ms], "first use", vec![step.summary.step]))
    })
}

fn finding(
    severity: Severity,
    message: String,
    [first_ms, later_ms]: [f64; 2],
    after: &str,
    steps: Vec<usize>,
) -> Details {
    let advice = if severity == Severity::Warning {
        "Keep one replica awake: raise the idle time or the least number of replicas, or send a small request now and then."
    } else {
        "Warm the server up before it takes traffic, and measure with --warmup."
    };
    let evidence = json!({"first_ms": first_ms, "later_ms": later_ms, "after": after});
    Details { severity, message, evidence, advice: advice.into(), steps }
        .costing(1.0 - later_ms / first_ms, "that request's TTFT")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::findings::fixtures::{closed, codes, diagnosis, one_after_another, serial, wording};
    use crate::data::server_notes::ServerNotes;
    use crate::data::units::Span;

    #[test]
    fn sleep_after_idling_is_a_warning_and_a_first_use_is_a_note() {
        let probes =
            |first_ms: u64| one_after_another(4, 32, |place| vec![if place == 0 { first_ms } else { 30 }]);
        let mut rest = closed(1, 32, 1);
        rest.pause = Span(30 * SECOND);
        let steps =
            vec![(Experiment::Probes, closed(1, 32, 1), probes(30)), (Experiment::Rest, rest, probes(2500))];
        insta::assert_snapshot!(
            wording(&diagnosis("cold-start", steps)) + &wording(&serial([1500, 60, 58, 61]))
        );
    }

    #[test]
    fn replicas_that_each_wake_for_a_probe_were_asleep_too() {
        let probes = |ms: u64| one_after_another(4, 32, move |_| vec![ms]);
        let found = |afterwards_ms| {
            let (plan, mut rest) = (closed(1, 32, 1), closed(1, 32, 1));
            rest.pause = Span(30 * SECOND);
            let steps = vec![
                (Experiment::Probes, plan.clone(), probes(30)),
                (Experiment::Rest, rest, probes(2500)),
                (Experiment::Sizing, plan, probes(afterwards_ms)),
            ];
            codes(&diagnosis("cold-start", steps)).contains(&"cold-start")
        };
        assert_eq!([30, 2500].map(found), [true, false]);
    }

    #[test]
    fn the_preflights_own_wait_is_evidence() {
        let mut run = serial([60, 60]);
        run.header.servers = vec![ServerNotes { test_ttft_ms: vec![9000.0, 70.0], ..ServerNotes::default() }];
        assert_eq!(run.findings()[0].evidence["first_ms"], 9000.0);
    }
}
