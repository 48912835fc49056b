//! Continuous batching: decides what each step computes. It does no I/O and is handed the time.
//!
//! Requests take pages as they grow. When none is left, the newest request gives up its own and returns to the head
//! of the queue, to compute its prompt and its answer so far again.

mod cache;
mod pages;
mod stats;

use std::collections::VecDeque;
use std::time::Instant;

use kernels::Output;

use cache::{Cache, Retention};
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
    Started { slot: usize, cached_tokens: usize },
    Token { token: u32, finish: Option<Finish> },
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
}

pub struct Scheduler {
    waiting: VecDeque<Sequence>,
    /// In the order of admission.
    running: Vec<Running>,
    cache: Cache,
    is_unified: bool,
    prefill_rows: usize,
    splits_prompts: bool,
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
            end_tokens: end_tokens.to_vec(),
            stats: Stats::default(),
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

    /// Fills `step` with a token for every decoding request, and with prompts, oldest first, up to the budget.
    pub fn plan(&mut self, step: &mut Step, now: Instant) {
        self.drop_cancelled();
        step.tokens.clear();
        step.outputs.clear();
        step.layout.reset(self.is_unified);
        step.admitted = 0;
        let (mut budget, mut index, preemptions) = (self.prefill_rows, 0, self.stats.preemptions);
        // Requests start only when the step has room for them, so that they find the latest prefixes.
        while index < self.running.len()
            || (budget > 0 && self.stats.preemptions == preemptions && self.admit(step, now))
        {
            let Running { sequence, slot, output } = &mut self.running[index];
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
            let foreign = self.is_unified.then(|| self.cache.foreign_pages(*slot)).into_iter().flatten();
            step.layout.push(start..end, self.cache.pages(*slot).iter().copied().chain(foreign));
            step.outputs.extend(output.map(|_| Output {
                row: step.tokens.len() - 1,
                may_end: sequence.generated >= sequence.request.min_tokens,
                draw: sequence.request.sampler.as_mut().map(Sampler::next_draw),
            }));
        }
    }

    /// Hands out the tokens of the planned step, which `device` has executed.
    pub fn advance(&mut self, device: &dyn Device) {
        self.running.retain_mut(|Running { sequence, slot, output }| {
            let Some(output) = *output else { return true };
            let token = device.tokens()[output];
            sequence.request.prompt.push(token);
            sequence.generated += 1;
            self.stats.generated_tokens += 1;
            let finish = if self.end_tokens.contains(&token) {
                self.stats.stopped += 1;
                Some(Finish::EndToken)
            } else if sequence.generated >= sequence.request.max_tokens {
                self.stats.at_limit += 1;
                Some(Finish::Limit)
            } else {
                None
            };
            sequence.request.sink.send(Event::Token { token, finish });
            if finish.is_some() {
                self.cache.release(*slot);
            }
            finish.is_none()
        });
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
        self.running.push(Running { sequence, slot, output: None });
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
