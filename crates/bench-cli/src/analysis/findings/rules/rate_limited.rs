//! `rate-limited`: the server, or a gateway, refuses requests beyond some rate.

use crate::analysis::findings::prelude::*;

rule!("rate-limited", EachRequest(judge), experiments: &[Refusals, Ladder], harms: &[Pace], is_always_judged: true);

fn judge(scope: &Scope) -> Outcome {
    let proven = proven_rate_limit(scope);
    let kinds = FaultKind::REFUSALS.iter().take(1 + usize::from(proven.is_some())).map(ToString::to_string);
    let refused = |step: &&Step| kinds.clone().filter_map(|kind| step.errors.get(&kind)).sum::<u64>();
    let steps = scope.steps.those(|step| refused(&step) > 0);
    let Some(worst) = steps.iter().copied().max_by_key(refused) else {
        let most = scope.of(&[Ladder]).iter().map(|step| step.requests.ok).max();
        pass!("a burst of {} requests got through", most.ok_or("no burst was sent")?);
    };
    let (count, sent) = (steps.iter().map(refused).sum::<u64>(), sent(&steps));
    let untested = || passing_per_s(worst).filter(|_| scope.only(&[Refusals]).is_empty());
    let served = || served_per_s(worst).or(worst.requests_per_s).filter(|_| is_users_load(worst));
    let rate = proven.or_else(untested).or_else(served);
    let mut cause = "No steady rate got through; the limit may be by minute, token or concurrency".into();
    let mut advice = "Look up the gateway's limits, and stay below them or have them raised.".into();
    if let Some((rate, a_minute)) = rate.map(|rate| (figure(rate), 60.0 * rate)) {
        let proof = if proven.is_some() { ", however many were sent and however long they were" } else { "" };
        cause = format!("{rate} a second got through{proof}");
        advice = format!(
            "Stay below {rate} requests a second ({a_minute:.0} a minute), or have the limit raised (nginx: \
             `limit_req`). Beyond it, figures describe the limiter and not the model."
        );
    }
    let is_shedding = steps.iter().all(|step| !is_users_load(step) && step.requests.ok >= AMPLE_IN_FLIGHT);
    let kind = kinds.clone().find(|kind| worst.errors.contains_key(kind)).unwrap_or_default();
    let (status, share) = (kind.replace("http_", "HTTP "), count as f64 / sent as f64);
    let message = format!("{count} of {sent} requests were refused with {status}. {cause}.");
    let evidence = json!({"refused": count, "sent": sent, "passing_per_s": rate});
    let finding = Finding::new(message, advice, evidence, &steps).costing(share, "requests");
    Ok(finding.into_error().only_a_note_if(is_shedding && proven.is_none()))
}

/// Users who were refused sleep on requests that they have already taken, and so draw out the step with no load.
/// The rate is therefore of the time until the last user came back for more.
fn served_per_s(step: &Step) -> Option<f64> {
    let mut last_ends = step.concurrency.map(|_| HashMap::new())?;
    let until = step.sample.iter().filter_map(|record| last_ends.insert(record.user, record.end_us)).max()?;
    let seconds = to_seconds(until.checked_sub(step.sample.first()?.start_us)?);
    let served = finished(step).filter(|record| record.end_us <= until).count();
    (served > 0 && seconds > 0.0).then(|| served as f64 / seconds)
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
        assert_snapshot!(wording(&Run::of(vec![(closed(1, 32, 2), (0..222).map(record).collect())])));
    }
}
