//! Learns from two probes how words become tokens, and roughly how fast the server is.

use super::dialect::SHORT_PROBE_WORDS;
use super::probe::Prober;
use crate::data::costs::Costs;
use crate::data::plan::Calibration;
use crate::data::record::{FaultKind, Record};
use crate::data::units::to_ms;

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
    prober.endpoint.plan.calibration = fit(short, long, words);
    prober.endpoint.costs = costs(short, long, words);
}

fn fit(short: &Record, long: &Record, long_words: usize) -> Calibration {
    let uncalibrated = Calibration { source: long.input_source, ..Calibration::default() };
    let Some((few, many)) = short.input_tokens.zip(long.input_tokens) else { return uncalibrated };
    let tokens_per_word = (f64::from(many) - f64::from(few)) / (long_words - SHORT_PROBE_WORDS) as f64;
    // No tokenizer is outside this range: the server reports a constant, or cut the prompt.
    if !(0.5..=16.0).contains(&tokens_per_word) {
        return uncalibrated;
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
