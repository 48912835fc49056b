//! Holds one reply's token counts against the text and the limit that were sent, the chunks that came, and each other.

use serde_json::Value;

use super::disagreement::{Disagreement, Subject};
use crate::data::plan::{Calibration, TargetPlan, TokenSource, Workload};
use crate::data::record::Record;

/// The names under which `--extra-body` can replace the output limit.
const LIMIT_FIELDS: [&str; 6] = [
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
    "num_predict",
];
/// The same for the prompt, or what stands before it.
const PROMPT_FIELDS: [&str; 7] = ["prompt", "messages", "input", "inputs", "text_input", "system", "tools"];
/// Some APIs take no lower limit, and are sent this one instead.
const LOWEST_LIMIT: f64 = 16.0;
/// Ordinary text has four or five.
const FEWEST_CHARS_A_TOKEN: f64 = 3.0;
/// The longest in any vocabulary are runs of spaces or dashes, which a model may well repeat.
const MOST_CHARS_A_TOKEN: f64 = 256.0;
/// One for each byte of a character.
const MOST_TOKENS_A_CHAR: f64 = 4.0;
/// A token holds at least a byte, and a template adds a few for each message.
const MOST_TOKENS_A_BYTE: f64 = 2.0;
/// Over a whole prompt, even of indented code.
pub const MOST_BYTES_A_TOKEN: f64 = 16.0;
/// No server cuts a prompt to less, so a smaller count of a long one is no truncation.
const SMALLEST_CONTEXT: f64 = 64.0;
/// Random words that were sized by the server's own count come within a few percent of it.
const MOST_OVER_THE_LENGTH_ASKED: f64 = 1.5;
const SAME_LENGTH: f64 = 0.1;
/// Covers special tokens, and the spread of a few words' lengths.
const SPARE_TOKENS: f64 = 64.0;

#[derive(Debug, Default)]
pub struct CountCheck {
    pub limit_is_replaced: bool,
    pub prompt_is_replaced: bool,
    pub calibration: Calibration,
    /// A corpus's lengths are right only on average.
    lengths_are_exact: bool,
}

/// Speculative decoding overshoots a limit by a few tokens, and a split character adds a chunk.
fn with_slack(count: f64) -> f64 {
    count * 1.05 + 4.0
}

fn sets_a_limit(body: &Value) -> bool {
    let mut fields = body.as_object().into_iter().flatten();
    fields.any(|(name, value)| LIMIT_FIELDS.contains(&name.as_str()) || sets_a_limit(value))
}

impl CountCheck {
    pub fn new(target: Option<&TargetPlan>, workload: &Workload) -> Self {
        let of_classes =
            target.into_iter().flat_map(|target| target.classes.values()).map(|own| &own.extra_body);
        let bodies = target.map(|target| &target.extra_body).into_iter().chain(of_classes).flatten();
        Self {
            limit_is_replaced: bodies.clone().any(sets_a_limit),
            prompt_is_replaced: bodies
                .clone()
                .any(|body| PROMPT_FIELDS.iter().any(|field| body.get(field).is_some())),
            calibration: target.map(|target| target.calibration).unwrap_or_default(),
            lengths_are_exact: workload.corpus.is_none(),
        }
    }

    pub fn disagreements(&self, record: &Record) -> impl Iterator<Item = Disagreement> + use<> {
        // Prompts that cannot be sized are another load than was asked for, and a batch's throughput is its prompts'.
        let input_matters = self.calibration.implausible_tokens_per_word.is_some() || record.inputs.is_some();
        let of = |about, bars_a_pass, contradiction: fn(&Self, &Record) -> Option<String>| {
            let seen = record.is_ok().then(|| contradiction(self, record))??;
            Some(Disagreement { about, seen, requests: Some(1), bars_a_pass })
        };
        [
            of(Subject::OutputTokens, true, Self::of_output),
            of(Subject::InputTokens, input_matters, Self::of_input),
            of(Subject::CacheHits, true, |_, record| of_cached(record)),
        ]
        .into_iter()
        .flatten()
    }

