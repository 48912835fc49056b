//! Continuous batching: decides what each step computes. It does no I/O and is handed the time.
//!
//! Requests take pages as they grow. When none is left, the newest request gives up its own and returns to the head
//! of the queue, to compute its prompt and its answer so far again.
//!
//! With drafts, a step also computes guessed tokens, and chooses after each as it would have without them. A guess
//! stays only if it was chosen, so the text is the same, sampled or not.

mod cache;
mod guesses;
mod pages;
mod stats;

use std::collections::VecDeque;
use std::time::Instant;

use kernels::Output;

use cache::{Cache, Retention};
use guesses::Guesses;
pub use stats::Stats;

use crate::ServeOptions;
use crate::device::{Device, Limits, Step};
use crate::options::KvMode;
use crate::sampling::Sampler;

/// A request that has been checked: it has a prompt, and with its output it fits the context.
pub struct Request {
    pub prompt: Vec<u32>,
    /// At least 1.
    pub max_tokens: usize,
    /// End tokens are barred until this many tokens are out.
    pub min_tokens: usize,
    /// `None` for greedy.
    pub sampler: Option<Sampler>,
    pub reuses_prefix: bool,
    pub arrived: Instant,
    pub sink: Box<dyn Sink>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Started {
        slot: usize,
        cached_tokens: usize,
    },
    /// With drafts a step may give several, and `ends_step` marks its last.
    Token {
        token: u32,
        finish: Option<Finish>,
        ends_step: bool,
    },
}

/// An event and when the engine produced it.
pub type TimedEvent = (Event, Instant);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    EndToken,
    Limit,
}

/// Why a request's tokens are no longer wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cancel {
    StopString,
    HungUp,
}

/// Where a request's events go. It must never block.
pub trait Sink: Send {
    fn send(&mut self, event: Event);
    fn cancelled(&self) -> Option<Cancel>;
}

/// A request and how far it has come, which preemption does not lose.
struct Sequence {
    /// Its prompt grows by each generated token.
    request: Request,
    generated: usize,
    has_started: bool,
}

struct Running {
    sequence: Sequence,
    slot: usize,
    /// Its index among the planned step's outputs.
    output: Option<usize>,
    guesses: Guesses,
}

impl Sequence {
    /// `guess` is the number of guessed tokens before the one to choose.
    fn output(&mut self, row: usize, guess: usize) -> Output {
        let number = self.generated + guess;
        let draw = self.request.sampler.as_mut().map(|sampler| sampler.draw(number));
        Output { row, may_end: number >= self.request.min_tokens, draw }
    }
}

pub struct Scheduler {
    waiting: VecDeque<Sequence>,
    /// In the order of admission.
    running: Vec<Running>,
    cache: Cache,
    is_unified: bool,
    prefill_rows: usize,
    splits_prompts: bool,
    /// For a request in a step; zero without drafts.
    most_guesses: usize,
    end_tokens: Vec<u32>,
    stats: Stats,
}

impl Scheduler {
    pub fn new(options: &ServeOptions, limits: Limits, device: &dyn Device, end_tokens: &[u32]) -> Self {
        let is_unified = options.kv == KvMode::Unified;
        let retention = if is_unified { Retention::InSlot } else { Retention::InPool(device.idle_pages()) };
        Self {
            waiting: VecDeque::new(),
            running: Vec::new(),
            cache: Cache::new(limits.slots, device.pages(), retention),
            is_unified,
            prefill_rows: limits.prefill_rows,
            splits_prompts: !options.faults.no_chunked_prefill,
            most_guesses: if options.drafts.are_on() { options.drafts.draft_tokens } else { 0 },
            end_tokens: end_tokens.to_vec(),
            stats: Stats::new(options.drafts.are_on()),
        }
    }

