//! `implausible-counts`: what the server says of its work contradicts what was sent, what came, or itself.

use crate::analysis::findings::prelude::*;
use crate::analysis::stats::{Disagreement, Subject};

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_run("implausible-counts", judge).harms(&[Figures]);

/// One for each subject, in the words of the first step that shows it.
fn judge(run: &Run) -> Vec<Finding> {
    let all = run.steps.iter().flat_map(|step| step.summary.disagreements.iter().map(move |one| (step, one)));
    let by_subject = all.into_group_map_by(|(_, one)| (!one.bars_a_pass, one.about));
    by_subject.into_iter().sorted_by_key(|(key, _)| *key).filter_map(|(_, seen)| finding(&seen)).collect()
}

fn finding(all: &[(&Step, &Disagreement)]) -> Option<Finding> {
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
    let answers = step.summary.requests.ok;
    let wrong = |count| {
        format!("the server's counts for {count} of {answers} answers cannot be right, such as {seen}")
    };
    let (outcome, remedy) = match bars_a_pass {
        true => (
            "by default they are withheld, and no gate passes",
            " To take the counts as they are, gate with --allow implausible-counts.",
        ),
        false => ("they are withheld", ""),
    };
    let message =
        format!("At {}, {}. {withheld}, so {outcome}.", title(step), requests.map_or(seen.clone(), wrong));
    let evidence = json!({"about": about, "requests": requests, "example": seen});
    let finding = Finding::new(
        message,
        [advice, remedy].concat(),
        evidence,
        &all.iter().map(|one| one.0).collect_vec(),
    );
    Some(finding.into_error().only_a_note_if(!bars_a_pass))
}
