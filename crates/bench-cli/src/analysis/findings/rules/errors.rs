//! `errors`: failed requests, by kind, that are neither rate-limited nor cut.

use std::collections::BTreeMap;

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Severity};
use crate::analysis::findings::scope::{Scope, is_users_load, numbers, title};
use crate::analysis::findings::signals::failures::{self, Cut, Failures, proven_rate_limit};
use crate::analysis::run::Run;
use crate::analysis::stats::Step;
use crate::data::record::FaultKind;

/// From this share of all requests, failures are more than a blemish.
const GRAVE_SHARE: f64 = 0.05;
/// Among a diagnosis's thousands of requests, one or two may meet a connection that is just closing.
const STRAY_FAILURES: u64 = 2;
/// A server that sheds load only beyond so many requests in flight is protecting itself.
const AMPLE_IN_FLIGHT: u64 = 128;

pub fn judge(run: &Run) -> Vec<Details> {
    Scope::each(run).filter_map(|scope| finding(&scope)).collect()
}

fn finding(scope: &Scope) -> Option<Details> {
    let (failures, cut, is_rate_limit) =
        (Failures::new(scope), Cut::of(scope), proven_rate_limit(scope).is_some());
    let (mut kinds, mut failing) = (BTreeMap::<String, u64>::new(), Vec::new());
    for &step in &scope.steps {
        let mut own = failures.of(step);
        own.remove(&FaultKind::Http(429).to_string());
        own.retain(|kind, _| !(is_rate_limit && *kind == FaultKind::Http(503).to_string()));
        own.retain(|kind, _| !cut.as_ref().is_some_and(|cut| is_mostly_cut(cut, step, kind)));
        failing.extend((!own.is_empty()).then(|| (step, own.values().sum::<u64>())));
        own.into_iter().for_each(|(kind, count)| *kinds.entry(kind).or_default() += count);
    }
    let share = |(step, failed): &(&Step, u64)| *failed as f64 / step.summary.requests.sent.max(1) as f64;
    let &(worst, most) = failing.iter().max_by_key(|(_, failed)| *failed)?;
    let failed: u64 = kinds.values().sum();
    let sent: u64 = scope.steps.iter().map(|step| step.summary.requests.sent).sum();
    let mut by_count: Vec<(&String, &u64)> = kinds.iter().collect();
    by_count.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let listed: Vec<String> = by_count.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
    let example = failing.iter().find_map(|(step, _)| step.summary.error_samples.get(by_count[0].0))?;
    let is_shedding = kinds.keys().all(|kind| *kind == FaultKind::Http(503).to_string())
        && failing.iter().all(|(step, failed)| {
            step.summary.peak_in_flight.min(step.summary.requests.sent - failed) >= AMPLE_IN_FLIGHT
        });
    let severity = match failing.iter().any(|(step, _)| is_users_load(step)) {
        false if failed <= STRAY_FAILURES || is_shedding => Severity::Info,
        _ if failed as f64 >= GRAVE_SHARE * sent as f64 => Severity::Error,
        _ => Severity::Warning,
    };
    let place = if scope.steps.len() > 1 {
        format!(" The most, {most} ({:.0}%), failed at {}.", 100.0 * share(&(worst, most)), title(worst))
    } else {
        String::new()
    };
    let details = Details {
        severity,
        message: format!(
            "{failed} of {sent} requests failed: {}.{place} One said: \"{}\".",
            listed.join(", "),
            crate::data::text::excerpt(example, 200)
        ),
        evidence: json!({"failed": failed, "sent": sent, "kinds": kinds}),
        advice: "Look a failed request up in the server's log by its `request_id` in requests.jsonl. Latency figures \
                 cover only the requests that succeeded."
            .into(),
        steps: numbers(failing.iter().map(|(step, _)| step)),
    };
    Some(details.costing(failed as f64 / sent.max(1) as f64, "requests"))
}

/// Whether `stream-cut` accounts for this kind of failure in the step. Its sample speaks for the rest.
fn is_mostly_cut(cut: &Cut, step: &Step, kind: &str) -> bool {
    let is_of_kind = |record| failures::kind(record).is_some_and(|own| own.to_string() == kind);
    let own = cut.requests.iter().filter(|(own, _)| own.summary.step == step.summary.step);
    let cut = own.filter(|(_, record)| is_of_kind(record)).count();
    cut > 0 && 5 * cut >= 4 * step.sample.iter().filter(|record| is_of_kind(record)).count()
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, failed, request, wording};
    use crate::analysis::run::Run;
    use crate::data::record::FaultKind;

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
