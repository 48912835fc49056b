//! `prefill-stall`: running streams pause for long while the engine reads a long prompt.

use crate::analysis::findings::prelude::*;
use crate::analysis::findings::remedy::settings;
use crate::analysis::findings::signals::injection::Injection;
use crate::data::experiment::Experiment;

#[distributed_slice(RULES)]
pub static RULE: Rule =
    Rule::of_load("prefill-stall", judge).tested_by(&[Experiment::Injection, Ladder]).harms(&[Gaps]);

/// vLLM's default. A pause for not much more than so many tokens is the price of batching.
const USUAL_PIECE: f64 = 2048.0;
/// On a slow device, even a usual piece is too large once it takes this long.
const INTOLERABLE_MS: f64 = 1500.0;

fn piece_tokens(injection: &Injection) -> f64 {
    f64::from(injection.tokens) * (injection.piece_ms / injection.wait_ms).min(1.0)
}

fn is_read_whole(injection: &Injection) -> bool {
    SLIGHT * NOTABLE * injection.engine_pause_ms >= injection.wait_ms
}

fn has_large_pieces(injection: &Injection) -> bool {
    piece_tokens(injection) > SLIGHT * NOTABLE * USUAL_PIECE
}

/// Whether the pause would be a finding, if it came again. One that has no bound matters sooner.
pub fn is_suspect(injection: &Injection) -> bool {
    let noticeable_ms = if is_read_whole(injection) { NOTICEABLE_MS / 2.0 } else { NOTICEABLE_MS };
    injection.is_long(
        injection.engine_pause_ms,
        if has_large_pieces(injection) { noticeable_ms } else { INTOLERABLE_MS },
    )
}

fn judge(scope: &Scope) -> Outcome {
    let all = Injection::longest(scope, |one| one.engine_pause_ms)?;
    let long @ Injection { tokens, engine_pause_ms: pause_ms, wait_ms, usual_gap_ms, .. } = all[0];
    let ([pause, wait, gap], piece) =
        ([pause_ms, wait_ms, usual_gap_ms].map(milliseconds), piece_tokens(&long));
    if !is_suspect(&long) {
        let seen = format!("streams paused for {pause} of the {wait} that a prompt of {tokens} tokens took");
        return if is_read_whole(&long) {
            Err(format!("{seen}, and a longer one may be read whole too").into())
        } else {
            passed(seen)
        };
    }
    all.get(1).ok_or("streams paused, but only one long prompt was read")?;
    let steps: Vec<&Step> = all.iter().map(|one| one.step).collect();
    rule_out_lag(&steps, |step| has_stalled(step, pause_ms))?;
    let how = if is_read_whole(&long) {
        "in one piece".into()
    } else {
        format!("in pieces of about {piece:.0} tokens")
    };
    let message = format!(
        "Running streams paused for {pause} when a prompt of {tokens} tokens arrived; their usual gap is {gap}. The \
         server reads a prompt {how}, and decodes nothing meanwhile."
    );
    // A piece costs what its tokens do, beside a usual step.
    let paused_ms = |tokens: f64| usual_gap_ms + (long.piece_ms - usual_gap_ms) * tokens / piece;
    let mut sizes =
        std::iter::successors(Some(USUAL_PIECE), |size| Some(size / 2.0).filter(|size| *size >= 1.0));
    let size = sizes.find(|size| paused_ms(*size) < NOTICEABLE_MS.max(GROSS * usual_gap_ms)).unwrap_or(1.0);
    let [vllm, sglang, llama, own] = [
        "--enable-chunked-prefill --max-num-batched-tokens",
        "--enable-mixed-chunk --chunked-prefill-size",
        "--batch-size",
        "--prefill-chunk",
    ]
    .map(|flag| format!("{flag} {size}"));
    let is_off = is_read_whole(&long);
    let vllm = if is_off { &vllm } else { vllm.trim_start_matches("--enable-chunked-prefill ") };
    let own = if is_off { own + ", without --no-chunked-prefill" } else { own };
    let all = [
        (Vllm, vllm),
        (Sglang, &sglang),
        (LlamaCpp, &llama),
        (TensorrtLlm, "enable_chunked_context and max_num_tokens"),
        (Llmbench, &own),
    ];
    let advice = format!(
        "Have prompts read in pieces of {size} tokens, in the same steps as the streams{}. The pause then goes from \
         {pause} to about {}.",
        settings(scope, &all),
        milliseconds(paused_ms(size))
    );
    let evidence = json!({"prompt_tokens": tokens, "pause_ms": pause_ms, "piece_tokens": piece.round(),
                          "remedy": {"settings": {"token_budget": size.to_string()}, "pause_ms": [pause_ms, paused_ms(size)]}});
    let finding =
        Finding::new(message, advice, evidence, &steps).only_a_note_if(!is_off && !has_large_pieces(&long));
    Ok(finding.costing(1.0 - paused_ms(size) / pause_ms, "the longest gap"))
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
        insta::assert_snapshot!(wording(&injected(32_000)) + &wording(&injected(8000)));
        assert_eq!(codes(&injected(2000)), [""; 0]);
    }
}
