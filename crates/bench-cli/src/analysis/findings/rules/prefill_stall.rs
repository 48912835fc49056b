//! `prefill-stall`: running streams pause for long while the engine reads a long prompt.

use crate::analysis::findings::prelude::*;

rule!("prefill-stall", EachLoad(judge), experiments: &[Experiment::Injection, Ladder], harms: &[Gaps]);

/// vLLM's default. A pause for not much more than so many tokens is the price of batching.
const USUAL_PIECE: u32 = 2048;
/// On a slow device, even a usual piece is too large once it takes this long.
const INTOLERABLE_MS: f64 = 1500.0;

fn is_read_whole(injection: &Injection) -> bool {
    SLIGHT * NOTABLE * injection.engine_pause_ms >= injection.wait_ms
}

fn has_large_pieces(injection: &Injection) -> bool {
    injection.piece_tokens > SLIGHT * NOTABLE * f64::from(USUAL_PIECE)
}

/// Whether the pause would be a finding, if it came again. One that has no bound matters sooner.
pub fn is_suspect(one: &Injection) -> bool {
    let noticeable_ms = if is_read_whole(one) { NOTICEABLE_MS / 2.0 } else { NOTICEABLE_MS };
    one.is_long(one.engine_pause_ms, if has_large_pieces(one) { noticeable_ms } else { INTOLERABLE_MS })
}

fn judge(scope: &Scope) -> Outcome {
    let all = Injection::longest(scope, |one| one.engine_pause_ms)?;
    let long @ &Injection { tokens, engine_pause_ms: pause_ms, wait_ms, usual_gap_ms, .. } = &all[0];
    let [pause, wait, gap] = [pause_ms, wait_ms, usual_gap_ms].map(milliseconds);
    let (piece, is_whole, steps) = (long.piece_tokens, is_read_whole(long), all.each(|one| Some(one.step)));
    if !is_suspect(long) {
        let seen = format!("streams paused for {pause} of the {wait} that a prompt of {tokens} tokens took");
        require!(!is_whole, "{seen}, and a longer one may be read whole too");
        pass!("{seen}");
    }
    require!(all.len() > 1, "streams paused, but only one long prompt was read");
    rule_out_lag(&steps, |step| has_stalled(step, pause_ms))?;
    let how = if is_whole { "in one piece".into() } else { format!("in pieces of about {piece:.0} tokens") };
    let message = format!(
        "Running streams paused for {pause} when a prompt of {tokens} tokens arrived; their usual gap is {gap}. The \
         server reads a prompt {how}, and decodes nothing meanwhile."
    );
    // A piece costs what its tokens do, beside a usual step.
    let paused_ms = |size: u32| usual_gap_ms + long.reading_ms * f64::from(size) / f64::from(tokens);
    let mut sizes = (0..=USUAL_PIECE.ilog2()).map(|halvings| USUAL_PIECE >> halvings);
    let size = sizes.find(|size| paused_ms(*size) < NOTICEABLE_MS.max(GROSS * usual_gap_ms)).unwrap_or(1);
    let (flags, shorter) = (chunking(scope, size, is_whole), milliseconds(paused_ms(size)));
    let advice = format!(
        "Have prompts read in pieces of {size} tokens, in the same steps as the streams{flags}. The pause then goes \
         from {pause} to about {shorter}."
    );
    let evidence = json!({"prompt_tokens": tokens, "pause_ms": pause_ms, "piece_tokens": piece.round(),
                          "remedy": {"settings": {"token_budget": size.to_string()}, "pause_ms": [pause_ms, paused_ms(size)]}});
    let (finding, cost) = (Finding::new(message, advice, evidence, &steps), 1.0 - paused_ms(size) / pause_ms);
    Ok(finding.only_a_note_if(!is_whole && !has_large_pieces(long)).costing(cost, "the longest gap"))
}

fn chunking(scope: &Scope, size: u32, is_off: bool) -> String {
    let (vllm, own) =
        if is_off { ("--enable-chunked-prefill ", ", without --no-chunked-prefill") } else { ("", "") };
    let all = [
        (Vllm, &*format!("{vllm}--max-num-batched-tokens {size}")),
        (Sglang, &format!("--enable-mixed-chunk --chunked-prefill-size {size}")),
        (LlamaCpp, &format!("--batch-size {size}")),
        (TensorrtLlm, "enable_chunked_context and max_num_tokens"),
        (Llmbench, &format!("--prefill-chunk {size}{own}")),
    ];
    settings(scope, &all)
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    /// A prompt costs 0.1 ms a token, and is read in pieces of `piece` tokens between a stream's steps of 10 ms.
    fn injected(piece: u64) -> Run {
        let step = |tokens: u64| {
            let (pieces, each_ms) = (tokens.div_ceil(piece), piece.min(tokens) / 10);
            let stream = (1..40_u64).map(|token| 10 * token + token.saturating_sub(10).min(pieces) * each_ms);
            let first = 100 + pieces * (10 + each_ms);
            (closed(2, 32, 2), vec![request(0, 32, stream), request(101, tokens as u32, [first, first + 10])])
        };
        Run::of([16_000, 4000, 16_000].map(step).into())
    }

    #[test]
    fn a_whole_prompt_or_a_large_piece_is_a_stall_and_the_usual_piece_is_not() {
        assert_snapshot!(wording(&injected(32_000)) + &wording(&injected(8000)));
        assert_eq!(codes(&injected(2000)), NOTHING);
    }
}