    fn of_output(&self, record: &Record) -> Option<String> {
        let tokens = record.output_tokens.filter(|_| record.output_source == Some(TokenSource::Server))?;
        let (reasoning, chars) = (record.reasoning_tokens.unwrap_or(0), record.output_chars as f64);
        let (limit, chunks) = (f64::from(record.asked_output_tokens), record.chunks_us.len() as f64);
        // Some APIs leave reasoning outside the limit.
        let each =
            f64::from(tokens.saturating_sub(reasoning)) / f64::from(record.choices.unwrap_or(1).max(1));
        // A server that overlooks the limit counts truly. Its chunks run past the limit too, or are too few to
        // tell while the answer ends by itself and its text could hold the count.
        let ended_by_itself = record.finish_reason.as_deref().is_some_and(|reason| reason != "length");
        let overran = chunks > with_slack(limit)
            || (ended_by_itself && chars >= FEWEST_CHARS_A_TOKEN * each && with_slack(chunks) < limit);
        // A transcript has no limit, and no tokens without text but a few for its times.
        let is_transcript = record.asked_output_tokens == 0;
        if chars > MOST_CHARS_A_TOKEN * f64::from(tokens)
            || (is_transcript && each > MOST_TOKENS_A_CHAR * chars + SPARE_TOKENS)
        {
            Some(format!("{tokens} output tokens for {chars} characters"))
        } else if is_transcript {
            None
        } else if each > with_slack(limit).max(LOWEST_LIMIT) && !overran && !self.limit_is_replaced {
            Some(format!("{tokens} output tokens under a limit of {limit}"))
        } else if chunks > with_slack(tokens.into()) {
            Some(format!("{tokens} output tokens in {chunks} chunks"))
        } else {
            (reasoning > tokens).then(|| format!("{reasoning} reasoning tokens among {tokens} output tokens"))
        }
    }

    fn of_input(&self, record: &Record) -> Option<String> {
        let is_counted = [record.input_source, self.calibration.source] == [Some(TokenSource::Server); 2];
        let tokens = f64::from(record.input_tokens.filter(|_| is_counted)?);
        if let Some(each) = self.calibration.implausible_tokens_per_word {
            return Some(format!("{tokens} input tokens, at {each:.1} for a word that is about one"));
        }
        let bytes = f64::from(record.prompt_bytes.filter(|_| !self.prompt_is_replaced)?);
        let inputs = f64::from(record.inputs.unwrap_or(1).max(1));
        let templates = self.calibration.overhead * inputs;
        if tokens > MOST_TOKENS_A_BYTE * (bytes + templates) + SPARE_TOKENS
            || (tokens < SMALLEST_CONTEXT && bytes > MOST_BYTES_A_TOKEN * (tokens + SMALLEST_CONTEXT))
        {
            return Some(format!("{tokens} input tokens for {bytes} bytes of text"));
        }
        // Another model of a mix has a template of its own.
        let is_sized = self.lengths_are_exact && record.turn == 0 && record.model.is_none();
        let asked = f64::from(record.asked_input_tokens.filter(|_| is_sized)?).max(templates);
        // A server that leaves its hits out of the count may not tell them at all.
        let cached = f64::from(record.cached_tokens.unwrap_or(record.shared_tokens));
        let near = SAME_LENGTH * asked;
        if tokens > MOST_OVER_THE_LENGTH_ASKED * asked + SPARE_TOKENS {
            Some(format!("{tokens} input tokens for a prompt of {asked:.0}"))
        } else if asked - tokens <= near.max(SPARE_TOKENS) {
            None
        } else if (tokens + cached - asked).abs() <= near {
            Some(format!(
                "{tokens} input tokens for a prompt of {asked:.0}, which leaves out the {cached} cached"
            ))
        } else {
            (inputs > 1.0 && tokens <= (asked + near) / inputs)
                .then(|| format!("{tokens} input tokens for {inputs} texts of {asked:.0} together"))
        }
    }
}

fn of_cached(record: &Record) -> Option<String> {
    let (cached, input) = record.cached_tokens.zip(record.input_tokens)?;
    (cached > input).then(|| format!("{cached} cached tokens in a prompt of {input}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_past_the_limit_is_true_only_if_the_text_could_hold_it() {
        let is_implausible = |output_chars| {
            let stopped =
                Record { finish_reason: Some("stop".into()), output_chars, ..Record::streamed_at(0, 1..=50) };
            let record = Record { asked_output_tokens: 80, output_tokens: Some(100), ..stopped };
            CountCheck::default().of_output(&record).is_some()
        };
        assert_eq!([is_implausible(250), is_implausible(500)], [true, false]);
    }

    #[test]
    fn a_transcripts_count_fits_its_text() {
        let is_implausible = |tokens, output_chars| {
            let record = Record { asked_output_tokens: 0, output_chars, ..Record::streamed_at(0, [9]) };
            CountCheck::default().of_output(&Record { output_tokens: Some(tokens), ..record }).is_some()
        };
        assert_eq!(
            [(30, 120), (3000, 120), (1, 1200)].map(|(a, b)| is_implausible(a, b)),
            [false, true, true]
        );
    }

    #[test]
    fn a_prompt_that_was_cut_short_is_counted_truly() {
        let calibration = Calibration { source: Some(TokenSource::Server), ..Calibration::default() };
        let record = Record {
            asked_input_tokens: Some(30_000),
            prompt_bytes: Some(170_000),
            input_tokens: Some(512),
            input_source: calibration.source,
            ..Record::streamed_at(0, [9])
        };
        let check = CountCheck { calibration, lengths_are_exact: true, ..CountCheck::default() };
        assert_eq!(check.of_input(&record), None);
    }
}
