//! What a continuously batching server's work costs. The preflight guesses it from two probes, and
//! `analysis::model` fits it to a run.

use std::ops::{Add, AddAssign, Index, IndexMut, Mul, Sub};

/// A kind of work that has a price of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    Step,
    /// A request in a step.
    Request,
    /// The square root of a step's requests: a mixture of experts reads fewer new experts with each one.
    RootOfBatch,
    /// A step with more requests than the bend, where another kernel or no recorded graph takes over.
    StepPastBend,
    RequestPastBend,
    /// A token in the context of a step's request.
    KvToken,
    /// Minus the square of a step's KV tokens: more of them are read with more of the card at once.
    KvSaturation,
    /// A request in a step whose answer is held to a grammar.
    GrammarRequest,
    /// A step with prompt tokens, which runs without a recorded graph.
    PromptStep,
    /// Such a step that also has streams, where those take a pass of their own.
    MixedStep,
    PromptToken,
    /// The square of a step's prompt tokens.
    PromptTokensSquared,
    /// A prompt token and an earlier one that it attends to.
    AttendedPair,
    Prompt,
    /// A prompt with images or sound to encode.
    MediaPrompt,
    /// A token that comes back from the cache's slower tier.
    LoadedToken,
    /// The way to the scheduler and back, which holds up no other request.
    RoundTrip,
    /// A prompt token on that way, where it is uploaded and tokenized.
    SentToken,
}

const TERMS: usize = Term::SentToken as usize + 1;

/// What the requests of a load have besides text.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Extras {
    pub has_media: bool,
    pub has_grammar: bool,
}

/// A number for each term: how much was done, or what one of it costs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work([f64; TERMS]);

impl Work {
    pub const fn of(amounts: &[(Term, f64)]) -> Self {
        let (mut work, mut place) = ([0.0; TERMS], 0);
        while place < amounts.len() {
            work[amounts[place].0 as usize] = amounts[place].1;
            place += 1;
        }
        Self(work)
    }

    /// One step without its prompt tokens.
    pub fn step(requests: f64, kv_tokens: f64, bend: Option<f64>) -> Self {
        let past_bend = bend.map_or(0.0, |bend| (requests - bend).max(0.0));
        Self::of(&[
            (Term::Step, 1.0),
            (Term::Request, requests),
            (Term::RootOfBatch, requests.sqrt()),
            (Term::StepPastBend, past_bend.min(1.0)),
            (Term::RequestPastBend, past_bend),
            (Term::KvToken, kv_tokens),
            (Term::KvSaturation, -kv_tokens * kv_tokens),
        ])
    }

    /// What it adds that so many prompt tokens are spread evenly over so many steps.
    pub fn prompt_steps(steps: f64, tokens: f64, with_streams: bool) -> Self {
        let mixed = if with_streams { steps } else { 0.0 };
        Self::of(&[
            (Term::PromptStep, steps),
            (Term::MixedStep, mixed),
            (Term::PromptTokensSquared, tokens * tokens / steps),
        ])
    }

    pub fn with_extras(mut self, extras: Extras) -> Self {
        self[Term::MediaPrompt] = if extras.has_media { self[Term::Prompt] } else { 0.0 };
        self[Term::GrammarRequest] = if extras.has_grammar { self[Term::Request] } else { 0.0 };
        self
    }

    /// The part of a prompt of `length` tokens that lies between two places in it.
    pub fn prefill(from: f64, to: f64, length: f64) -> Self {
        Self::of(&[
            (Term::PromptToken, to - from),
            (Term::AttendedPair, (to - from) * (from + to) / 2.0),
            (Term::Prompt, f64::from(to >= length)),
        ])
    }

    pub fn round_trip(prompt_tokens: f64) -> Self {
        Self::of(&[(Term::RoundTrip, 1.0), (Term::SentToken, prompt_tokens)])
    }

    pub fn prefill_alone(self) -> Self {
        use Term::*;
        let terms = [
            PromptStep,
            MixedStep,
            PromptToken,
            PromptTokensSquared,
            AttendedPair,
            Prompt,
            MediaPrompt,
            LoadedToken,
        ];
        Self::of(&terms.map(|term| (term, self[term])))
    }
}