    pub fn submit(&mut self, request: Request) {
        self.waiting.push_back(Sequence { request, generated: 0, has_started: false });
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn stats(&self) -> Stats {
        let mut stats = self.stats;
        (stats.running, stats.waiting, stats.cache_usage) =
            (self.running.len(), self.waiting.len(), self.cache.usage());
        stats
    }

    /// Guesses the next tokens of the requests that decode. Call before `plan`, whose `step` serves as room here.
    pub fn guess(&mut self, device: &mut dyn Device, step: &mut Step) {
        let (streams, model_cost) = (self.running.len(), device.draft_cost());
        for Running { sequence, slot, guesses, .. } in
            self.running.iter_mut().filter(|_| self.most_guesses > 0)
        {
            let (text, left) =
                (&sequence.request.prompt, sequence.request.max_tokens - sequence.generated - 1);
            if sequence.generated == 0 || self.cache.token_count(*slot) + 1 < text.len() {
                continue;
            }
            let most = self.most_guesses.min(left);
            match model_cost {
                Some(_) => guesses.prepare_for_model(),
                None => guesses.look_up(text, most),
            }
            let count = guesses.worth_checking(
                model_cost.map_or(guesses.tokens.len(), |_| most),
                device.row_cost() * streams as f64,
                model_cost.unwrap_or(0.0),
            );
            // A guess never takes the page that another request's next token needs.
            guesses.checked =
                if count > 0 && self.cache.reserve(*slot, text.len() + count, streams) { count } else { 0 };
        }
        if model_cost.is_some() {
            self.ask_draft_model(device, step);
        }
    }

    /// The draft model keeps its keys and values in pages of the same numbers as the model's.
    fn ask_draft_model(&mut self, device: &mut dyn Device, step: &mut Step) {
        // Alone, since requests with one prefix would write the same cells. The pages that an answer has filled are
        // its own, so the last token, and the guess before it that was only made, can wait for the batch.
        for Running { sequence, slot, guesses, .. } in
            self.running.iter_mut().filter(|own| own.guesses.checked > 0)
        {
            let text = &sequence.request.prompt;
            while guesses.drafted + sequence.generated.min(2) < text.len() {
                let rows = guesses.drafted..(guesses.drafted + self.prefill_rows).min(text.len() - 1);
                step.clear(false);
                step.tokens.extend_from_slice(&text[rows.clone()]);
                guesses.drafted = rows.end;
                step.layout.push(rows, self.cache.pages(*slot).iter().copied());
                device.draft(step);
            }
        }
        let wants_more = |own: &&mut Running| own.guesses.tokens.len() < own.guesses.checked;
        loop {
            step.clear(false);
            for Running { sequence, slot, guesses, .. } in self.running.iter_mut().filter(wants_more) {
                let known = sequence.request.prompt.iter().chain(&guesses.tokens);
                let rows = guesses.drafted..sequence.request.prompt.len() + guesses.tokens.len();
                step.tokens.extend(known.skip(rows.start));
                guesses.drafted = rows.end;
                step.layout.push(rows, self.cache.pages(*slot).iter().copied());
                // With the model's own random number, it picks the model's token more often.
                step.outputs.push(sequence.output(step.tokens.len() - 1, guesses.tokens.len()));
            }
            if step.tokens.is_empty() {
                return;
            }
            let asked = self.running.iter_mut().filter(wants_more);
            asked.zip(device.draft(step)).for_each(|(own, token)| own.guesses.tokens.push(*token));
        }
    }

    /// Fills `step` with a token for every decoding request, and with prompts, oldest first, up to the budget.
    pub fn plan(&mut self, step: &mut Step, now: Instant) {
        self.drop_cancelled();
        step.clear(self.is_unified);
        let (mut budget, mut index, preemptions) = (self.prefill_rows, 0, self.stats.preemptions);
        // Requests start only when the step has room for them, so that they find the latest prefixes.
        while index < self.running.len()
            || (budget > 0 && self.stats.preemptions == preemptions && self.admit(step, now))
        {
            let Running { sequence, slot, output, guesses } = &mut self.running[index];
            let (start, len) = (self.cache.token_count(*slot), sequence.request.prompt.len());
            let is_decoding = sequence.generated > 0 && start + 1 == len;
            let end = match len - start {
                rest if is_decoding || rest <= budget => len,
                _ if self.splits_prompts => start + budget,
                _ => start,
            };
            if !self.cache.grow(*slot, &sequence.request.prompt[..end]) {
                self.preempt_newest();
                continue;
            }
            index += 1;
            budget = if is_decoding { budget } else { budget.saturating_sub(len - start) };
            *output = (end == len).then_some(step.outputs.len());
            if end == start {
                continue;
            }
            step.tokens.extend_from_slice(&sequence.request.prompt[start..end]);
            let last_row = step.tokens.len() - 1;
            step.tokens.extend_from_slice(&guesses.tokens[..guesses.checked]);
            let foreign = self.is_unified.then(|| self.cache.foreign_pages(*slot)).into_iter().flatten();
            step.layout
                .push(start..end + guesses.checked, self.cache.pages(*slot).iter().copied().chain(foreign));
            let outputs = (0..=guesses.checked).filter(|_| output.is_some());
            step.outputs.extend(outputs.map(|guess| sequence.output(last_row + guess, guess)));
        }
    }

    /// Hands out the tokens of the planned step, which `device` has executed.
    pub fn advance(&mut self, device: &dyn Device) {
        self.running.retain_mut(|Running { sequence, slot, output, guesses }| {
            let Some(output) = *output else { return true };
            let (chosen, before) =
                (&device.tokens()[output..][..=guesses.checked], sequence.request.prompt.len());
            let right = chosen
                .iter()
                .zip(&guesses.tokens[..guesses.checked])
                .take_while(|(own, guess)| own == guess)
                .count();
            let mut finish = None;
            for (place, &token) in chosen[..=right].iter().enumerate() {
                sequence.request.prompt.push(token);
                sequence.generated += 1;
                self.stats.generated_tokens += 1;
                if self.end_tokens.contains(&token) {
                    self.stats.stopped += 1;
                    finish = Some(Finish::EndToken);
                } else if sequence.generated >= sequence.request.max_tokens {
                    self.stats.at_limit += 1;
                    finish = Some(Finish::Limit);
                }
                sequence.request.sink.send(Event::Token { token, finish, ends_step: place == right });
                if finish.is_some() {
                    break;
                }
            }
            let (text, computed) = (&sequence.request.prompt, sequence.request.prompt.len() - 1);
            if guesses.checked > 0 {
                self.stats.record_draft(guesses.checked, text.len() - before - 1);
                assert!(self.cache.grow(*slot, &text[..computed]), "the guesses' pages are reserved");
                self.cache.trim(*slot);
            }
            guesses.learn(&text[before..]);
            guesses.drafted = guesses.drafted.min(computed);
            if finish.is_some() {
                self.cache.release(*slot);
            }
            finish.is_none()
        });
    }

    #[cfg(test)]
    pub fn holds_spare_pages(&self) -> bool {
        self.cache.holds_spare_pages()
    }

    #[cfg(test)]
    pub fn audit(&self) {
        self.cache.audit();
    }

    /// Starts the oldest waiting request, if there is room.
    fn admit(&mut self, step: &mut Step, now: Instant) -> bool {
        let claim = |next: &Sequence| self.cache.claim(&next.request.prompt, next.request.reuses_prefix);
        let slot = self.waiting.front().and_then(claim);
        let Some((slot, mut sequence)) = slot.and_then(|slot| Some((slot, self.waiting.pop_front()?))) else {
            return false;
        };
        if !std::mem::replace(&mut sequence.has_started, true) {
            let (request, cached_tokens) = (&mut sequence.request, self.cache.token_count(slot));
            step.admitted += 1;
            self.stats.prompt_tokens += request.prompt.len();
            self.stats.cached_tokens += cached_tokens;
            self.stats.record_queue_time(now.saturating_duration_since(request.arrived));
            request.sink.send(Event::Started { slot, cached_tokens });
        }
        self.running.push(Running { sequence, slot, output: None, guesses: Guesses::default() });
        true
    }

    /// The pool holds a whole context, so the oldest request is never the victim, and always gets on.
    fn preempt_newest(&mut self) {
        let Some(Running { sequence, slot, .. }) = self.running.pop() else { return };
        self.cache.release(slot);
        self.waiting.push_front(sequence);
        self.stats.preemptions += 1;
    }

    fn drop_cancelled(&mut self) {
        let mut is_wanted = |sequence: &Sequence| {
            match sequence.request.sink.cancelled() {
                None => return true,
                Some(Cancel::StopString) => self.stats.stopped += 1,
                Some(Cancel::HungUp) => self.stats.aborted += 1,
            }
            false
        };
        self.waiting.retain(&mut is_wanted);
        for running in self.running.extract_if(.., |running| !is_wanted(&running.sequence)) {
            self.cache.release(running.slot);
        }
    }
}
