//! `stuck-requests`: requests waited or fell silent far longer than any that finished, until the step cut them off.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Severity};
use crate::analysis::findings::scope::{numbers, title};
use crate::analysis::run::Run;
use crate::analysis::stats::Step;
use crate::data::text::milliseconds;

pub fn judge(run: &Run) -> Vec<Details> {
    let steps: Vec<&Step> = run.steps.iter().filter(|step| step.summary.stuck_requests > 0).collect();
    let Some(worst) = steps.iter().rev().max_by_key(|step| step.summary.stuck_requests) else {
        return Vec::new();
    };
    let summary = &worst.summary;
    let slowest_ms = summary.service_e2e_ms.map_or(0.0, |e2e| e2e.max);
    vec![Details {
        severity: Severity::Error,
        message: format!(
            "At {}, {} of {} requests were stuck when the step ended, with no output for up to {}. The slowest \
             request that finished took {} in all. SLOs and gates count them as errors.",
            title(worst),
            summary.stuck_requests,
            summary.requests.sent,
            milliseconds(summary.longest_stuck_ms),
            milliseconds(slowest_ms)
        ),
        evidence: json!({"stuck": summary.stuck_requests, "sent": summary.requests.sent,
                         "longest_silence_ms": summary.longest_stuck_ms, "slowest_finished_ms": slowest_ms}),
        advice:
            "Look in the server's log for a deadlocked worker, or for requests that were preempted and never \
                 resumed. A longer --duration shows whether they ever end."
                .into(),
        steps: numbers(&steps),
    }]
}
