//! `cold-start`: the first request after a time of idling, or the first of its kind, is far slower than the next.

use super::other_traffic;
use crate::analysis::findings::prelude::*;
use crate::analysis::findings::signals::{pauses::Pauses, probes::Checkpoint};

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_load("cold-start", judge).tested_by(&[Rest]).harms(&[Waits]);

/// A first request must take so much longer than the next to be no hiccup.
const COLD: Size = Size { factor: CLEAR * GROSS, ms: NOTICEABLE_MS };
/// Compiling for a first use takes a second or two. A longer wait is the loading of a model or a machine.
const LOADING_MS: f64 = 4000.0;
/// Many servers go to sleep after this long.
pub const USUAL_TIMEOUT: Micros = 30 * SECOND;

/// The TTFT of the step's first request, and that of the others.
fn first_and_later(step: &Step) -> Option<[f64; 2]> {
    let (first, later) = step.sample.split_first().filter(|_| is_lone(step))?;
    Some([first_output_ms(first)?, median(later.iter().filter_map(first_output_ms))?])
}

fn judge(scope: &Scope) -> Outcome {
    let mut rests = scope.of(&[Rest]);
    rests.retain(|step| step.plan.pause.0 >= SECOND && step.summary.step > 0);
    let after_rests = rests.iter().map(|step| after_a_rest(scope, step)).reduce(Outcome::or);
    let after_rests = after_rests.unwrap_or(Err("no request followed an idle spell".into()));
    let finding = after_rests
        .or_else(|absent| at_first_contact(scope).or_else(|| at_first_use(scope)).ok_or(absent))?;
    // Others would have kept it awake, and may have held its slots just then.
    scope.rule_out(&[&other_traffic::RULE]).map(|()| finding)
}

fn after_a_rest(scope: &Scope, step: &Step) -> Outcome {
    let [first_ms, next_ms] = first_and_later(step).ok_or("no two requests followed the idle spell")?;
    // Behind a router, each of the probes may wake a replica of its own. Or the server has simply become slow.
    let before = Checkpoint::all(scope).into_iter().rfind(|one| one.step.summary.step < step.summary.step);
    let later = scope
        .steps
        .iter()
        .filter(|other| other.summary.step > step.summary.step)
        .flat_map(|other| finished(other));
    let is_awake_again = later.filter_map(first_output_ms).any(|ms| next_ms >= COLD.over(ms));
    let (others, warm_ms) =
        match before.filter(|before| next_ms >= COLD.over(before.ttft_ms) && is_awake_again) {
            Some(before) => ("before it", before.ttft_ms),
            None => ("the next", next_ms),
        };
    let [idle, first, warm] = [to_ms(step.plan.pause.0), first_ms, warm_ms].map(milliseconds);
    let seen = format!("{idle} of idling, a request took {first} to its first token, and {others} {warm}");
    // The request may just have met one of the server's pauses.
    let pauses =
        || scope.only(&[LongAnswers]).into_iter().filter_map(Pauses::of).flat_map(|pauses| pauses.all);
    if first_ms < COLD.over(warm_ms) || pauses().any(|pause| first_ms - warm_ms < CLEAR * pause.ms) {
        require(step.plan.pause.0 >= USUAL_TIMEOUT, format!("there was time for only {idle} of idling"))?;
        return passed(format!("after {seen}"));
    }
    rule_out_lag(&[step], |step| has_stalled(step, first_ms))?;
    let message = format!(
        "After {seen}. The server goes to sleep when idle: it unloads its model, or is scaled to zero."
    );
    Ok(finding(true, message, [first_ms, warm_ms], "idle", &[step]))
}

/// The preflight met the server as a user does who comes after a long quiet time.
fn at_first_contact(scope: &Scope) -> Option<Finding> {
    let (&first_ms, later) =
        scope.notes().filter(|_| scope.target.serve.is_none())?.test_ttft_ms.split_first()?;
    let later_ms = least(later.iter().copied()).filter(|later_ms| first_ms >= COLD.over(*later_ms))?;
    let (is_loading, [first, next]) =
        (first_ms - later_ms >= LOADING_MS, [first_ms, later_ms].map(milliseconds));
    let cause = match is_loading {
        true => "The server was asleep or had never been used; the figures leave that wait out.",
        false => "Something was set up at its first use.",
    };
    let message =
        format!("The very first test request took {first} to its first token, and the next {next}. {cause}");
    let finding =
        finding(is_loading && scope.is_diagnosis(), message, [first_ms, later_ms], "first request", &[]);
    (is_loading || scope.is_diagnosis()).then_some(finding)
}

/// Later prompts have other text, so no cache can be why they are quicker.
fn at_first_use(scope: &Scope) -> Option<Finding> {
    let new_shapes =
        scope.steps.iter().unique_by(|step| step.plan.workload.input_tokens.map(|own| own.to_string()));
    new_shapes.filter(|step| has_equal_requests(step) && step.sample.len() > 2).find_map(|step| {
        let times = first_and_later(step).filter(|[first, later]| *first >= COLD.over(*later) && !has_stalled(step, *first))?;
        let ([first, later], tokens) = (times.map(milliseconds), step.summary.mean_lengths.asked_input?);
        let message = format!(
            "The first prompt of {tokens:.0} tokens took {first} to its first token, and others of that length \
             {later}. The server compiles or captures something at the first use of a shape."
        );
        Some(finding(false, message, times, "first use", &[step]))
    })
}

fn finding(
    sleeps: bool,
    message: String,
    [first_ms, later_ms]: [f64; 2],
    after: &str,
    steps: &[&Step],
) -> Finding {
    let advice = match sleeps {
        true => {
            "Keep one replica awake: raise the idle time or the least number of replicas, or send a small request now and then."
        }
        false => "Warm the server up before it takes traffic, and measure with --warmup.",
    };
    let finding = Finding::new(
        message,
        advice,
        json!({"first_ms": first_ms, "later_ms": later_ms, "after": after}),
        steps,
    );
    finding.only_a_note_if(!sleeps).costing(1.0 - later_ms / first_ms, "that request's TTFT")
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;
    use crate::data::server_notes::ServerNotes;

    #[test]
    fn sleep_after_idling_is_a_warning_and_a_first_use_is_a_note() {
        let probes =
            |first_ms: u64| one_after_another(4, 32, |place| vec![if place == 0 { first_ms } else { 30 }]);
        let mut rest = closed(1, 32, 1);
        rest.pause = Span(30 * SECOND);
        let steps = vec![(Probes, closed(1, 32, 1), probes(30)), (Rest, rest, probes(2500))];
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
                (Probes, plan.clone(), probes(30)),
                (Rest, rest, probes(2500)),
                (Sizing, plan, probes(afterwards_ms)),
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
