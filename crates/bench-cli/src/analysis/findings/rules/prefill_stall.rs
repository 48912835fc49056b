//! `prefill-stall`: running streams pause for long while the engine reads a long prompt.

use serde_json::json;

use crate::analysis::findings::advice::settings;
use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, numbers, stall_explains};
use crate::analysis::findings::signals::clumps::clumps;
use crate::analysis::findings::signals::injection::{Injection, Injections, quietest};
use crate::analysis::stats::Step;
use crate::data::experiment::Experiment;
use crate::data::server_notes::Software::*;
use crate::data::text::milliseconds;

/// vLLM's default is 2,048 tokens a step. A pause for no more than about that is the price of batching.
const USUAL_PIECE: f64 = 2800.0;
/// A reader notices a pause from about here, and sooner if it has no bound, because prompts are read whole.
const NOTICEABLE_MS: f64 = 400.0;
const NOTICEABLE_UNBOUNDED_MS: f64 = 200.0;
/// On a slow device, even a usual piece is too large once it takes this long.
const INTOLERABLE_MS: f64 = 1500.0;
/// A prompt whose pause was this share of its wait was read in one piece.
const WHOLE: f64 = 0.75;

fn piece_tokens(injection: &Injection) -> f64 {
    f64::from(injection.tokens) * (injection.piece_ms / injection.wait_ms).min(1.0)
}

/// Whether the pause would be a finding, if it came again.
pub fn is_suspect(injection: &Injection) -> bool {
    let pause_ms = injection.engine_pause_ms;
    let least_ms = match piece_tokens(injection) > USUAL_PIECE {
        true if pause_ms >= WHOLE * injection.wait_ms => NOTICEABLE_UNBOUNDED_MS,
        true => NOTICEABLE_MS,
        false => INTOLERABLE_MS,
    };
    pause_ms >= least_ms.max(4.0 * injection.usual_gap_ms)
}

pub fn judge(scope: &Scope) -> Outcome {
    let mut steps = scope.of_any(&[Experiment::Injection, Experiment::GivenLoad]);
    // A buffer joins many short pauses into one.
    steps.retain(|step| clumps(step).is_none());
    let pause_ms = |one: &Injection| one.engine_pause_ms;
    let Some((all, long)) =
        Injections::of(&steps).and_then(|all| quietest(&all.long, pause_ms).map(|long| (all, long)))
    else {
        return Outcome::unknown("no long prompt was read while another stream could be seen running");
    };
    let (pause, wait) = (milliseconds(long.engine_pause_ms), milliseconds(long.wait_ms));
    if !is_suspect(&long) {
        return Outcome::Passed(format!(
            "streams paused for {pause} of the {wait} that a prompt of {} tokens took",
            long.tokens
        ));
    }
    if all.long.len() < 2 {
        return Outcome::unknown("streams paused, but only one long prompt was read");
    }
    let short = quietest(&all.short, pause_ms);
    let is_whole = long.engine_pause_ms >= WHOLE * long.wait_ms;
    let how = if is_whole {
        "in one piece".into()
    } else {
        format!("in pieces of about {:.0} tokens", piece_tokens(&long))
    };
    let shorter = short.map_or(String::new(), |short| {
        format!(", and for {} with one of {}", milliseconds(short.engine_pause_ms), short.tokens)
    });
    let steps: Vec<&Step> = all.long.iter().map(|one| one.step).collect();
    let finding = Details {
        severity: if is_whole || piece_tokens(&long) > USUAL_PIECE {
            Severity::Warning
        } else {
            Severity::Info
        },
        message: format!(
            "Running streams paused for {pause} when a prompt of {} tokens arrived{shorter}; their usual gap is {}. \
             The server reads a prompt {how}, and decodes nothing meanwhile.",
            long.tokens,
            milliseconds(long.usual_gap_ms)
        ),
        evidence: json!({
            "prompt_tokens": [short.map(|short| short.tokens), long.tokens],
            "pause_ms": [short.map(|short| short.engine_pause_ms), long.engine_pause_ms],
            "piece_tokens": piece_tokens(&long).round(),
            "health_check_ms": long.health_check_ms,
        }),
        advice: format!(
            "Have prompts read in smaller pieces{}.",
            settings(
                scope,
                &[
                    (
                        Vllm,
                        if is_whole {
                            "a lower --max-num-batched-tokens, and no --no-enable-chunked-prefill"
                        } else {
                            "a lower --max-num-batched-tokens"
                        }
                    ),
                    (Sglang, "a lower --chunked-prefill-size"),
                    (LlamaCpp, "a lower --batch-size"),
                    (TensorrtLlm, if is_whole { "enable_chunked_context" } else { "a lower max_num_tokens" }),
                    (
                        Llmbench,
                        if is_whole { "leave out --no-chunked-prefill" } else { "a lower --prefill-chunk" }
                    ),
                ]
            )
        ),
        steps: numbers(&steps),
    };
    let share = 1.0 - long.usual_gap_ms / long.engine_pause_ms;
    Outcome::found_unless(
        stall_explains(&steps, long.engine_pause_ms),
        finding.costing(share, "the longest gap"),
    )
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, request, wording};
    use crate::analysis::run::Run;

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
