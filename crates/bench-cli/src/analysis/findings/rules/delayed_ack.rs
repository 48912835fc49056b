//! `delayed-ack`: on a reused connection, a small write waits for the acknowledgement of the one before.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{
    Scope, finished, first_output_ms, last_output_ms, lateness_explains, numbers,
};
use crate::analysis::stats::{Step, quantile};
use crate::data::experiment::Experiment;
use crate::data::record::{Record, Reuse};
use crate::data::text::milliseconds;

/// Linux holds an acknowledgement back for at least 40 ms.
pub const FLOOR_MS: f64 = 38.0;
const LEAST_PENALTY_MS: f64 = 6.0;
/// Other systems wait up to 200 ms.
const LONGEST_PENALTY_MS: f64 = 220.0;

pub fn judge(scope: &Scope) -> Outcome {
    let mut steps = scope.of(Experiment::Connections);
    steps.retain(|step| step.summary.peak_in_flight == 1);
    let Some(model) = steps.iter().find(|step| step.plan.load.new_connections).map(|step| &step.plan) else {
        return Outcome::unknown("no requests were sent on new connections");
    };
    steps.retain(|step| (&step.plan.workload, step.plan.mode) == (&model.workload, model.mode));
    let (new, reused): (Vec<&Step>, Vec<&Step>) =
        steps.iter().partition(|step| step.plan.load.new_connections);
    let mut passed = Outcome::unknown("the server does not keep connections open");
    for (output, time) in [("first", first_output_ms as fn(&Record) -> _), ("last", last_output_ms)] {
        let on_new: Vec<f64> = new.iter().flat_map(|step| finished(step)).filter_map(time).collect();
        // A connection's first exchange is acknowledged at once.
        let later = reused.iter().flat_map(|step| finished(step).skip(1));
        let on_reused: Vec<f64> =
            later.filter(|record| record.connection == Reuse::Ready).filter_map(time).collect();
        let at = |times: &[f64], share| quantile(times.iter().copied(), share).filter(|_| times.len() >= 5);
        let (Some(floor), Some(quick), Some(typical)) =
            (at(&on_reused, 0.15), at(&on_new, 0.15), at(&on_new, 0.35))
        else {
            continue;
        };
        let penalty_ms = floor - quick;
        // The wait is the same however long a request takes, whereas noise grows with it.
        let is_floor = floor >= FLOOR_MS
            && (LEAST_PENALTY_MS.max(0.2 * floor)..LONGEST_PENALTY_MS).contains(&penalty_ms)
            && floor > typical;
        let is_steady = at(&on_reused, 0.6).is_some_and(|upper| upper - floor < 0.5 * penalty_ms);
        if is_floor && is_steady {
            let finding = finding(output, floor, quick, &steps);
            return Outcome::found_unless(lateness_explains(&reused, penalty_ms), finding);
        }
        let [reused, new] = [floor, quick].map(milliseconds);
        passed = Outcome::Passed(format!("{reused} on a reused connection, {new} on a new one"));
    }
    passed
}

fn finding(output: &str, reused_ms: f64, new_ms: f64, steps: &[&Step]) -> Details {
    Details {
        severity: Severity::Warning,
        message: format!(
            "A tiny request took {} to its {output} token on a reused connection, and {} on a new one. The \
             server's socket holds a small write until the last is acknowledged (Nagle's algorithm), and the \
             client's system delays that acknowledgement.",
            milliseconds(reused_ms),
            milliseconds(new_ms)
        ),
        evidence: json!({"reused_ms": reused_ms, "new_ms": new_ms}),
        advice:
            "Set TCP_NODELAY on the sockets that the server or its proxy accepts (nginx: `tcp_nodelay on`; \
                 axum: ListenerExt::tap_io)."
                .into(),
        steps: numbers(steps),
    }
    .costing(1.0 - new_ms / reused_ms, "a tiny request's time")
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, one_after_another, wording};
    use crate::analysis::run::Run;

    fn connections(reused_ms: u64, new_ms: u64) -> Run {
        let step = |is_new, ms| {
            let mut plan = closed(1, 32, 2);
            plan.load.new_connections = is_new;
            (plan, one_after_another(8, 32, |_| vec![ms, ms + 1]))
        };
        Run::of(vec![step(false, reused_ms), step(true, new_ms)])
    }

    #[test]
    fn a_floor_counts_only_where_new_connections_escape_it() {
        insta::assert_snapshot!(wording(&connections(41, 11)));
        assert_eq!(codes(&connections(41, 42)), [""; 0]);
    }
}
