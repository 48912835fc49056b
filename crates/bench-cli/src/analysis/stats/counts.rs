//! Holds the server's token counts against the limit that was sent, the chunks that came, and each other.

use serde_json::Value;

use crate::data::plan::{TargetPlan, TokenSource};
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
/// Some APIs take no lower limit, and are sent this one instead.
const LOWEST_LIMIT: f64 = 16.0;
/// Ordinary text has four or five.
const FEWEST_CHARS_A_TOKEN: f64 = 3.0;

#[derive(Debug, Default)]
pub struct CountCheck {
    limit_is_replaced: bool,
    pub implausible: u64,
    /// The first contradiction, in words.
    pub example: Option<String>,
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
    pub fn new(target: Option<&TargetPlan>) -> Self {
        Self {
            limit_is_replaced: target.and_then(|target| target.extra_body.as_ref()).is_some_and(sets_a_limit),
            ..Self::default()
        }
    }

    pub fn add(&mut self, record: &Record) {
        if let Some(contradiction) = self.contradiction(record) {
            self.implausible += 1;
            self.example.get_or_insert(contradiction);
        }
    }

    fn contradiction(&self, record: &Record) -> Option<String> {
        // A transcript has no limit.
        let is_counted = record.is_ok()
            && record.asked_output_tokens > 0
            && record.output_source == Some(TokenSource::Server);
        let (tokens, reasoning) =
            (record.output_tokens.filter(|_| is_counted)?, record.reasoning_tokens.unwrap_or(0));
        let (limit, chunks) = (f64::from(record.asked_output_tokens), record.chunks_us.len() as f64);
        // Some APIs leave reasoning outside the limit.
        let each =
            f64::from(tokens.saturating_sub(reasoning)) / f64::from(record.choices.unwrap_or(1).max(1));
        // A server that overlooks the limit counts truly. Its chunks run past the limit too, or are too few to
        // tell while the answer ends by itself and its text could hold the count.
        let ended_by_itself = record.finish_reason.as_deref().is_some_and(|reason| reason != "length");
        let overran = chunks > with_slack(limit)
            || (ended_by_itself
                && record.output_chars as f64 >= FEWEST_CHARS_A_TOKEN * each
                && with_slack(chunks) < limit);
        if each > with_slack(limit).max(LOWEST_LIMIT) && !overran && !self.limit_is_replaced {
            Some(format!("{tokens} output tokens under a limit of {limit}"))
        } else if chunks > with_slack(tokens.into()) {
            Some(format!("{tokens} output tokens in {chunks} chunks"))
        } else if reasoning > tokens {
            Some(format!("{reasoning} reasoning tokens among {tokens} output tokens"))
        } else {
            let (cached, input) =
                record.cached_tokens.zip(record.input_tokens).filter(|(cached, input)| cached > input)?;
            Some(format!("{cached} cached tokens in a prompt of {input}"))
        }
    }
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
            CountCheck::default().contradiction(&record).is_some()
        };
        assert_eq!([is_implausible(250), is_implausible(500)], [true, false]);
    }
}
