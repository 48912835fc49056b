//! `errors`: failed requests, by kind, that are neither rate-limited nor cut.

use std::collections::BTreeMap;

use crate::analysis::findings::prelude::*;
use crate::analysis::findings::signals::failures::{AMPLE_IN_FLIGHT, Cut, Failures, kind, proven_rate_limit};
use crate::data::{record::FaultKind::Http, text::excerpt};

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_requests("errors", judge).harms(&[Pace]);

/// From this share of all requests, failures are more than a blemish.
const GRAVE_SHARE: f64 = 0.05;
/// So many characters of a server's message say what went wrong.
const EXAMPLE_CHARS: usize = 200;

fn judge(scope: &Scope) -> Outcome {
    let (failures, cut, unavailable) = (Failures::new(scope), Cut::of(scope), Http(503).to_string());
    let limited = [Some(Http(429).to_string()), proven_rate_limit(scope).map(|_| unavailable.clone())];
    let (mut kinds, mut failing) = (BTreeMap::<String, u64>::new(), Vec::new());
    for &step in &scope.steps {
        let mut own = failures.of(step);
        own.retain(|kind, _| {
            !limited.iter().flatten().contains(kind) && !cut.iter().any(|cut| is_mostly_cut(cut, step, kind))
        });
        failing.extend((!own.is_empty()).then(|| (step, own.values().sum::<u64>())));
        own.into_iter().for_each(|(kind, count)| *kinds.entry(kind).or_default() += count);
    }
    let &(worst, most) =
        failing.iter().max_by_key(|(_, failed)| *failed).ok_or(Absent::Passed(String::new()))?;
    let (failed, sent) =
        (kinds.values().sum::<u64>(), scope.steps.iter().map(|step| step.summary.requests.sent).sum::<u64>());
    let by_count = kinds.iter().sorted_by_key(|(_, count)| std::cmp::Reverse(**count)).collect_vec();
    let listed = by_count.iter().map(|(kind, count)| format!("{count} {kind}")).join(", ");
    let mut message = format!("{failed} of {sent} requests failed: {listed}.");
    if scope.steps.len() > 1 {
        let percent = 100.0 * most as f64 / worst.summary.requests.sent.max(1) as f64;
        message += &format!(" The most, {most} ({percent:.0}%), failed at {}.", title(worst));
    }
    let example = failing.iter().find_map(|(step, _)| step.summary.error_samples.get(by_count[0].0));
    message.extend(example.map(|text| format!(" One said: \"{}\".", excerpt(text, EXAMPLE_CHARS))));
    let advice = "Look a failed request up in the server's log by its `request_id` in requests.jsonl. Latency figures \
                  cover only the requests that succeeded.";
    let is_ample = |(step, failed): &(&Step, u64)| {
        step.summary.peak_in_flight.min(step.summary.requests.sent - failed) >= AMPLE_IN_FLIGHT
    };
    let is_shedding = kinds.keys().all(|kind| *kind == unavailable) && failing.iter().all(is_ample);
    let (steps, share) =
        (failing.iter().map(|(step, _)| *step).collect_vec(), failed as f64 / sent.max(1) as f64);
    let finding =
        Finding::new(message, advice, json!({"failed": failed, "sent": sent, "kinds": kinds}), &steps);
    // Among a diagnosis's thousands of requests, one or two may meet a connection that is just closing.
    let is_harmless = !steps.iter().any(|step| is_users_load(step)) && (failed <= 2 || is_shedding);
    let finding = if share >= GRAVE_SHARE { finding.into_error() } else { finding };
    Ok(finding.only_a_note_if(is_harmless).costing(share, "requests"))
}

/// Whether `stream-cut` accounts for this kind of failure in the step. Its sample speaks for the rest.
fn is_mostly_cut(cut: &Cut, step: &Step, name: &str) -> bool {
    let failed = step.sample.iter().filter(|record| kind(record).is_some_and(|own| own.to_string() == name));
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
        insta::assert_snapshot!(wording(&Run::of(vec![(closed(1, 32, 2), (0..24).map(record).collect())])));
    }
}