impl Index<Term> for Work {
    type Output = f64;

    fn index(&self, term: Term) -> &f64 {
        &self.0[term as usize]
    }
}

impl IndexMut<Term> for Work {
    fn index_mut(&mut self, term: Term) -> &mut f64 {
        &mut self.0[term as usize]
    }
}

// Plain loops, since these run for every simulated step and iterators are slow in a build for tests.
impl AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        let mut term = 0;
        while term < TERMS {
            self.0[term] += other.0[term];
            term += 1;
        }
    }
}

impl Mul<f64> for Work {
    type Output = Self;

    fn mul(mut self, factor: f64) -> Self {
        let mut term = 0;
        while term < TERMS {
            self.0[term] *= factor;
            term += 1;
        }
        self
    }
}

impl Add for Work {
    type Output = Self;

    fn add(mut self, other: Self) -> Self {
        self += other;
        self
    }
}

impl Sub for Work {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + other * -1.0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Costs {
    /// In milliseconds.
    pub each: Work,
    /// The batch size past which steps cost more, or less, than a line would say.
    pub bend: Option<f64>,
}

impl Costs {
    /// For a server of which only one user's speed is known.
    pub const fn of_one_user(round_trip_ms: f64, prefill_ms_per_token: f64, step_ms: f64) -> Self {
        let each = [
            (Term::RoundTrip, round_trip_ms),
            (Term::PromptToken, prefill_ms_per_token),
            (Term::Step, step_ms),
        ];
        Self { each: Work::of(&each), bend: None }
    }

    pub fn ms(&self, work: &Work) -> f64 {
        let (mut sum, mut term) = (0.0, 0);
        while term < TERMS {
            sum += self.each.0[term] * work.0[term];
            term += 1;
        }
        sum
    }

    /// One step without its prompt tokens. Past the top of their curve, more KV tokens cost no less.
    pub fn step_work(&self, requests: f64, kv_tokens: f64) -> Work {
        let saturation = self.each[Term::KvSaturation];
        let top =
            if saturation > 0.0 { self.each[Term::KvToken] / (2.0 * saturation) } else { f64::INFINITY };
        Work::step(requests, kv_tokens.min(top), self.bend)
    }

    /// These for streams, and those of `prefill` for prompts and their way to the scheduler.
    pub fn with_prompts_of(mut self, prefill: &Self) -> Self {
        self.each += prefill.each.prefill_alone() - self.each.prefill_alone();
        [Term::RoundTrip, Term::SentToken].into_iter().for_each(|term| self.each[term] = prefill.each[term]);
        self
    }

    /// A step that only decodes.
    pub fn step_ms(&self, requests: f64, kv_tokens: f64) -> f64 {
        self.ms(&self.step_work(requests, kv_tokens))
    }

    /// What a whole prompt adds to the steps that compute it.
    pub fn prefill_ms(&self, tokens: f64) -> f64 {
        self.ms(&Work::prefill(0.0, tokens, tokens))
    }

    /// A request's time on the idle server.
    pub fn seconds_alone(&self, input_tokens: f64, output_tokens: f64) -> f64 {
        let steps = output_tokens * self.step_ms(1.0, input_tokens + output_tokens / 2.0);
        (self.ms(&Work::round_trip(input_tokens)) + self.prefill_ms(input_tokens) + steps) / 1e3
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_costs_the_same_whole_and_in_chunks() {
        assert_eq!(
            Work::prefill(0.0, 512.0, 700.0) + Work::prefill(512.0, 700.0, 700.0),
            Work::prefill(0.0, 700.0, 700.0)
        );
    }

    #[test]
    fn a_bend_counts_only_past_its_batch() {
        let each = Work::of(&[(Term::Step, 10.0), (Term::StepPastBend, 5.0), (Term::RequestPastBend, 1.0)]);
        let costs = Costs { each, bend: Some(8.0) };
        assert_eq!([8.0, 9.0, 12.0].map(|requests| costs.step_ms(requests, 0.0)), [10.0, 16.0, 19.0]);
    }
}
