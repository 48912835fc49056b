//! `buffered-stream`: tokens are held back, and arrive in clumps or all at the end.

use crate::analysis::findings::prelude::*;

rule!("buffered-stream", EachRequest(judge), experiments: &[OutputLengths], harms: &[Waits, Gaps]);

fn judge(scope: &Scope) -> Outcome {
    let steps = scope.of(&[OutputLengths]).those(|step| step.plan.mode == Mode::Stream);
    let (clumped, mut lone) = (steps.each(|step| Some((step, clumps(step)?))), steps.those(is_lone));
    let prompts = lone.first().and_then(|step| step.plan.workload.input_tokens);
    lone.retain(|step| step.plan.workload.input_tokens == prompts);
    let growth = growth(&lone, prompts);
    if let Some(Growth { first, is_buffering: true, seen }) = &growth {
        scope.rule_out_if(clumped.is_empty(), &other_traffic::RULE)?;
        let cause = "Neither a queue nor prefill does that: the answer is held back until most of it is done";
        let evidence = json!({"whole": true, "ttft_ms": [first.usual_ms, first.slow_ms]});
        return found(scope, format!("For one user, {seen}. {cause}."), evidence, &lone, first.added_ms());
    }
    // A whole answer that comes no later for being longer was simply made at once.
    let is_instant = growth.as_ref().is_some_and(|own| own.first.added_ms() < SHORTEST_HOLD_MS);
    let held = lowest(&clumped, |one| -one.1.tokens).filter(|(_, clump)| !(clump.is_whole && is_instant));
    let Some((step, Clump { tokens, wait_ms, is_whole })) = held.copied() else {
        pass!("{}", growth.ok_or("the server gave no answers of clearly different lengths")?.seen);
    };
    if wait_ms < NOTABLE * delayed_ack::FLOOR_MS && scope.shows(&delayed_ack::RULE) {
        pass!("tokens were held back only while an acknowledgement was due, which is delayed-ack");
    }
    let (title, wait) = (title(step), milliseconds(wait_ms));
    let seen = match (is_held_by_tool_parser(step), is_whole) {
        (true, _) => format!("tool calls arrived in pieces of about {tokens:.0} tokens, each after {wait}."),
        (_, true) => format!(
            "each answer of {tokens:.0} tokens arrived all at once, after {wait}. It is held back until \
             it is done, so TTFT includes decoding and TPOT means nothing."
        ),
        _ => format!(
            "tokens arrived in clumps of about {tokens:.0}, one every {wait}. Something collects them \
             before it sends, so TTFT and ITL show the buffer, not the model."
        ),
    };
    let evidence = json!({"whole": is_whole, "tokens_per_clump": tokens, "wait_ms": wait_ms});
    found(scope, format!("At {title}, {seen}"), evidence, &clumped.each(|(step, _)| Some(step)), wait_ms)
}

fn found(scope: &Scope, mut message: String, mut evidence: Value, steps: &[&Step], held_ms: f64) -> Outcome {
    rule_out_lag(steps, |step| has_stalled(step, held_ms))?;
    let interval = "--stream-interval 1";
    let mut advice = format!(
        "Have the server send each token{}, and measure it without its proxy. In nginx set `proxy_buffering off` and \
         leave text/event-stream out of `gzip_types`.",
        settings(scope, &[(Vllm, interval), (Sglang, interval), (TensorrtLlm, "stream_interval")])
    );
    if steps.iter().all(|step| is_held_by_tool_parser(step)) {
        evidence["tool_parser"] = true.into();
        message += " The server's tool parser holds a call back until it can read it, so TTFT includes decoding and ITL \
                    shows the parser, not the model.";
        advice = "Judge tool calls by E2E. For the model's pace, run the load without tools.".into();
    }
    let longest_ms = most(all_finished(steps).filter_map(first_output_ms)).unwrap_or(held_ms);
    Ok(Finding::new(message, advice, evidence, steps).costing(held_ms / longest_ms, "TTFT"))
}

/// How much later one user's longest answers began than the shortest, to prompts of one length.
struct Growth {
    first: Effect,
    /// Most of what they took more, they took before their first output.
    is_buffering: bool,
    seen: String,
}

fn growth(steps: &[&Step], prompts: Option<Lengths>) -> Option<Growth> {
    // Reasoning that is not streamed also makes a longer answer begin later.
    let plain = all_finished(steps).filter(|one| !one.hidden_reasoning && one.turn == 0);
    let all = plain.filter(|one| one.asked_input_tokens.map(Lengths::Fixed) == prompts).collect_vec();
    let (few, many) = all.iter().map(|one| answer_tokens(one)).minmax().into_option()?;
    let near = |size: f64| all.those(|one| (size / CLEAR..=size * CLEAR).contains(&answer_tokens(one)));
    let (short, long) = (near(few), near(many));
    (short.len().min(long.len()) > 1 && many > CLEAR * CLEAR * few).then_some(())?;
    let [from, to] = [&short, &long].map(|all| least(all.each(first_output_ms)));
    let longer_ms = least(long.each(last_output_ms))? - least(short.each(last_output_ms))?;
    let first = Effect::contrast(&[from?], &[to?], 0.0)?;
    let ([from, to], least) = (first.in_words(), Size { factor: CLEAR, ms: 2.0 * SHORTEST_HOLD_MS });
    let seen = format!("TTFT was {from} for an answer of {few:.0} tokens and {to} for one of {many:.0}");
    Some(Growth { first, is_buffering: first.exceeds(least) && 2.0 * first.added_ms() >= longer_ms, seen })
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    fn answers(at_ms: fn(u64) -> u64) -> Run {
        run_of([in_turn(3, 100, 64, |_, token| at_ms(token))])
    }

    #[test]
    fn whole_answers_and_clumps_are_told_apart() {
        assert_snapshot!(wording(&answers(|_| 690)) + &wording(&answers(|token| 200 + token / 16 * 160)));
        assert_eq!(codes(&answers(|token| 50 + token / 4 * 40)), NOTHING, "speculation is no buffer");
        assert_eq!(codes(&answers(|token| 9000 + token)), NOTHING, "nor is a long wait");
    }

    #[test]
    fn a_finished_answer_that_is_dripped_out_shows_in_its_ttft() {
        let step = |tokens: u32| in_turn(2, 100, tokens, |_, token| 50 + 10 * u64::from(tokens) + token);
        assert_snapshot!(wording(&run_of([16, 128].map(step))));
    }
}
