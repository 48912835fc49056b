//! `rate-limited`: the server, or a gateway, refuses requests beyond some rate.

use std::collections::HashMap;

use crate::analysis::findings::prelude::*;
use crate::analysis::findings::signals::failures::{AMPLE_IN_FLIGHT, passing_per_s, proven_rate_limit};
use crate::data::record::FaultKind;

#[distributed_slice(RULES)]
pub static RULE: Rule =
    Rule::of_requests("rate-limited", judge).tested_by(&[Refusals, Ladder]).harms(&[Pace]).always_judged();

fn judge(scope: &Scope) -> Outcome {
    let proven = proven_rate_limit(scope);
    let kinds = FaultKind::REFUSALS.iter().take(1 + usize::from(proven.is_some())).map(ToString::to_string);
    let refused = |step: &&Step| kinds.clone().filter_map(|kind| step.summary.errors.get(&kind)).sum::<u64>();
    let steps: Vec<&Step> = scope.steps.iter().copied().filter(|step| refused(step) > 0).collect();
    let Some(worst) = steps.iter().copied().max_by_key(refused) else {
        let most = scope
            .of(&[Ladder])
            .iter()
            .map(|step| step.summary.requests.ok)
            .max()
            .ok_or("no burst was sent")?;
        return passed(format!("a burst of {most} requests got through"));
    };
    let (count, sent) =
        steps.iter().fold((0, 0), |sums, step| (sums.0 + refused(step), sums.1 + step.summary.requests.sent));
    let untested = || passing_per_s(worst).filter(|_| scope.only(&[Refusals]).is_empty());
    let rate = proven.or_else(untested).or_else(|| served_per_s(worst).filter(|_| is_users_load(worst)));
    let proof = if proven.is_some() { ", however many were sent and however long they were" } else { "" };
    let (cause, advice) = match rate.map(|rate| (figure(rate), 60.0 * rate)) {
        Some((rate, a_minute)) => (
            format!("{rate} a second got through{proof}"),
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
    let status = kinds
        .clone()
        .find(|kind| worst.summary.errors.contains_key(kind))
        .unwrap_or_default()
        .replace("http_", "HTTP ");
    let message = format!("{count} of {sent} requests were refused with {status}. {cause}.");
    let finding =
        Finding::new(message, advice, json!({"refused": count, "sent": sent, "passing_per_s": rate}), &steps);
    Ok(finding.into_error().only_a_note_if(is_shedding).costing(count as f64 / sent as f64, "requests"))
}

/// Users who were refused sleep on requests that they have already taken, and so draw out the step with no load.
/// The rate is therefore of the time until the last user came back for more.
fn served_per_s(step: &Step) -> Option<f64> {
    let while_asking = || {
        let mut last_ends = step.summary.concurrency.map(|_| HashMap::new())?;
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
    use crate::analysis::findings::fixtures::*;

    #[test]
    fn the_rate_that_gets_through_leaves_out_the_burst_allowance() {
        let record = |n: u64| match n < 20 || n.is_multiple_of(10) {
            true => request(20 * n, 32, [20 * n + 5, 20 * n + 10]),
            false => failed(20 * n, 1, FaultKind::Http(429)),
        };
        insta::assert_snapshot!(wording(&Run::of(vec![(closed(1, 32, 2), (0..222).map(record).collect())])));
    }
}
