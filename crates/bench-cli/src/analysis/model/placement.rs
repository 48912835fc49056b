//! Places each prompt's tokens in the rounds that computed them. No stream shows that work; only its first token
//! tells where it ended.

use super::timeline::{Stint, Timeline};
use crate::data::costs::{Costs, Term, Work};
use crate::data::model::Scheduler;

/// In a round in which fewer than this share of the streams got a token, they stood still.
pub const STANDING_STILL: f64 = 0.5;

/// What a placement takes the scheduler to do.
#[derive(Clone, Copy, Debug)]
pub struct Guess {
    /// The most tokens of one step; infinite where prompts are never split.
    pub budget: f64,
    /// The streams' tokens take none of it.
    pub is_prompt_budget: bool,
    /// The part of the shared tokens that is reused, where the server does not count them.
    pub prefix_reuse: f64,
    /// Each step is chosen while the one before it runs.
    pub plans_ahead: bool,
    pub round_trip_ms: f64,
    pub scheduler: Scheduler,
}

impl Guess {
    /// How much of a step's budget so many streams take.
    pub fn taken_by(&self, streams: f64) -> f64 {
        if self.is_prompt_budget { 0.0 } else { streams }
    }
}

/// The prompts of one round.
#[derive(Clone, Copy, Default)]
pub struct Prefill {
    pub work: Work,
    pub requests: f64,
    /// The contexts of those requests at the round's end.
    pub kv_tokens: f64,
    /// A prompt goes on in the next round.
    pub is_unfinished: bool,
    /// A preempted request computed an unknown part of its context again, or a spare step may have come first.
    pub is_uncertain: bool,
    /// The engine was idle until a request came: when that was sent, and its length.
    pub woken_by: Option<(f64, f64)>,
}

pub struct Placement<'a> {
    pub timeline: &'a Timeline<'a>,
    pub guess: Guess,
    /// One for each round.
    pub prefills: Vec<Prefill>,
    /// For each stint, the round in which its prompt began.
    pub start_rounds: Vec<usize>,
}

impl Stint<'_> {
    pub fn cached_tokens(&self, prefix_reuse: f64) -> f64 {
        self.record.hit(prefix_reuse)
    }
}

impl<'a> Placement<'a> {
    /// Prompts are taken in turn, and each fills the steps' budgets until it is done.
    pub fn new(timeline: &'a Timeline<'a>, guess: Guess) -> Self {
        let prefills = vec![Prefill::default(); timeline.rounds.len()];
        let mut placement = Self { timeline, guess, prefills, start_rounds: Vec::new() };
        let mut last_round = None;
        for stint in &timeline.stints {
            let start = placement.start_round(stint, last_round.replace(stint.first_round));
            placement.fill(stint, start);
            placement.start_rounds.push(start);
        }
        placement
    }

    /// The first round whose step was chosen after a request that was sent at that time had arrived.
    pub fn first_chance(&self, sent_ms: f64) -> usize {
        let (rounds, arrived_ms) = (&self.timeline.rounds, sent_ms + self.guess.round_trip_ms);
        let under_way = self.timeline.round_at(arrived_ms);
        let is_busy = |round: usize| rounds.get(round).is_some_and(|round| round.streams > 0.0);
        let is_taken =
            is_busy(under_way) || self.prefills.get(under_way).is_some_and(|round| round.requests > 0.0);
        under_way
            + usize::from(is_taken)
            + usize::from(is_busy(under_way) && self.guess.plans_ahead && is_busy(under_way + 1))
    }

    /// Whether no stream took part in a round, so that its steps cannot be seen.
    pub fn is_unseen(&self, round: usize) -> bool {
        let own = &self.timeline.rounds[round];
        own.streams == 0.0 || (self.guess.scheduler == Scheduler::PrefillFirst && own.steps < STANDING_STILL)
    }

    /// The prompt tokens that a round still has room for.
    pub fn room(&self, round: usize) -> f64 {
        let (own, used) = (&self.timeline.rounds[round], self.prefills[round].work[Term::PromptToken]);
        if self.guess.budget.is_infinite() {
            return f64::INFINITY;
        }
        if self.is_unseen(round) {
            return (used / self.guess.budget).ceil() * self.guess.budget - used;
        }
        let steps = own.steps.max(f64::from(used > 0.0));
        (steps * (self.guess.budget - self.guess.taken_by(own.streams)) - used).max(0.0)
    }

