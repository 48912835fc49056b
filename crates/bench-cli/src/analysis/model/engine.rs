//! One replica of the modelled server, step by step. It shares nothing with the simulated servers that test it.

use std::collections::VecDeque;

use super::server::Server;
use crate::data::costs::{Term, Work};

/// So that time moves on, whatever the costs.
const SHORTEST_STEP_MS: f64 = 1e-3;

/// The most steps of one advance, so that its caller can stop an absurdly long answer.
const LONGEST_STRIDE: usize = 1 << 16;

/// A request in the engine. Times are in milliseconds.
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub id: usize,
    pub prompt: u64,
    pub output: u64,
    pub cached: u64,
    /// The part of its context that other running requests hold too.
    pub shared: u64,
    pub arrived_ms: f64,
    /// When the scheduler first had the chance to take it, and when it did.
    pub seen_ms: f64,
    pub scheduled_ms: Option<f64>,
    /// The steps that gave it tokens, as runs of their numbers. An open run ends at `usize::MAX`.
    pub runs: Vec<std::ops::Range<usize>>,
    /// All that the engine had done when it arrived, and when its first token came.
    pub work_at_arrival: Work,
    pub work_at_first: Work,
    pub work_at_end: Work,
    /// The tokens of its closed runs.
    made: u64,
    computed: u64,
    /// The tokens that the engine had ever claimed when it was preempted.
    preempted_at: Option<u64>,
}

impl Job {
    pub fn new(id: usize, prompt: u64, output: u64, cached: u64, shared: u64) -> Self {
        Self { id, prompt, output, cached, shared, ..Self::default() }
    }

    /// Before step number `step`.
    fn made_by(&self, step: usize) -> u64 {
        self.made
            + self.runs.last().filter(|run| run.end == usize::MAX).map_or(0, |run| (step - run.start) as u64)
    }

    fn close_run(&mut self, step: usize) {
        self.made = self.made_by(step);
        self.runs.last_mut().into_iter().for_each(|run| run.end = run.end.min(step));
    }

    /// The number of the step after its last.
    fn ends_before(&self) -> usize {
        self.runs.last().map_or(usize::MAX, |run| run.start + (self.output - self.made) as usize)
    }
}

/// The most that an engine met.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Peaks {
    pub running: f64,
    pub kv_tokens: f64,
}

pub struct Engine<'a> {
    server: &'a Server,
    /// When its last step ends.
    pub now_ms: f64,
    pub step_ends_ms: Vec<f64>,
    pub peaks: Peaks,
    waiting: VecDeque<Job>,
    prefilling: Option<Job>,
    /// In the order of admission.
    decoding: Vec<Job>,
    /// The contexts of the decoding jobs.
    contexts: u64,
    held_tokens: u64,
    ever_claimed: u64,
    next_end: usize,
    /// The jobs that ended in the last step and their tokens. One who plans ahead has not yet seen them go.
    leaving: (usize, u64),
    last_step: (f64, Work),
    work: Work,
}

impl<'a> Engine<'a> {
    pub fn new(server: &'a Server) -> Self {
        Self {
            server,
            now_ms: 0.0,
            step_ends_ms: Vec::new(),
            peaks: Peaks::default(),
            waiting: VecDeque::new(),
            prefilling: None,
            decoding: Vec::new(),
            contexts: 0,
            held_tokens: 0,
            ever_claimed: 0,
            next_end: usize::MAX,
            leaving: (0, 0),
            last_step: (0.0, Work::default()),
            work: Work::default(),
        }
    }

    fn running(&self) -> usize {
        self.decoding.len() + usize::from(self.prefilling.is_some())
    }

    pub fn has_work(&self) -> bool {
        self.running() > 0 || !self.waiting.is_empty()
    }

    pub fn submit(&mut self, mut job: Job, at_ms: f64) {
        let (began_ms, step) = self.last_step;
        let ends_ms = self.step_ends_ms.last().copied().unwrap_or(0.0);
        let still_to_do = ((ends_ms - at_ms) / (ends_ms - began_ms).max(SHORTEST_STEP_MS)).clamp(0.0, 1.0);
        job.work_at_arrival = self.work - step * still_to_do;
        let waking_ms = if self.has_work() || at_ms < self.now_ms { 0.0 } else { self.server.waking_ms };
        self.now_ms = self.now_ms.max(at_ms + waking_ms);
        (job.arrived_ms, job.seen_ms, job.computed) = (at_ms, self.now_ms, job.cached);
        self.waiting.push_back(job);
    }

