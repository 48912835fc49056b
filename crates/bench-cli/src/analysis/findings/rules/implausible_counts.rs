//! `implausible-counts`: what the server says of its work contradicts what was sent, what came, or itself.

use itertools::Itertools;
use serde_json::json;

use crate::analysis::findings::outcome::{Details, Severity};
use crate::analysis::findings::scope::{numbers, title};
use crate::analysis::run::Run;
use crate::analysis::stats::{Disagreement, Step, Subject};

/// One for each subject, in the words of the first step that shows it.
pub fn judge(run: &Run) -> Vec<Details> {
    let all = run.steps.iter().flat_map(|step| step.summary.disagreements.iter().map(move |one| (step, one)));
    let by_subject = all.into_group_map_by(|(_, one)| (!one.bars_a_pass, one.about));
    by_subject.into_iter().sorted_by_key(|(key, _)| *key).filter_map(|(_, seen)| finding(&seen)).collect()
}

fn finding(all: &[(&Step, &Disagreement)]) -> Option<Details> {
    const CHECK_USAGE: &str = "Check how the server, or a gateway in front of it, fills in `usage`.";
    let (step, Disagreement { about, seen, requests, bars_a_pass }) = all.first()?;
    let (withheld, advice) = match about {
        Subject::OutputTokens => ("TPOT and tokens a second rest on those counts", CHECK_USAGE),
        Subject::InputTokens => ("The figures of input tokens rest on those counts", CHECK_USAGE),
        Subject::CacheHits => (
            "The figures of cached tokens rest on those counts",
            "Judge the cache by TTFT, with and without --shared-prefix, or by the metrics of the worker that reads prompts.",
        ),
        Subject::ServerMetrics => (
            "Some of the server's own figures rest on that page",
            "Give each server its own --url, so that each page is read, or name with --metrics-url one that shows them all.",
        ),
    };
    let what = match requests {
        Some(requests) => format!(
            "the server's counts for {requests} of {} answers cannot be right, such as {seen}",
            step.summary.requests.ok
        ),
        None => seen.clone(),
    };
    let (severity, outcome, remedy) = if *bars_a_pass {
        let remedy = " To take the counts as they are, gate with --allow implausible-counts.";
        (Severity::Error, "by default they are withheld, and no gate passes", remedy)
    } else {
        (Severity::Info, "they are withheld", "")
    };
    Some(Details {
        severity,
        message: format!("At {}, {what}. {withheld}, so {outcome}.", title(step)),
        evidence: json!({"about": about, "requests": requests, "example": seen}),
        advice: format!("{advice}{remedy}"),
        steps: numbers(all.iter().map(|(step, _)| step)),
    })
}
