//! `short-output`: answers end before the length that was asked for.

use crate::analysis::findings::prelude::*;

rule!("short-output", EachRequest(judge), experiments: &[OutputLengths]);

/// A diagnosis asks for far longer answers too, but many a server rightly ends those sooner.
pub const LONGEST_USUAL_ANSWER: u32 = 256;

fn judge(scope: &Scope) -> Outcome {
    let (all, holds_length) = (scope.of(&[OutputLengths, LongAnswers]), scope.target.dialect.holds_length());
    let Some((step, asked, got)) = lowest(all.each(shortfall), |(_, asked, got)| got / asked) else {
        let longest = all_sent(&all).filter_map(|record| record.output_tokens).max();
        pass!("answers ran to their limits, up to {} tokens", longest.ok_or("no answer finished")?);
    };
    let mut advice = "Compare with other runs per token, not per request.";
    let cause = if step.output_token_source == Some(TokenSource::Chunks) {
        advice = "Pass --tokenizer to count the text itself.";
        "The server reports no counts, so chunks were counted, and each may hold several tokens"
    } else if holds_length {
        advice = "Compare with other runs per token, or ask for a length that the model reaches.";
        "The server overlooks ignore_eos, or its context is full"
    } else {
        "The model stopped by itself, as ignore_eos was not sent"
    };
    let (title, steps) = (title(step), all.those(|step| shortfall(step).is_some()));
    let seen = format!("At {title}, answers averaged {got:.1} tokens of the {asked:.0} asked for. {cause}.");
    let evidence = json!({"asked": asked, "actual": got, "counted_by": step.output_token_source});
    let finding = Finding::new(seen, advice, evidence, &steps).only_a_note_if(!holds_length);
    scope.unless_told_by(finding, &[&unequal_output::RULE, &stream_cut::RULE])
}

fn shortfall(step: &Step) -> Option<(&Step, f64, f64)> {
    let (asked, got) = step.mean_lengths.asked_output.zip(step.mean_lengths.output)?;
    // Tool calls and JSON are meant to end by themselves. Without counts, what a buffer made one chunk has no length.
    let is_due = !step.plan.workload.extras().has_grammar && (step.counts_tokens() || clumps(step).is_none());
    // Where our own count is low but the server says that it reached the limit, the server is right.
    let uncounted = |one: &Record| one.output_source != Some(TokenSource::Server);
    let is_whole = finished(step).all(|one| uncounted(one) && one.finish_reason.as_deref() == Some("length"));
    let due = if is_users_load(step) { asked } else { asked.min(LONGEST_USUAL_ANSWER.into()) };
    (is_due && !is_whole && SLIGHT * got < due).then_some((step, asked, got))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    /// For an answer of 24 chunks.
    fn message(asked_output_tokens: u32, source: TokenSource, ending: &str) -> Option<String> {
        let (output_source, finish_reason) = (Some(source), Some(ending.into()));
        let record = Record { asked_output_tokens, output_source, finish_reason, ..request(0, 32, 1..=24) };
        Some(super::judge(&Scope::each(&run_of([(StepPlan::default(), vec![record])])).next()?).ok()?.message)
    }

    #[test]
    fn a13_an_unmet_length_is_reported() {
        assert_snapshot!(message(512, TokenSource::Server, "stop").unwrap(), @"At concurrency 1, answers averaged 24.0 tokens of the 512 asked for. The model stopped by itself, as ignore_eos was not sent.");
        assert_eq!(message(24, TokenSource::Server, "stop"), None);
        assert_eq!(message(96, TokenSource::Chunks, "length"), None, "the limit ended it");
    }
}
