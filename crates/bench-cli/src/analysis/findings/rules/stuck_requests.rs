//! `stuck-requests`: requests waited or fell silent far longer than any that finished, until the step cut them off.

use super::kv_pressure;
use crate::analysis::findings::prelude::*;

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_requests("stuck-requests", judge).harms(&[Pace, Gaps]);

fn judge(scope: &Scope) -> Outcome {
    let steps: Vec<&Step> =
        scope.steps.iter().copied().filter(|step| step.summary.stuck_requests > 0).collect();
    let worst = steps
        .iter()
        .rev()
        .max_by_key(|step| step.summary.stuck_requests)
        .ok_or(Absent::Passed(String::new()))?;
    let (stuck, sent) = (worst.summary.stuck_requests, worst.summary.requests.sent);
    let times_ms = [worst.summary.longest_stuck_ms, worst.summary.service_e2e_ms.map_or(0.0, |e2e| e2e.max)];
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
