//! `buffered-stream`: tokens are held back, and arrive in clumps or all at the end.

use serde_json::json;

use crate::analysis::findings::advice::settings;
use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{
    Scope, finished, first_output_ms, last_output_ms, least, most, numbers, stall_explains, title,
};
use crate::analysis::findings::signals::clumps::{
    Clumps, SHORTEST_HOLD_MS, answer_tokens, clumps, is_held_by_tool_parser,
};
use crate::analysis::stats::{Step, median};
use crate::data::experiment::Experiment;
use crate::data::plan::Mode;
use crate::data::record::Record;
use crate::data::server_notes::Software::*;
use crate::data::text::milliseconds;

/// A hold this short may be a wait for an acknowledgement.
const LONGEST_ACK_WAIT_MS: f64 = 50.0;

pub fn judge(scope: &Scope) -> Outcome {
    let mut steps = scope.of(Experiment::OutputLengths);
    steps.retain(|step| step.plan.mode == Mode::Stream);
    let growth = Growth::of(&steps);
    let clumped: Vec<(&Step, Clumps)> =
        steps.iter().filter_map(|step| Some((*step, clumps(step)?))).collect();
    if let Some(growth) = growth.as_ref().filter(|growth| growth.is_buffering()) {
        let seen = format!(
            "For one user, TTFT grew with the length of the answer: {} for {:.0} tokens, {} for {:.0}. Neither a \
             queue nor prefill does that: the answer is held back until most of it is done",
            milliseconds(growth.short.first_ms),
            growth.short.tokens,
            milliseconds(growth.long.first_ms),
            growth.long.tokens
        );
        let evidence = json!({"whole": true, "ttft_ms": [growth.short.first_ms, growth.long.first_ms],
                              "output_tokens": [growth.short.tokens, growth.long.tokens]});
        return outcome(scope, seen, evidence, &growth.steps, growth.long.first_ms - growth.short.first_ms)
            .only_likely_if(clumped.is_empty());
    }
    // A whole answer that comes no later for being longer was simply made at once.
    let is_held = |clumps: &Clumps| !(clumps.is_whole && growth.as_ref().is_some_and(Growth::is_instant));
    let largest = clumped.iter().rev().max_by(|a, b| a.1.tokens.total_cmp(&b.1.tokens));
    let Some((step, clumps)) = largest.filter(|(_, clumps)| is_held(clumps)) else {
        return match growth {
            Some(growth) => Outcome::Passed(format!(
                "TTFT was {} for {:.0} tokens and {} for {:.0}",
                milliseconds(growth.short.first_ms),
                growth.short.tokens,
                milliseconds(growth.long.first_ms),
                growth.long.tokens
            )),
            None => Outcome::unknown("the server gave no answers of clearly different lengths"),
        };
    };
    let (title, wait) = (title(step), milliseconds(clumps.wait_ms));
    let seen = if is_held_by_tool_parser(step) {
        format!(
            "At {title}, tool calls arrived in pieces of about {:.0} tokens, each after {wait}",
            clumps.tokens
        )
    } else if clumps.is_whole {
        format!(
            "At {title}, each answer of {:.0} tokens arrived all at once, after {wait}. It is held back until it \
             is done, so TTFT includes decoding and TPOT means nothing",
            clumps.tokens
        )
    } else {
        format!(
            "At {title}, tokens arrived in clumps of about {:.0}, one every {wait}. Something collects them \
             before it sends, so TTFT and ITL show the buffer, not the model",
            clumps.tokens
        )
    };
    let evidence =
        json!({"whole": clumps.is_whole, "tokens_per_clump": clumps.tokens, "wait_ms": clumps.wait_ms});
    outcome(scope, seen, evidence, &clumped.iter().map(|(step, _)| *step).collect::<Vec<_>>(), clumps.wait_ms)
        .only_likely_if(clumps.wait_ms < LONGEST_ACK_WAIT_MS)
}

