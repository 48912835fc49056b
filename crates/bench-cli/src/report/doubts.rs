//! Keeps small doubts about the figures from standing in front of the findings.

use itertools::Itertools;

use super::words::figure_name;
use crate::analysis::findings::{Finding, rules::client_limited};
use crate::analysis::run::Run;
use crate::analysis::stats::Step;
use crate::data::metric::Figure;
use crate::data::text::brief_time;

/// A lag below either of these changes nobody's reading of a figure. Verdicts take it into account by themselves.
const SMALL_MS: f64 = 10.0;
const SMALL_SHARE: f64 = 0.2;

fn is_small(step: &Step) -> bool {
    let client = &step.summary.client;
    let mut bounds = client.error_bounds.iter();
    !client.is_saturated()
        && client.starved == 0
        && client.idle_share < SMALL_SHARE
        && bounds.all(|bound| bound.error_ms < SMALL_MS.max(SMALL_SHARE * bound.measured_ms))
}

/// The findings with `client-limited` at most once, and in its place a note where the lag was small.
pub fn set_apart(run: &Run, findings: Vec<Finding>) -> (Vec<Finding>, Option<String>) {
    let (lags, mut findings): (Vec<_>, Vec<_>) =
        findings.into_iter().partition(|finding| finding.code == client_limited::RULE.code);
    let steps: Vec<&Step> =
        lags.iter().flat_map(|lag| &lag.steps).filter_map(|step| run.steps.get(*step)).collect();
    let numbers = steps.iter().map(|step| format!("#{}", step.summary.step)).join(" ");
    let is_large =
        |lag: &&Finding| lag.steps.iter().filter_map(|step| run.steps.get(*step)).any(|step| !is_small(step));
    if let Some(mut large) = lags.iter().find(is_large).cloned() {
        if steps.len() > 1 {
            large.message += &format!(" It lagged in {numbers}.");
        }
        findings.insert(0, large);
        return (findings, None);
    }
    let bounds = steps.iter().flat_map(|step| &step.summary.client.error_bounds);
    let worst = bounds.max_by(|a, b| (a.error_ms / a.measured_ms).total_cmp(&(b.error_ms / b.measured_ms)));
    let effect = worst.map_or("its users stood idle for a moment".into(), |bound| {
        let name = figure_name(Figure::Latency(bound.metric, bound.statistic));
        format!(
            "at worst, {name} ({}) may be off by {}",
            brief_time(bound.measured_ms),
            brief_time(bound.error_ms)
        )
    });
    (
        findings,
        (!steps.is_empty())
            .then(|| format!("{numbers}: the load generator lagged a little (client-limited); {effect}")),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::record::Record;

    #[test]
    fn a_small_lag_is_one_note_and_a_large_one_is_one_finding() {
        let of = |lags_ms: [u64; 2]| {
            let step = |lag: u64| {
                (
                    Default::default(),
                    vec![Record { start_us: lag * 1000, ..Record::streamed_at(0, [50, 1000]) }],
                )
            };
            let run = Run::of(lags_ms.map(step).into());
            set_apart(&run, run.findings())
        };
        let (findings, note) = of([3, 4]);
        assert_eq!(findings, []);
        assert!(
            note.as_ref().unwrap().starts_with("#0 #1: ")
                && note.unwrap().ends_with("(50.0 ms) may be off by 4.00 ms")
        );
        let (findings, note) = of([4, 40]);
        assert!(
            note.is_none() && findings.len() == 1 && findings[0].message.contains("off by 40.00 ms"),
            "{findings:?}"
        );
    }
}
