//! `implausible-counts`: what the server says of its work contradicts what was sent, what came, or itself.

use crate::analysis::findings::prelude::*;

rule!("implausible-counts", WholeRun(judge), harms: &[Figures]);

/// One for each subject, in the words of the first step that shows it.
fn judge(run: &Run) -> Vec<Finding> {
    let all = run.steps.iter().flat_map(|step| step.disagreements.iter().map(move |one| (step, one)));
    let by_subject = all.into_group_map_by(|(_, one)| (!one.bars_a_pass, one.about));
    by_subject.into_iter().sorted_by_key(|(key, _)| *key).filter_map(|(_, seen)| finding(&seen)).collect()
}

fn finding(all: &[(&Step, &Disagreement)]) -> Option<Finding> {
    const CHECK_USAGE: &str = "Check how the server, or a gateway in front of it, fills in `usage`.";
    const JUDGE_BY_TTFT: &str = "Judge the cache by TTFT, with and without --shared-prefix, or by the metrics of the worker that reads prompts.";
    const NAME_EACH: &str = "Give each server its own --url, so that each page is read, or name with --metrics-url one that shows them all.";
    let (step, Disagreement { about, seen, requests, bars_a_pass }) = all.first()?;
    let (withheld, advice) = match about {
        Subject::OutputTokens => ("TPOT and tokens a second rest on those counts", CHECK_USAGE),
        Subject::InputTokens => ("The figures of input tokens rest on those counts", CHECK_USAGE),
        Subject::CacheHits => ("The figures of cached tokens rest on those counts", JUDGE_BY_TTFT),
        Subject::ServerMetrics => ("Some of the server's own figures rest on that page", NAME_EACH),
    };
    let (title, ok, steps) = (title(step), step.requests.ok, all.each(|(step, _)| Some(step)));
    let wrong = requests.map(|n| format!("the server's counts for {n} of {ok} answers cannot be right"));
    let (when, gates) = if *bars_a_pass { ("by default ", ", and no gate passes") } else { ("", "") };
    let doubt = wrong.iter().chain([seen]).join(", such as ");
    let message = format!("At {title}, {doubt}. {withheld}, so {when}they are withheld{gates}.");
    let allow = " To take the counts as they are, gate with --allow implausible-counts.";
    let advice = advice.to_owned() + if *bars_a_pass { allow } else { "" };
    let evidence = json!({"about": about, "requests": requests, "example": seen});
    Some(Finding::new(message, advice, evidence, &steps).into_error().only_a_note_if(!bars_a_pass))
}
