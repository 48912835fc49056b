//! `buffered-stream`: tokens are held back, and arrive in clumps or all at the end.

use super::{delayed_ack, other_traffic};
use crate::analysis::findings::prelude::*;
use crate::analysis::findings::remedy::settings;
use crate::analysis::findings::signals::clumps::{
    ChunkBursts, SHORTEST_HOLD_MS, answer_tokens, clumps, is_held_by_tool_parser,
};
use crate::data::{plan::Mode, units::Lengths};

#[distributed_slice(RULES)]
pub static RULE: Rule =
    Rule::of_requests("buffered-stream", judge).tested_by(&[OutputLengths]).harms(&[Waits, Gaps]);

fn judge(scope: &Scope) -> Outcome {
    let mut steps = scope.of(&[OutputLengths]);
    steps.retain(|step| step.plan.mode == Mode::Stream);
    let clumped: Vec<(&Step, ChunkBursts)> =
        steps.iter().filter_map(|step| Some((*step, clumps(step)?))).collect();
    let growth = Growth::of(&steps);
    if let Some(Growth { first, steps, seen, .. }) = growth.as_ref().filter(|growth| growth.is_buffering) {
        scope.rule_out_if(clumped.is_empty(), &other_traffic::RULE)?;
        let seen = format!(
            "For one user, {seen}. Neither a queue nor prefill does that: the answer is held back until most of it is done"
        );
        return found(
            scope,
            &seen,
            json!({"whole": true, "ttft_ms": [first.usual_ms, first.slow_ms]}),
            steps,
            first.added_ms(),
        );
    }
    // A whole answer that comes no later for being longer was simply made at once.
    let is_instant = growth.as_ref().is_some_and(|growth| growth.first.added_ms() < SHORTEST_HOLD_MS);
    let largest = clumped.iter().rev().max_by(|a, b| a.1.tokens.total_cmp(&b.1.tokens));
    let Some(&(step, ChunkBursts { tokens, wait_ms, is_whole })) =
        largest.filter(|(_, own)| !(own.is_whole && is_instant))
    else {
        return passed(growth.ok_or("the server gave no answers of clearly different lengths")?.seen);
    };
    if wait_ms < NOTABLE * delayed_ack::FLOOR_MS && scope.shows(&delayed_ack::RULE) {
        return passed("tokens were held back only while an acknowledgement was due, which is delayed-ack");
    }
    let (title, wait) = (title(step), milliseconds(wait_ms));
    let seen = match is_whole {
        _ if is_held_by_tool_parser(step) => {
            format!("At {title}, tool calls arrived in pieces of about {tokens:.0} tokens, each after {wait}")
        }
        true => format!(
            "At {title}, each answer of {tokens:.0} tokens arrived all at once, after {wait}. It is held back until \
             it is done, so TTFT includes decoding and TPOT means nothing"
        ),
        false => format!(
            "At {title}, tokens arrived in clumps of about {tokens:.0}, one every {wait}. Something collects them \
             before it sends, so TTFT and ITL show the buffer, not the model"
        ),
    };
    let evidence = json!({"whole": is_whole, "tokens_per_clump": tokens, "wait_ms": wait_ms});
    found(scope, &seen, evidence, &clumped.iter().map(|(step, _)| *step).collect::<Vec<_>>(), wait_ms)
}

fn found(
    scope: &Scope,
    seen: &str,
    mut evidence: serde_json::Value,
    steps: &[&Step],
    held_ms: f64,
) -> Outcome {
    rule_out_lag(steps, |step| has_stalled(step, held_ms))?;
    let intervals =
        [(Vllm, "--stream-interval 1"), (Sglang, "--stream-interval 1"), (TensorrtLlm, "stream_interval")];
    let mut message = format!("{seen}.");
    let mut advice = format!(
        "Have the server send each token{}, and measure it without its proxy. In nginx set `proxy_buffering off` and \
         leave text/event-stream out of `gzip_types`.",
        settings(scope, &intervals)
    );
    if steps.iter().all(|step| is_held_by_tool_parser(step)) {
        evidence["tool_parser"] = true.into();
        message += " The server's tool parser holds a call back until it can read it, so TTFT includes decoding and ITL \
                    shows the parser, not the model.";
        advice =
            "Judge tool calls by E2E. For the model's own pace, measure the same load without tools.".into();
    }
    let longest_ms = most(all_finished(steps).filter_map(first_output_ms)).unwrap_or(held_ms);
    Ok(Finding::new(message, advice, evidence, steps).costing(held_ms / longest_ms, "TTFT"))
}

/// One user's shortest and longest answers to prompts of one length.
struct Growth<'a> {
    first: Effect,
    /// Most of what the longer answers took more, they took before their first output.
    is_buffering: bool,
    seen: String,
    steps: Vec<&'a Step>,
}

impl<'a> Growth<'a> {
    fn of(steps: &[&'a Step]) -> Option<Self> {
        let prompts = steps.iter().find(|step| is_lone(step))?.plan.workload.input_tokens;
        let is_alike = |step: &&Step| is_lone(step) && step.plan.workload.input_tokens == prompts;
        let steps: Vec<&Step> = steps.iter().copied().filter(is_alike).collect();
        // Reasoning that is not streamed also makes a longer answer begin later.
        let is_plain = |one: &&Record| {
            !one.hidden_reasoning && one.turn == 0 && one.asked_input_tokens.map(Lengths::Fixed) == prompts
        };
        let records = || all_finished(&steps).filter(is_plain);
        let tokens = [least(records().map(answer_tokens))?, most(records().map(answer_tokens))?];
        let contrast = |time_ms: fn(&Record) -> Option<f64>| {
            let [short, long] = tokens.map(|size| {
                let own = || {
                    records().filter(move |one| (size / CLEAR..=size * CLEAR).contains(&answer_tokens(one)))
                };
                Vec::from_iter(least(own().filter_map(time_ms)).filter(|_| own().count() > 1))
            });
            Effect::contrast(&short, &long, 0.0).filter(|_| tokens[1] > CLEAR * CLEAR * tokens[0])
        };
        let (first, last) = (contrast(first_output_ms)?, contrast(last_output_ms)?);
        let is_buffering = first.exceeds(Size { factor: CLEAR, ms: 2.0 * SHORTEST_HOLD_MS })
            && 2.0 * first.added_ms() >= last.added_ms();
        let ([short, long], [few, many]) = (first.in_words(), tokens);
        let seen =
            format!("TTFT was {short} for an answer of {few:.0} tokens and {long} for one of {many:.0}");
        Some(Self { first, is_buffering, seen, steps })
    }
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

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
