//! `errors`: failed requests, by kind, that are neither rate-limited nor cut.

use crate::analysis::findings::prelude::{FaultKind::Http, *};

rule!("errors", EachRequest(judge), harms: &[Pace]);

/// From this share of all requests, failures are more than a blemish.
const GRAVE_SHARE: f64 = 0.05;
/// So many characters of a server's message say what went wrong.
const EXAMPLE_CHARS: usize = 200;

fn judge(scope: &Scope) -> Outcome {
    let (cut, unavailable) = (Cut::of(scope), Http(503).to_string());
    let limited = [Some(Http(429).to_string()), proven_rate_limit(scope).map(|_| unavailable.clone())];
    let (mut kinds, mut failing) = (BTreeMap::<String, u64>::new(), Vec::new());
    for (step, mut own) in failures(scope, &scope.steps) {
        let is_cut = |kind: &str| cut.iter().any(|cut| is_mostly_cut(cut, step, kind));
        own.retain(|kind, _| !limited.iter().flatten().contains(kind) && !is_cut(kind));
        failing.extend((!own.is_empty()).then(|| (step, own.values().sum::<u64>())));
        own.into_iter().for_each(|(kind, count)| *kinds.entry(kind).or_default() += count);
    }
    let Some(&(worst, most)) = failing.iter().max_by_key(|(_, failed)| *failed) else { pass!("none failed") };
    let (failed, sent) = (kinds.values().sum::<u64>(), sent(&scope.steps));
    let by_count = kinds.iter().sorted_by_key(|(_, count)| std::cmp::Reverse(**count)).collect_vec();
    let listed = by_count.iter().map(|(kind, count)| format!("{count} {kind}")).join(", ");
    let mut message = format!("{failed} of {sent} requests failed: {listed}.");
    if scope.steps.len() > 1 {
        let percent = 100.0 * most as f64 / worst.requests.sent.max(1) as f64;
        message += &format!(" The most, {most} ({percent:.0}%), failed at {}.", title(worst));
    }
    let example = failing.iter().find_map(|(step, _)| step.error_samples.get(by_count[0].0));
    message.extend(example.map(|text| format!(" One said: \"{}\".", excerpt(text, EXAMPLE_CHARS))));
    let advice = "Look a failed request up in the server's log by its `request_id` in requests.jsonl. Latency figures \
                  cover only the requests that succeeded.";
    let served = failing.iter().map(|(step, failed)| step.peak_in_flight.min(step.requests.sent - failed));
    let is_shedding = kinds.keys().all(|kind| *kind == unavailable) && served.min() >= Some(AMPLE_IN_FLIGHT);
    let (steps, share) = (failing.each(|(step, _)| Some(step)), failed as f64 / sent.max(1) as f64);
    // Among a diagnosis's thousands of requests, one or two may meet a connection that is just closing.
    let is_harmless = steps.those(is_users_load).is_empty() && (failed <= 2 || is_shedding);
    let severity = if share >= GRAVE_SHARE { Severity::Error } else { Severity::Warning };
    let evidence = json!({"failed": failed, "sent": sent, "kinds": kinds});
    let finding = Finding { severity, ..Finding::new(message, advice, evidence, &steps) };
    Ok(finding.only_a_note_if(is_harmless).costing(share, "requests"))
}

/// Whether `stream-cut` accounts for this kind of failure in the step. Its sample speaks for the rest.
fn is_mostly_cut(cut: &Cut, step: &Step, name: &str) -> bool {
    let failed = step.sample.iter().filter(|one| fault_of(one).is_some_and(|own| own.to_string() == name));
    NOTABLE * share_of(failed, |record| cut.requests.iter().any(|(_, own)| std::ptr::eq(*own, record))) >= 1.0
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    #[test]
    fn failures_are_counted_by_kind() {
        let record = |n: u64| match n % 8 {
            0 => failed(100 * n, 5, FaultKind::Http(500)),
            1 if n < 16 => failed(100 * n, 20, FaultKind::Reset),
            _ => request(100 * n, 32, [100 * n + 30, 100 * n + 40]),
        };
        assert_snapshot!(wording(&Run::of(vec![(closed(1, 32, 2), (0..24).map(record).collect())])));
    }
}