fn outcome(
    scope: &Scope,
    seen: String,
    mut evidence: serde_json::Value,
    steps: &[&Step],
    held_ms: f64,
) -> Outcome {
    let (message, advice) = if steps.iter().all(|step| is_held_by_tool_parser(step)) {
        evidence["tool_parser"] = true.into();
        (
            format!(
                "{seen}. The server's tool parser holds a call back until it can read it, so TTFT includes \
                 decoding and ITL shows the parser, not the model."
            ),
            "Judge tool calls by E2E. For the model's own pace, measure the same load without tools.".into(),
        )
    } else {
        let intervals =
            [(Vllm, "--stream-interval"), (Sglang, "--stream-interval"), (TensorrtLlm, "stream_interval")];
        (
            format!("{seen}."),
            format!(
                "Measure the server without its proxy. In nginx set `proxy_buffering off` and leave text/event-stream \
                 out of `gzip_types`. In the server, look for a stream interval{} or a frontend that collects the answer \
                 first.",
                settings(scope, &intervals)
            ),
        )
    };
    let finding = Details { severity: Severity::Warning, message, evidence, advice, steps: numbers(steps) };
    let longest_ms = most(steps.iter().flat_map(|step| finished(step)).filter_map(first_output_ms));
    let finding = finding.costing(held_ms / longest_ms.unwrap_or(held_ms), "TTFT");
    Outcome::found_unless(stall_explains(steps, held_ms), finding)
}

/// One user's shortest and longest answers to prompts of one length.
struct Growth<'a> {
    short: Answers,
    long: Answers,
    steps: Vec<&'a Step>,
}

/// The quickest of their kind, which noise has touched least.
struct Answers {
    tokens: f64,
    first_ms: f64,
    last_ms: f64,
}

impl<'a> Growth<'a> {
    fn of(steps: &[&'a Step]) -> Option<Self> {
        let mut steps = steps.to_vec();
        steps.retain(|step| step.summary.peak_in_flight == 1 && step.summary.requests.ok > 0);
        let prompts = steps.first()?.plan.workload.input_tokens?;
        steps.retain(|step| step.plan.workload.input_tokens == Some(prompts));
        let mut records: Vec<&Record> = steps.iter().flat_map(|step| finished(step)).collect();
        // Reasoning that is not streamed also makes a longer answer begin later.
        records.retain(|record| {
            !record.hidden_reasoning
                && record.turn == 0
                && record.asked_input_tokens == Some(prompts.mean() as u32)
        });
        let lengths = || records.iter().map(|record| answer_tokens(record));
        let (shortest, longest) = (least(lengths())?, most(lengths())?);
        let answers = |from: f64, to: f64| {
            let kind = || records.iter().filter(move |record| (from..=to).contains(&answer_tokens(record)));
            (kind().count() >= 2).then_some(Answers {
                tokens: median(kind().map(|record| answer_tokens(record)))?,
                first_ms: least(kind().filter_map(|record| first_output_ms(record)))?,
                last_ms: least(kind().filter_map(|record| last_output_ms(record)))?,
            })
        };
        let (short, long) = (answers(shortest, (1.5 * shortest).max(4.0))?, answers(0.6 * longest, longest)?);
        (long.tokens >= 3.0 * short.tokens).then_some(Self { short, long, steps })
    }

    fn is_buffering(&self) -> bool {
        let later_ms = self.long.first_ms - self.short.first_ms;
        later_ms >= 2.0 * SHORTEST_HOLD_MS
            && later_ms >= 0.5 * self.short.first_ms
            && later_ms >= 0.5 * (self.long.last_ms - self.short.last_ms)
    }

    fn is_instant(&self) -> bool {
        self.long.first_ms - self.short.first_ms < SHORTEST_HOLD_MS
    }
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, one_after_another, wording};
    use crate::analysis::run::Run;

    fn answers(chunks_ms: impl Fn(u64) -> u64) -> Run {
        Run::of(vec![(closed(1, 100, 64), one_after_another(3, 100, |_| (0..64).map(&chunks_ms).collect()))])
    }

    #[test]
    fn whole_answers_and_clumps_are_told_apart() {
        insta::assert_snapshot!(
            wording(&answers(|_| 690)) + &wording(&answers(|token| 200 + token / 16 * 160))
        );
    }

    #[test]
    fn speculation_and_a_long_wait_are_no_buffer() {
        assert_eq!(codes(&answers(|token| 50 + token / 4 * 40)), [""; 0]);
        assert_eq!(codes(&answers(|token| 9000 + token)), [""; 0]);
    }

    #[test]
    fn a_finished_answer_that_is_dripped_out_shows_in_its_ttft() {
        let step = |tokens: u64| {
            let drip = |_| (0..tokens).map(|token| 50 + 10 * tokens + token).collect();
            (closed(1, 100, tokens as u32), one_after_another(2, 100, drip))
        };
        insta::assert_snapshot!(wording(&Run::of(vec![step(16), step(128)])));
    }
}