    /// `last_round` is where the prompt before it ended.
    fn start_round(&self, stint: &Stint, last_round: Option<usize>) -> usize {
        let (rounds, end) = (&self.timeline.rounds, stint.first_round);
        let tokens = stint.prompt_tokens - stint.cached_tokens(self.guess.prefix_reuse);
        let before_end = |start: usize| (start..end).map(|round| self.room(round)).sum::<f64>();
        // A round of several unseen steps is open to whoever arrives during its first.
        let has_steps_left = |last: usize| {
            self.is_unseen(last)
                && self.prefills[last].work[Term::PromptToken] > self.guess.budget
                && stint.arrived_ms < (self.begin_ms(last) + rounds[last].end_ms) / 2.0
        };
        // Where prompts go first, no step for the streams comes between two parts of one.
        let goes_first = self.guess.scheduler == Scheduler::PrefillFirst;
        let last_round = last_round.filter(|last| !goes_first || end <= last + 1);
        if let Some(last) =
            last_round.filter(|last| self.first_chance(stint.arrived_ms) <= *last || has_steps_left(*last))
            && before_end(last) < tokens
        {
            return last;
        }
        // With nothing streaming, the steps of a round cannot be seen, and it holds as many as the prompt needs.
        if goes_first || rounds[end].streams == 0.0 {
            return end;
        }
        let earliest =
            (self.timeline.round_at(stint.arrived_ms) + 1).max(last_round.map_or(0, |last| last + 1));
        let whole_step = self.guess.budget - self.guess.taken_by(rounds[end].streams);
        let (mut start, mut room) = (end, whole_step.max(self.room(end)));
        while room < tokens && start > earliest {
            start -= 1;
            room += self.room(start);
        }
        start
    }

    fn fill(&mut self, stint: &Stint, start: usize) {
        let (length, mut done) = (stint.prompt_tokens, stint.cached_tokens(self.guess.prefix_reuse));
        self.prefills[start].work[Term::LoadedToken] += stint.record.loaded.min(done);
        for round in start..=stint.first_round {
            let is_last = round == stint.first_round;
            let to = if is_last { length } else { (done + self.room(round)).min(length - 1.0).max(done) };
            let (own, prefill) = (&self.timeline.rounds[round], &mut self.prefills[round]);
            if is_last || to > done {
                if own.streams == 0.0 && prefill.requests == 0.0 && stint.arrived_ms >= own.begin_ms {
                    prefill.woken_by = Some((stint.arrived_ms, length));
                    prefill.is_uncertain |= self.timeline.rounds[..round].last().is_some_and(|last| {
                        last.ends_by_drafts && stint.arrived_ms - last.end_ms < last.end_ms - last.begin_ms
                    });
                }
                prefill.work += Work::prefill(done, to, length);
                (prefill.requests, prefill.kv_tokens) = (prefill.requests + 1.0, prefill.kv_tokens + to);
            }
            prefill.is_unfinished |= !is_last;
            prefill.is_uncertain |= stint.is_resumed;
            done = to;
        }
    }

    pub fn begin_ms(&self, round: usize) -> f64 {
        self.prefills[round].woken_by.map_or(self.timeline.rounds[round].begin_ms, |(sent_ms, _)| sent_ms)
    }

    pub fn duration_ms(&self, round: usize) -> f64 {
        (self.timeline.rounds[round].end_ms - self.begin_ms(round)).max(0.0)
    }

    pub fn work(&self, round: usize, bend: Option<f64>) -> Work {
        let (own, prefill) = (&self.timeline.rounds[round], &self.prefills[round]);
        let tokens = prefill.work[Term::PromptToken];
        let full_steps = (tokens / self.guess.budget).ceil().max(1.0);
        let (steps, prompt_steps) = if self.is_unseen(round) {
            let mean_context = prefill.kv_tokens * (full_steps + 1.0) / (2.0 * full_steps);
            (
                Work::step((prefill.requests / full_steps).max(1.0), mean_context, bend) * full_steps,
                full_steps,
            )
        } else {
            let step = Work::step(own.streams + prefill.requests, own.kv_tokens + prefill.kv_tokens, bend);
            (step * own.steps, full_steps.min(own.steps.round()).max(1.0))
        };
        let is_mixed =
            !self.is_unseen(round) && own.streams > 0.0 && self.guess.scheduler == Scheduler::Mixed;
        let prompts =
            if tokens > 0.0 { Work::prompt_steps(prompt_steps, tokens, is_mixed) } else { Work::default() };
        let way = prefill.woken_by.map_or_else(Work::default, |(_, tokens)| Work::round_trip(tokens));
        (steps + prefill.work + prompts + way).with_extras(self.timeline.extras)
    }

    pub fn fitted_ms(&self, round: usize, costs: &Costs) -> f64 {
        costs.ms(&self.work(round, costs.bend))
    }
}