    /// Takes out a job whose client has left.
    pub fn abort(&mut self, id: usize) -> Option<Job> {
        if let Some(place) = self.decoding.iter().position(|job| job.id == id) {
            return Some(self.stop_decoding(place));
        }
        if let Some(job) = self.prefilling.take_if(|job| job.id == id) {
            self.held_tokens -= self.claim(&job);
            return Some(job);
        }
        self.waiting.remove(self.waiting.iter().position(|job| job.id == id)?)
    }

    /// All jobs that have not ended.
    pub fn drain(&mut self) -> Vec<Job> {
        let mut jobs: Vec<Job> =
            (0..self.decoding.len()).rev().map(|place| self.stop_decoding(place)).collect();
        jobs.extend(self.prefilling.take().into_iter().chain(self.waiting.drain(..)));
        jobs
    }

    /// The room in the KV cache of a job that is not decoding.
    fn claim(&self, job: &Job) -> u64 {
        job.prompt - job.shared + if self.server.reserves_output { job.output } else { job.made }
    }

    /// What the cache grows by with a token for so many jobs.
    fn growth(&self, jobs: usize) -> u64 {
        if self.server.reserves_output { 0 } else { jobs as u64 }
    }

    fn fits(&self, more_tokens: u64) -> bool {
        self.server.kv_tokens.is_none_or(|pool| self.held_tokens + more_tokens <= pool)
    }

    fn stop_decoding(&mut self, place: usize) -> Job {
        let mut job = self.decoding.remove(place);
        job.close_run(self.step_ends_ms.len());
        job.work_at_end = self.work;
        self.contexts -= job.prompt + job.made;
        self.held_tokens -= self.claim(&job);
        job
    }

    /// The latest jobs make room for the others' next tokens, and later compute their contexts again.
    fn preempt(&mut self) -> bool {
        let mut has_preempted = false;
        while self.running() > 1 && !self.fits(self.growth(self.decoding.len())) {
            let mut job = match self.prefilling.take() {
                Some(job) => {
                    self.held_tokens -= self.claim(&job);
                    job
                }
                None => {
                    let job = self.stop_decoding(self.decoding.len() - 1);
                    Job { computed: job.prompt + job.made - 1, ..job }
                }
            };
            (job.preempted_at, has_preempted) = (Some(self.ever_claimed), true);
            self.waiting.push_front(job);
        }
        has_preempted
    }

    /// `starting` jobs have ended their prompts in this step.
    fn admit(&mut self, chosen_ms: f64, starting: usize) -> Option<Job> {
        let job = self.waiting.front().filter(|job| job.arrived_ms <= chosen_ms)?;
        let running = self.decoding.len() + starting + self.leaving.0;
        let has_place = self.server.max_running.is_none_or(|most| running < most as usize);
        let claim = self.claim(job);
        // Alone, a job runs even if it is too large: the real pool may be larger than any load has shown.
        if running > 0 && !(has_place && self.fits(claim + self.leaving.1 + self.growth(running))) {
            return None;
        }
        let mut job = self.waiting.pop_front()?;
        if let Some(then) = job.preempted_at.take() {
            // Its blocks stayed in the prefix cache until others needed them, from the last one back.
            let kept = job.computed.saturating_sub(self.ever_claimed - then);
            job.computed = ((kept as f64 * self.server.prefix_reuse) as u64).max(job.shared);
        }
        job.scheduled_ms.get_or_insert(chosen_ms.max(job.seen_ms));
        (self.held_tokens, self.ever_claimed) = (self.held_tokens + claim, self.ever_claimed + claim);
        Some(job)
    }

