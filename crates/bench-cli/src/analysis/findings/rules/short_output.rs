//! `short-output`: answers end before the length that was asked for.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, title};
use crate::analysis::findings::signals::clumps::clumps;
use crate::analysis::stats::Step;
use crate::data::experiment::Experiment;
use crate::data::plan::TokenSource;

/// Below this share of the length asked for, the workload is no longer the one that was planned.
const FULL_ENOUGH: f64 = 0.9;

pub fn judge(scope: &Scope) -> Outcome {
    let steps = scope.of(Experiment::OutputLengths);
    let short: Vec<(&Step, f64, f64)> = steps.iter().copied().filter_map(shortfall).collect();
    let Some(&(step, asked, got)) = short.iter().min_by(|a, b| (a.2 / a.1).total_cmp(&(b.2 / b.1))) else {
        return match steps.iter().filter_map(|step| step.summary.mean_lengths.asked_output).reduce(f64::max) {
            Some(longest) => {
                Outcome::Passed(format!("answers ran to their limits, up to {longest:.0} tokens"))
            }
            None => Outcome::unknown("no answer finished"),
        };
    };
    let by_chunks = step.summary.output_token_source == Some(TokenSource::Chunks);
    let sent_ignore_eos = scope.target.dialect.holds_length();
    let (cause, advice) = match (by_chunks, sent_ignore_eos) {
        (true, _) => (
            "The server reports no counts, so chunks were counted, and each may hold several tokens",
            "Pass --tokenizer to count the text itself.",
        ),
        (false, true) => (
            "The server overlooks ignore_eos, or its context is full",
            "Compare with other runs per token, not per request; or ask for a length that the model reaches.",
        ),
        (false, false) => (
            "The model stopped by itself, as ignore_eos was not sent",
            "Compare with other runs per token, not per request.",
        ),
    };
    Outcome::Found(Details {
        severity: if sent_ignore_eos { Severity::Warning } else { Severity::Info },
        message: format!(
            "At {}, answers averaged {got:.1} tokens of the {asked:.0} asked for. {cause}.",
            title(step)
        ),
        evidence: json!({"asked": asked, "actual": got, "counted_by": step.summary.output_token_source}),
        advice: advice.into(),
        steps: short.iter().map(|(step, ..)| step.summary.step).collect(),
    })
}

fn shortfall(step: &Step) -> Option<(&Step, f64, f64)> {
    // Tool calls and JSON are meant to end by themselves.
    if step.plan.workload.extras().has_grammar {
        return None;
    }
    // Without the server's count, an answer that a buffer made one chunk has no known length.
    if step.summary.output_token_source == Some(TokenSource::Chunks) && clumps(step).is_some() {
        return None;
    }
    let (asked, got) = step.summary.mean_lengths.asked_output.zip(step.summary.mean_lengths.output)?;
    // Where our own count is low but the server says that it reached the limit, the server is right.
    let stopped_early = step.sample.iter().any(|record| {
        record.is_ok()
            && (record.output_source == Some(TokenSource::Server)
                || record.finish_reason.as_deref() != Some("length"))
    });
    (stopped_early && got < FULL_ENOUGH * asked).then_some((step, asked, got))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::run::Run;
    use crate::data::record::Record;

    fn find(run: &Run) -> Vec<Details> {
        Scope::each(run).filter_map(|scope| judge(&scope).details()).collect()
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
