//! Learns from two probes how words become tokens, and roughly how fast the server is.

use super::dialect::SHORT_PROBE_WORDS;
use super::probe::Prober;
use crate::data::costs::Costs;
use crate::data::plan::{Calibration, TokenSource};
use crate::data::record::{FaultKind, Record};
use crate::data::units::to_ms;
use crate::load::endpoint::Endpoint;

/// A common word is a token in nearly every vocabulary, under three in the smallest, and five or six characters.
const MOST_TOKENS_A_COMMON_WORD: f64 = 3.5;
/// Two vocabularies differ by less than this on the same text.
const MOST_OVER_THE_TOKENIZER: f64 = 1.6;
/// Ordinary tokens have four or five.
const MOST_CHARS_OF_A_SMALL_TOKEN: f64 = 2.5;

/// `short` is the record of a probe of `SHORT_PROBE_WORDS`.
pub async fn calibrate(prober: &mut Prober, short: &Record, longest_prompt: u32) {
    const FEWEST_WORDS: usize = 3 * SHORT_PROBE_WORDS;
    let mut words = (longest_prompt as usize).clamp(FEWEST_WORDS, prober.endpoint.words.len());
    let mut timed_out = false;
    let long = loop {
        match prober.ask(words).await {
            Ok(record) => break Some(record),
            // One may be bad luck, or too long a prompt. More would keep the user waiting.
            Err(fault) if fault.kind == FaultKind::Timeout && std::mem::replace(&mut timed_out, true) => {
                break None;
            }
            // With several tokens a word, the probe may not have fitted the context.
            Err(_) if words / 3 >= FEWEST_WORDS => words /= 3,
            Err(_) => break None,
        }
    };
    let long = long.as_ref().unwrap_or(short);
    let fitted = fit(short, long, words);
    let is_miscounted = fitted.source == Some(TokenSource::Server)
        && most_tokens_a_word(&prober.endpoint, long).is_some_and(|most| fitted.tokens_per_word > most);
    prober.endpoint.plan.calibration = if is_miscounted {
        // Prompts that were sized by such a count would be a fraction of the length asked for.
        let implausible_tokens_per_word = Some(fitted.tokens_per_word);
        Calibration { source: fitted.source, implausible_tokens_per_word, ..Calibration::default() }
    } else {
        fitted
    };
    prober.endpoint.costs = costs(short, long, words);
}

/// `None` where nothing but the server can tell: for a corpus, or a model that writes a character or two at a time.
fn most_tokens_a_word(endpoint: &Endpoint, probe: &Record) -> Option<f64> {
    let answer_tokens = probe.output_tokens.unwrap_or(0).min(probe.asked_output_tokens);
    if (probe.output_chars as f64) < MOST_CHARS_OF_A_SMALL_TOKEN * f64::from(answer_tokens) {
        return None;
    }
    let words = endpoint.words.len();
    let by_tokenizer = endpoint.tokenizer.as_ref().and_then(|tokenizer| {
        let tokens = tokenizer.count(&endpoint.words.sample(words, &mut rand::rng()))?;
        Some(MOST_OVER_THE_TOKENIZER * f64::from(tokens) / words as f64)
    });
    by_tokenizer.or(endpoint.words.are_common().then_some(MOST_TOKENS_A_COMMON_WORD))
}

fn fit(short: &Record, long: &Record, long_words: usize) -> Calibration {
    let uncalibrated = Calibration { source: long.input_source, ..Calibration::default() };
    let Some((few, many)) = short.input_tokens.zip(long.input_tokens) else { return uncalibrated };
    let tokens_per_word = (f64::from(many) - f64::from(few)) / (long_words - SHORT_PROBE_WORDS) as f64;
    // No tokenizer is outside this range: the server reports a constant, or cut the prompt.
    if !(0.5..=16.0).contains(&tokens_per_word) {
        // A count that grew at all is no constant, and the short probe still shows the template.
        let overhead = if many > few { (f64::from(few) - SHORT_PROBE_WORDS as f64).max(0.0) } else { 0.0 };
        return Calibration { overhead, ..uncalibrated };
    }
    let overhead = (f64::from(few) - tokens_per_word * SHORT_PROBE_WORDS as f64).max(0.0);
    Calibration { overhead, tokens_per_word, ..uncalibrated }
}

fn costs(short: &Record, long: &Record, long_words: usize) -> Costs {
    let first_output =
        |record: &Record| to_ms(record.chunks_us.first().unwrap_or(&record.end_us) - record.start_us);
    let long_tokens = long.input_tokens.map_or(long_words as f64, f64::from).max(1.0);
    let short_tokens = short.input_tokens.map_or(SHORT_PROBE_WORDS as f64, f64::from);
    // The first probe may have met a cold server, so only the lesser wait is taken for a short prompt's.
    let short_ms = first_output(short).min(first_output(long));
    let prefill_ms = (first_output(long) - short_ms) / (long_tokens - short_tokens).max(1.0);
    let step_ms = long.tpot().unwrap_or(0.0) / 1e3;
    Costs::of_one_user((short_ms - prefill_ms * short_tokens - step_ms).max(0.0), prefill_ms, step_ms)
}
