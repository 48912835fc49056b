//! How far the server fell short of the work that it was asked for. `analysis::judge` decides what that means.

use std::collections::HashSet;

use super::cross_check::{CountCheck, MOST_BYTES_A_TOKEN};
use crate::data::plan::{StepPlan, TargetPlan, TokenSource};
use crate::data::record::Record;
use crate::data::units::to_seconds;

/// A prompt of random words is built to its length, and one that is counted at under this share of it was cut.
const WHOLE_PROMPT: f64 = 0.75;
/// The same for natural text, whose tokens a word vary.
const WHOLE_PASSAGE: f64 = 0.6;
/// To say how long a text was whose length nothing but the server knows.
const USUAL_BYTES_A_TOKEN: f64 = 4.5;
/// A server may leave its chat template out of the count.
const TEMPLATE_TOKENS: f64 = 32.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Shortfall {
    pub prompts: Tokens,
    pub answers: Tokens,
    /// What users waited after a refusal or a repeated failure, added up. One stray error keeps nobody out.
    pub kept_out_s: f64,
}

/// Of the requests for which both are known.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tokens {
    pub requests: u64,
    pub asked: f64,
    pub missing: f64,
}

impl Tokens {
    fn add(&mut self, asked: f64, missing: f64) {
        *self =
            Self { requests: self.requests + 1, asked: self.asked + asked, missing: self.missing + missing };
    }
}

#[derive(Debug, Default)]
pub struct ShortfallAccumulator {
    pub sums: Shortfall,
    whole_prompt: f64,
    /// `--extra-body` has not replaced them.
    knows_prompt: bool,
    knows_limit: bool,
    /// Answers may not end by themselves.
    holds_length: bool,
    /// The users whose last request failed.
    failing: HashSet<u32>,
}

impl ShortfallAccumulator {
    pub fn new(step: &StepPlan, target: Option<&TargetPlan>) -> Self {
        let check = CountCheck::new(target, &step.workload);
        Self {
            whole_prompt: if step.workload.corpus.is_some() { WHOLE_PASSAGE } else { WHOLE_PROMPT },
            knows_prompt: !check.prompt_is_replaced,
            knows_limit: !check.limit_is_replaced,
            holds_length: target.is_some_and(|target| target.dialect.holds_length()),
            ..Self::default()
        }
    }

    pub fn add(&mut self, record: &Record, step: &StepPlan) {
        if record.is_failed() {
            if !self.failing.insert(record.user) || record.is_refused() {
                self.sums.kept_out_s += to_seconds(record.backoff_us);
            }
            return;
        }
        self.failing.remove(&record.user);
        if record.is_ok() {
            self.add_prompt(record);
            // Tool calls and JSON are meant to end by themselves.
            let is_free = step.workload.of_class(record.class.as_deref()).constraints.is_none();
            self.add_answer(record, self.holds_length && is_free);
        }
    }

    fn add_prompt(&mut self, record: &Record) {
        let counted = record.input_tokens.filter(|_| record.input_source == Some(TokenSource::Server));
        let Some(counted) = counted.filter(|_| self.knows_prompt).map(f64::from) else { return };
        // A server that does not say what it had cached may have left that out of the count.
        let shared = if record.cached_tokens.is_some() { 0.0 } else { f64::from(record.shared_tokens) };
        let (asked, least) =
            match (record.asked_input_tokens.map(f64::from), record.prompt_bytes.map(f64::from)) {
                (Some(asked), _) => (asked, (asked - shared) * self.whole_prompt),
                (None, Some(bytes)) => (bytes / USUAL_BYTES_A_TOKEN, bytes / MOST_BYTES_A_TOKEN - shared),
                (None, None) => return,
            };
        let is_cut = counted < least.min(asked - shared - TEMPLATE_TOKENS);
        self.sums.prompts.add(asked, if is_cut { asked - counted } else { 0.0 });
    }

    fn add_answer(&mut self, record: &Record, holds_length: bool) {
        let Some(made) = record.output_tokens.filter(|_| self.knows_limit) else { return };
        let is_cut = match record.output_source {
            // A limit that ends an answer before ours is the server's own.
            Some(TokenSource::Server) => holds_length || record.is_at_limit(),
            // Where our own count is low but the server says that it reached the limit, the server is right.
            Some(TokenSource::Tokenizer) => holds_length && !record.is_at_limit(),
            Some(TokenSource::Chunks) | None => return,
        };
        let asked = record.asked_output_tokens;
        self.sums.answers.add(asked.into(), if is_cut { asked.saturating_sub(made).into() } else { 0.0 });
    }
}
