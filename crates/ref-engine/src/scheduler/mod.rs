//! Continuous batching: decides what each step computes. It does no I/O and is handed the time.

mod cache;
mod stats;

use std::collections::VecDeque;
use std::time::Instant;

use kernels::Output;

use cache::Cache;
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

struct Running {
    request: Request,
    slot: usize,
    generated: usize,
    last_token: Option<u32>,
    /// Its index among the planned step's outputs.
    output: Option<usize>,
}

pub struct Scheduler {
    waiting: VecDeque<Request>,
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
    pub fn new(options: &ServeOptions, limits: Limits, pages: usize, end_tokens: &[u32]) -> Self {
        Self {
            waiting: VecDeque::new(),
            running: Vec::new(),
            cache: Cache::new(limits.slots, pages),
            is_unified: options.kv == KvMode::Unified,
            prefill_rows: limits.prefill_rows,
            splits_prompts: !options.faults.no_chunked_prefill,
            end_tokens: end_tokens.to_vec(),

            stats: Stats::default(),
        }
    }

    pub fn submit(&mut self, request: Request) {
        self.waiting.push_back(request);
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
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
        let (mut budget, mut index, running_before) = (self.prefill_rows, 0, self.running.len());
        // Requests start only when the step has room for them, so that they find the latest prefixes.
        while index < self.running.len() || (budget > 0 && self.admit(now)) {
            let running = &mut self.running[index];
            index += 1;
            let (request, start) = (&running.request, self.cache.token_count(running.slot));
            let tokens = match &running.last_token {
                Some(token) => std::slice::from_ref(token),
                None => {
                    let rest = &request.prompt[start..];
                    let rows =
                        if self.splits_prompts || rest.len() <= budget { rest.len().min(budget) } else { 0 };
                    budget = budget.saturating_sub(rest.len());
                    &rest[..rows]
                }
            };
            let end = start + tokens.len();
            running.output = (end >= request.prompt.len()).then_some(step.outputs.len());
            if tokens.is_empty() {
                continue;
            }
            self.cache.append(running.slot, tokens);
            step.tokens.extend_from_slice(tokens);
            let foreign =
                self.is_unified.then(|| self.cache.foreign_pages(running.slot)).into_iter().flatten();
            step.layout.push(start..end, self.cache.pages(running.slot).iter().copied().chain(foreign));
            step.outputs.extend(running.output.map(|_| Output {
                row: step.tokens.len() - 1,
                may_end: running.generated >= running.request.min_tokens,
                draw: running.request.sampler.as_mut().map(Sampler::next_draw),
            }));
        }
        step.admitted = self.running.len() - running_before;
    }

    /// Hands out the tokens of the planned step, which `device` has executed.
    pub fn advance(&mut self, device: &dyn Device) {
        self.running.retain_mut(|running| {
            let Some(output) = running.output else { return true };
            let token = device.tokens()[output];
            running.last_token = Some(token);
            running.generated += 1;
            self.stats.generated_tokens += 1;
            let finish = if self.end_tokens.contains(&token) {
                self.stats.stopped += 1;
                Some(Finish::EndToken)
            } else if running.generated >= running.request.max_tokens {
                self.stats.at_limit += 1;
                Some(Finish::Limit)
            } else {
                None
            };
            running.request.sink.send(Event::Token { token, finish });
            if finish.is_some() {
                self.cache.release(running.slot);
            }
            finish.is_none()
        });
    }

    #[cfg(test)]
    pub fn audit(&self) {
        self.cache.audit();
    }

    /// Starts the oldest waiting request, if there is room.
    fn admit(&mut self, now: Instant) -> bool {
        let slot = self.waiting.front().and_then(|request| {
            let reusable = if request.reuses_prefix { &request.prompt[..] } else { &[] };
            self.cache.claim(reusable, request.prompt.len() + request.max_tokens)
        });
        let Some((slot, mut request)) = slot.and_then(|slot| Some((slot, self.waiting.pop_front()?))) else {
            return false;
        };
        let cached_tokens = self.cache.token_count(slot);
        self.stats.prompt_tokens += request.prompt.len();
        self.stats.cached_tokens += cached_tokens;
        self.stats.record_queue_time(now.saturating_duration_since(request.arrived));
        request.sink.send(Event::Started { slot, cached_tokens });
        self.running.push(Running { request, slot, generated: 0, last_token: None, output: None });
        true
    }

    fn drop_cancelled(&mut self) {
        let mut is_wanted = |request: &Request| {
            match request.sink.cancelled() {
                None => return true,
                Some(Cancel::StopString) => self.stats.stopped += 1,
                Some(Cancel::HungUp) => self.stats.aborted += 1,
            }
            false
        };
        self.waiting.retain(&mut is_wanted);
        for running in self.running.extract_if(.., |running| !is_wanted(&running.request)) {
            self.cache.release(running.slot);
        }
    }
}
