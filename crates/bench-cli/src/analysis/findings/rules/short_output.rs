//! `short-output`: answers end before the length that was asked for.

use super::{stream_cut, unequal_output};
use crate::analysis::findings::prelude::*;
use crate::analysis::findings::signals::clumps::clumps;
use crate::data::plan::TokenSource;

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_requests("short-output", judge).tested_by(&[OutputLengths]);

/// A diagnosis asks for far longer answers too, but many a server rightly ends those sooner.
pub const LONGEST_USUAL_ANSWER: u32 = 256;

fn judge(scope: &Scope) -> Outcome {
    let steps = scope.of(&[OutputLengths, LongAnswers]);
    let short: Vec<(&Step, f64, f64)> = steps.iter().copied().filter_map(shortfall).collect();
    let Some(&(step, asked, got)) = short.iter().min_by(|a, b| (a.2 / a.1).total_cmp(&(b.2 / b.1))) else {
        let longest =
            steps.iter().flat_map(|step| &step.sample).filter_map(|record| record.output_tokens).max();
        return passed(format!(
            "answers ran to their limits, up to {} tokens",
            longest.ok_or("no answer finished")?
        ));
    };
    let (cause, advice) = match (step.summary.output_token_source, scope.target.dialect.holds_length()) {
        (Some(TokenSource::Chunks), _) => (
            "The server reports no counts, so chunks were counted, and each may hold several tokens",
            "Pass --tokenizer to count the text itself.",
        ),
        (_, true) => (
            "The server overlooks ignore_eos, or its context is full",
            "Compare with other runs per token, not per request; or ask for a length that the model reaches.",
        ),
        _ => (
            "The model stopped by itself, as ignore_eos was not sent",
            "Compare with other runs per token, not per request.",
        ),
    };
    let message =
        format!("At {}, answers averaged {got:.1} tokens of the {asked:.0} asked for. {cause}.", title(step));
    let evidence = json!({"asked": asked, "actual": got, "counted_by": step.summary.output_token_source});
    let finding = Finding::new(message, advice, evidence, &short.iter().map(|one| one.0).collect::<Vec<_>>());
    scope.unless_told_by(
        finding.only_a_note_if(!scope.target.dialect.holds_length()),
        &[&unequal_output::RULE, &stream_cut::RULE],
    )
}

fn shortfall(step: &Step) -> Option<(&Step, f64, f64)> {
    let (asked, got) = step.summary.mean_lengths.asked_output.zip(step.summary.mean_lengths.output)?;
    // Tool calls and JSON are meant to end by themselves. Without counts, what a buffer made one chunk has no length.
    let has_length =
        !step.plan.workload.extras().has_grammar && (step.summary.counts_tokens() || clumps(step).is_none());
    // Where our own count is low but the server says that it reached the limit, the server is right.
    let stopped_early = |one: &Record| {
        one.output_source == Some(TokenSource::Server) || one.finish_reason.as_deref() != Some("length")
    };
    let due = if is_users_load(step) { asked } else { asked.min(LONGEST_USUAL_ANSWER.into()) };
    (has_length && finished(step).any(stopped_early) && SLIGHT * got < due).then_some((step, asked, got))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    fn find(run: &Run) -> Vec<Finding> {
        Scope::each(run).filter_map(|scope| super::judge(&scope).ok()).collect()
    }

    fn run(record: Record) -> Run {
        Run::of(vec![(Default::default(), vec![record])])
    }

    #[test]
    fn a13_an_unmet_length_is_reported() {
        let findings = find(&run(Record { asked_output_tokens: 512, ..Record::streamed_at(0, 1..=24) }));
        insta::assert_snapshot!(findings[0].message, @"At concurrency 1, answers averaged 24.0 tokens of the 512 asked for. The model stopped by itself, as ignore_eos was not sent.");
        assert!(find(&run(Record::streamed_at(0, 1..=24))).is_empty());
    }

    #[test]
    fn few_chunks_are_no_short_answer_when_the_limit_ended_it() {
        let counted = Record {
            output_source: Some(TokenSource::Chunks),
            finish_reason: Some("length".into()),
            ..Record::streamed_at(0, 1..=24)
        };
        assert!(find(&run(Record { asked_output_tokens: 96, ..counted })).is_empty());
    }
}
