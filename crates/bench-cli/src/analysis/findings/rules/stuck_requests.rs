//! `stuck-requests`: requests waited or fell silent far longer than any that finished, until the step cut them off.

use crate::analysis::findings::prelude::*;

rule!("stuck-requests", EachRequest(judge), harms: &[Pace, Gaps]);

fn judge(scope: &Scope) -> Outcome {
    let steps = scope.steps.those(|step| step.stuck_requests > 0);
    let Some(worst) = steps.iter().rev().max_by_key(|own| own.stuck_requests) else { pass!("none stuck") };
    let (stuck, sent) = (worst.stuck_requests, worst.requests.sent);
    let times_ms = [worst.longest_stuck_ms, worst.service_e2e_ms.map_or(0.0, |e2e| e2e.max)];
    let (title, [silence, slowest]) = (title(worst), times_ms.map(milliseconds));
    let message = format!(
        "At {title}, {stuck} of {sent} requests were stuck when the step ended, with no output for up to {silence}. \
         The slowest request that finished took {slowest} in all. SLOs and gates count them as errors."
    );
    let advice = "Look in the server's log for a deadlocked worker, or for requests that were preempted and never \
                  resumed. A longer --duration shows whether they ever end.";
    let evidence = json!({"stuck": stuck, "sent": sent, "longest_silence_ms": times_ms[0], "slowest_finished_ms": times_ms[1]});
    scope.unless_told_by(Finding::new(message, advice, evidence, &steps).into_error(), &[&kv_pressure::RULE])
}