    /// Runs a step, and while nothing changes more of them, up to `until_ms`. Gives the jobs that ended, at `now_ms`.
    pub fn advance(&mut self, until_ms: f64) -> Vec<Job> {
        let is_ahead = self.server.plans_ahead && self.running() > 0;
        let chosen_ms = if is_ahead { self.last_step.0 } else { self.now_ms };
        self.leaving = if is_ahead { self.leaving } else { (0, 0) };
        let has_preempted = self.preempt();
        let taken = if self.server.is_prompt_budget { 0 } else { self.decoding.len() as u64 };
        let mut budget = u64::from(self.server.token_budget).saturating_sub(taken).max(1);
        let (mut prefill, mut prefill_contexts, mut starting) = (Work::default(), 0, Vec::new());
        while budget > 0 && (self.prefilling.is_some() || !has_preempted) {
            let Some(mut job) = self.prefilling.take().or_else(|| self.admit(chosen_ms, starting.len()))
            else {
                break;
            };
            let length = job.prompt + job.made;
            let to = length.min(job.computed + budget);
            prefill += Work::prefill(job.computed as f64, to as f64, length as f64);
            (budget, prefill_contexts, job.computed) =
                (budget - (to - job.computed), prefill_contexts + to, to);
            if to == length { starting.push(job) } else { self.prefilling = Some(job) }
        }
        let requests = self.running() + starting.len();
        let step =
            Work::step(requests as f64, (self.contexts + prefill_contexts) as f64, self.server.costs.bend)
                + prefill;
        let is_settled = requests == self.decoding.len()
            && self
                .waiting
                .front()
                .is_none_or(|job| job.arrived_ms <= chosen_ms && self.leaving.0 == 0 && !has_preempted);
        self.run(step, if is_settled { until_ms } else { f64::MIN });
        for job in starting {
            self.start_decoding(job);
        }
        self.peaks = Peaks {
            running: self.peaks.running.max(requests as f64),
            kv_tokens: self.peaks.kv_tokens.max(self.held_tokens as f64),
        };
        self.take_ended()
    }

    fn run(&mut self, mut step: Work, until_ms: f64) {
        let (jobs, growth) = (self.decoding.len() as u64, self.growth(self.decoding.len()));
        let mut ms = self.server.costs.ms(&step) * self.server.slowdown;
        let slower_by = self.server.costs.each[Term::KvToken] * jobs as f64 * self.server.slowdown;
        let (first, mut began_ms) = (self.step_ends_ms.len(), self.now_ms);
        while self.step_ends_ms.len() == first
            || (self.now_ms < until_ms
                && self.step_ends_ms.len() < self.next_end.min(first + LONGEST_STRIDE)
                && self.fits(growth))
        {
            began_ms = self.now_ms;
            self.now_ms += ms.max(SHORTEST_STEP_MS);
            self.step_ends_ms.push(self.now_ms);
            self.held_tokens += growth;
            ms += slower_by;
        }
        let steps = (self.step_ends_ms.len() - first) as u64;
        (self.contexts, self.ever_claimed) =
            (self.contexts + steps * jobs, self.ever_claimed + steps * growth);
        step[Term::KvToken] += ((steps - 1) * jobs) as f64 / 2.0;
        self.work += step * steps as f64;
        self.last_step = (began_ms, step);
    }

    fn start_decoding(&mut self, mut job: Job) {
        job.work_at_first = if job.runs.is_empty() { self.work } else { job.work_at_first };
        job.runs.push(self.step_ends_ms.len() - 1..usize::MAX);
        self.contexts += job.prompt + job.made + 1;
        self.held_tokens += self.growth(1);
        self.next_end = self.next_end.min(job.ends_before());
        self.decoding.push(job);
    }

    fn take_ended(&mut self) -> Vec<Job> {
        let (step, held_before, mut ended) = (self.step_ends_ms.len(), self.held_tokens, Vec::new());
        if step >= self.next_end {
            let mut place = 0;
            self.next_end = usize::MAX;
            while let Some(ends_before) = self.decoding.get(place).map(Job::ends_before) {
                if ends_before <= step {
                    ended.push(self.stop_decoding(place));
                } else {
                    (self.next_end, place) = (self.next_end.min(ends_before), place + 1);
                }
            }
        }
        self.leaving = (ended.len(), held_before - self.held_tokens);
        ended
    }
}
