//! `rate-limited`: the server, or a gateway, refuses requests beyond some rate.

use std::collections::HashMap;

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, finished, is_users_load, numbers};
use crate::analysis::findings::signals::failures::{passing_per_s, proven_rate_limit};
use crate::analysis::stats::Step;
use crate::data::experiment::Experiment;
use crate::data::record::FaultKind;
use crate::data::text::figure;
use crate::data::units::to_seconds;

/// A server that says 429 only beyond so many requests in flight is protecting itself.
const AMPLE_IN_FLIGHT: u64 = 128;

pub fn judge(scope: &Scope) -> Outcome {
    let proven = proven_rate_limit(scope);
    let kinds = &FaultKind::REFUSALS[..if proven.is_some() { 2 } else { 1 }];
    let refused = |step: &Step| -> u64 {
        kinds.iter().filter_map(|kind| step.summary.errors.get(&kind.to_string())).sum()
    };
    let steps: Vec<&Step> = scope.steps.iter().copied().filter(|step| refused(step) > 0).collect();
    let Some(worst) = steps.iter().max_by_key(|step| refused(step)) else {
        return match scope.of(Experiment::Ladder).iter().map(|step| step.summary.requests.ok).max() {
            Some(most) => Outcome::Passed(format!("a burst of {most} requests got through")),
            None => Outcome::unknown("no burst was sent"),
        };
    };
    let count: u64 = steps.iter().map(|step| refused(step)).sum();
    let sent: u64 = steps.iter().map(|step| step.summary.requests.sent).sum();
    let is_tested = !scope.of(Experiment::Refusals).is_empty() && scope.is_diagnosis();
    let over_the_step = || served_per_s(worst).filter(|_| is_users_load(worst));
    let rate = proven.or_else(|| passing_per_s(worst).filter(|_| !is_tested)).or_else(over_the_step);
    let (cause, advice) = match rate.map(|rate| (figure(rate), 60.0 * rate)) {
        Some((rate, a_minute)) => (
            format!(
                "{rate} a second got through{}",
                if proven.is_some() { ", however many were sent and however long they were" } else { "" }
            ),
            format!(
                "Stay below {rate} requests a second ({a_minute:.0} a minute), or have the limit raised (nginx: \
                 `limit_req`). Beyond it, figures describe the limiter and not the model."
            ),
        ),
        None => (
            "No steady rate got through, so the limit may be on requests in flight, on tokens, or by the minute".into(),
            "Look up the gateway's limits, and stay below them or have them raised.".into(),
        ),
    };
    let is_shedding = proven.is_none()
        && steps.iter().all(|step| !is_users_load(step) && step.summary.requests.ok >= AMPLE_IN_FLIGHT);
    let status =
        kinds.iter().find(|kind| worst.summary.errors.contains_key(&kind.to_string())).unwrap_or(&kinds[0]);
    let details = Details {
        severity: if is_shedding { Severity::Info } else { Severity::Error },
        message: format!(
            "{count} of {sent} requests were refused with {}. {cause}.",
            status.to_string().replace("http_", "HTTP ")
        ),
        evidence: json!({"refused": count, "sent": sent, "passing_per_s": rate}),
        advice,
        steps: numbers(&steps),
    };
    Outcome::Found(details.costing(count as f64 / sent.max(1) as f64, "requests"))
}

/// Users who were refused sleep on requests that they have already taken, and so draw out the step with no load.
/// The rate is therefore of the time until the last user came back for more.
fn served_per_s(step: &Step) -> Option<f64> {
    let while_asking = || {
        step.summary.concurrency?;
        let mut last_ends = HashMap::new();
        let until =
            step.sample.iter().filter_map(|record| last_ends.insert(record.user, record.end_us)).max()?;
        let seconds = to_seconds(until.checked_sub(step.sample.first()?.start_us)?);
        let served = finished(step).filter(|record| record.end_us <= until).count();
        (served > 0 && seconds > 0.0).then(|| served as f64 / seconds)
    };
    while_asking().or(step.summary.requests_per_s)
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, failed, request, wording};
    use crate::analysis::run::Run;
    use crate::data::record::FaultKind;

    #[test]
    fn the_rate_that_gets_through_leaves_out_the_burst_allowance() {
        let record = |n: u64| match n < 20 || n.is_multiple_of(10) {
            true => request(20 * n, 32, [20 * n + 5, 20 * n + 10]),
            false => failed(20 * n, 1, FaultKind::Http(429)),
        };
        insta::assert_snapshot!(wording(&Run::of(vec![(closed(1, 32, 2), (0..222).map(record).collect())])));
    }
}
