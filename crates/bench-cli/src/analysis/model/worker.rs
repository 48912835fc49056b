//! One modelled worker. It plans all the steps up to its next event at once, and an arrival cuts that plan short.
//! It shares nothing with the simulated servers that test it.

use std::collections::VecDeque;

use super::cache::{Cache, tokens_of};
use super::job::Job;
use super::router::is_overloaded;
use super::server::{Pool, Prompts};
use crate::data::costs::{Extras, Term, Work};
use crate::data::model::Scheduler;

/// So that time moves on, whatever the costs.
const SHORTEST_STEP_MS: f64 = 1e-3;
/// An idle scheduler takes about so long to launch a step, and only then plans the next. If prompts go first, that
/// decides whether a burst's first request gets a step ahead of the others.
const LAUNCH_MS: f64 = 0.5;
/// Within so many steps, their time is taken to grow along a line.
const LONGEST_STRIDE: u64 = 1024;

/// The most that a worker met.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Peaks {
    pub running: f64,
    pub kv_tokens: f64,
    /// The tokens that entered the cache between two uses of a prefix that stayed in it.
    pub prefix_distance: f64,
    pub loads_prefixes: bool,
    /// For how long a router that shuns overloaded workers had cause to, and how long the load lasted.
    pub overloaded_ms: f64,
    pub length_ms: f64,
}

/// Steps with the same requests, each a little longer than the last.
#[derive(Clone, Copy)]
struct Stride {
    steps: u64,
    /// Of a step, on average.
    work: Work,
    first_ms: f64,
    longer_by_ms: f64,
    /// The streams get tokens from them.
    decodes: bool,
}

impl Stride {
    fn ms_for(&self, steps: u64) -> f64 {
        let steps = steps as f64;
        steps * (self.first_ms + self.longer_by_ms * (steps - 1.0) / 2.0)
    }
}

/// What a worker does next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    Finish,
    Plan,
}

pub struct Worker<'a> {
    pool: &'a Pool,
    extras: Extras,
    pub cache: Cache,
    pub peaks: Peaks,
    /// When the stride under way began, or else when the worker is ready for the next.
    now_ms: f64,
    stride: Option<Stride>,
    /// The steps that gave the streams tokens, when the last ended, and when the last step of any kind began.
    pub steps: u64,
    last_token_ms: f64,
    last_began_ms: f64,
    /// Nothing ran before that step.
    was_idle: bool,
    /// When the latest of them ended, where every token's time is wanted.
    step_ends_ms: Option<VecDeque<f64>>,
    waiting: VecDeque<Job>,
    prefilling: Option<Job>,
    /// Their prompts end in the step under way.
    starting: Vec<Job>,
    /// In the order of admission.
    decoding: Vec<Job>,
    /// The contexts of the decoding jobs, and what a step adds to those.
    contexts: f64,
    growth: f64,
    /// What the running jobs hold beyond their paths.
    loose: f64,
    /// The jobs that ended in the last step and their tokens. One who plans ahead has not yet seen them go.
    leaving: (usize, u64),
    work: Work,
}

impl<'a> Worker<'a> {
    pub fn new(pool: &'a Pool, extras: Extras, times_every_token: bool) -> Self {
        Self {
            pool,
            extras,
            cache: pool.cache.empty_cache(),
            peaks: Peaks::default(),
            now_ms: 0.0,
            stride: None,
            steps: 0,
            last_token_ms: 0.0,
            last_began_ms: 0.0,
            was_idle: false,
            step_ends_ms: times_every_token.then(VecDeque::new),
            waiting: VecDeque::new(),
            prefilling: None,
            starting: Vec::new(),
            decoding: Vec::new(),
            contexts: 0.0,
            growth: 0.0,
            loose: 0.0,
            leaving: (0, 0),
            work: Work::default(),
        }
    }

    fn running(&self) -> usize {
        self.decoding.len() + self.starting.len() + usize::from(self.prefilling.is_some())
    }

    pub fn is_overloaded(&self) -> bool {
        is_overloaded(self.waiting.len(), &self.cache)
    }

    /// Absent while it is idle.
    pub fn next_turn(&self) -> Option<(f64, Turn)> {
        match &self.stride {
            Some(stride) => Some((self.now_ms + stride.ms_for(stride.steps), Turn::Finish)),
            None => (self.running() > 0 || !self.waiting.is_empty()).then_some((self.now_ms, Turn::Plan)),
        }
    }

    pub fn submit(&mut self, mut job: Job, at_ms: f64) {
        self.catch_up(at_ms);
        if self.next_turn().is_none() {
            self.now_ms = self.now_ms.max(at_ms + self.pool.waking_ms);
        }
        let done = |stride: Stride| stride.work * ((at_ms - self.now_ms) / stride.first_ms).clamp(0.0, 1.0);
        job.work_at_arrival = self.work + self.stride.map(done).unwrap_or_default();
        if self.stride.is_none() {
            self.now_ms = self.now_ms.max(at_ms);
        }
        (job.arrived_ms, job.seen_ms) =
            (at_ms, self.now_ms + self.stride.map_or(0.0, |stride| stride.first_ms));
        self.waiting.push_back(job);
    }

    /// Takes out a job whose client has left.
    pub fn abort(&mut self, id: usize, at_ms: f64) -> Option<Job> {
        self.catch_up(at_ms);
        let place = |jobs: &[Job]| jobs.iter().position(|job| job.id == id);
        let mut job = match (place(&self.decoding), place(&self.starting)) {
            (Some(place), _) => self.stop_decoding(place),
            (_, Some(place)) => self.starting.remove(place),
            _ => match self.prefilling.take_if(|job| job.id == id) {
                Some(job) => job,
                None => return self.waiting.remove(self.waiting.iter().position(|job| job.id == id)?),
            },
        };
        self.let_go(&mut job, false);
        Some(job)
    }

    /// All jobs that have not ended by then.
    pub fn drain(&mut self, at_ms: f64) -> Vec<Job> {
        self.catch_up(at_ms);
        let mut jobs: Vec<Job> =
            (0..self.decoding.len()).rev().map(|place| self.stop_decoding(place)).collect();
        jobs.extend(self.starting.drain(..).chain(self.prefilling.take()).chain(self.waiting.drain(..)));
        jobs
    }

    /// What a running job holds beyond its path: its answer.
    fn claim(&self, job: &Job) -> f64 {
        let answer = if self.pool.reserves_output { job.output as f64 } else { job.made() };
        answer - (tokens_of(&job.path) - job.prompt) as f64
    }

    fn hold_more(&mut self, tokens: f64) {
        self.loose += tokens;
        self.cache.set_loose(self.loose.round() as u64);
    }

    /// What the cache grows by in a step.
    fn room_for_a_step(&self) -> f64 {
        if self.pool.reserves_output { 0.0 } else { self.growth }
    }

    /// Its context stays in the cache until others need the room. A job that `resumes` looks for all of it.
    fn let_go(&mut self, job: &mut Job, resumes: bool) {
        self.hold_more(-self.claim(job));
        let answer = (job.prompt + job.made() as u64).saturating_sub(tokens_of(&job.path)) as u32;
        let is_apart = !resumes && !self.pool.cache.keeps_answers;
        self.cache.release_with(&job.path, answer, is_apart.then_some(u64::MAX / 2 - job.id as u64));
        if let Some(last) = job.path.last_mut() {
            last.tokens = last.tokens.saturating_add(answer);
        }
    }

    fn start_decoding(&mut self, mut job: Job) {
        if job.steps_done == 0 {
            job.work_at_first = self.work;
        }
        let before = self.claim(&job);
        (job.steps_done, job.decodes_from) = (job.steps_done + 1, self.steps);
        job.token_times_ms.push(self.now_ms);
        self.hold_more(self.claim(&job) - before);
        self.contexts += job.prompt as f64 + job.made();
        self.growth += job.tokens_per_step();
        self.decoding.push(job);
    }

    fn stop_decoding(&mut self, place: usize) -> Job {
        let mut job = self.decoding.remove(place);
        let steps = self.steps - job.decodes_from;
        match &self.step_ends_ms {
            Some(ends) => job.token_times_ms.extend(ends.range(ends.len() - steps as usize..)),
            None => job.token_times_ms.extend((steps > 0).then_some(self.last_token_ms)),
        }
        (job.steps_done, job.work_at_end) = (job.steps_done + steps, self.work);
        self.contexts -= job.prompt as f64 + job.made();
        self.growth -= job.tokens_per_step();
        job
    }

    /// The latest jobs make room for the others' next tokens, and later compute their contexts again.
    fn preempt(&mut self) -> bool {
        let mut has_preempted = false;
        while self.running() > 1 && (self.cache.free() as f64) < self.room_for_a_step().round() {
            let mut job =
                self.prefilling.take().unwrap_or_else(|| self.stop_decoding(self.decoding.len() - 1));
            job.shared = if job.steps_done > 0 { u64::MAX } else { job.computed };
            self.let_go(&mut job, true);
            self.waiting.push_front(job);
            has_preempted = true;
        }
        has_preempted
    }

    /// The next job, if it has room, and the tokens that it gets from the cache's slower tier.
    fn admit(&mut self, chosen_ms: f64) -> Option<(Job, u64)> {
        let job = self.waiting.front().filter(|job| job.arrived_ms <= chosen_ms)?;
        let running = self.running() + self.leaving.0;
        let has_place = self.pool.max_running.is_none_or(|most| running < most as usize);
        let claim = self.claim(job);
        let needed =
            (self.cache.room_for(&job.path) + self.leaving.1) as f64 + claim + self.room_for_a_step();
        // Alone, a job runs even if it is too large: the real cache may be larger than any load has shown.
        if running > 0 && !(has_place && needed <= self.cache.free() as f64) {
            return None;
        }
        let mut job = self.waiting.pop_front()?;
        let (found, length) = (self.cache.find(&job.path), tokens_of(&job.path));
        let [hit, loaded] = self.pool.cache.hit(found, job.shared, length);
        let is_new = job.scheduled_ms.is_none();
        let hit = if is_new { *job.cached.get_or_insert(hit) } else { hit };
        job.computed = if self.pool.prompts == Prompts::Received { length - 1 } else { hit.min(length - 1) };
        if is_new && hit * 10 > length {
            self.peaks.prefix_distance = self.peaks.prefix_distance.max(found.distance as f64);
            self.peaks.loads_prefixes |= loaded > 0;
        }
        job.scheduled_ms.get_or_insert(chosen_ms.max(job.seen_ms));
        self.cache.hold(&job.path);
        self.hold_more(claim);
        Some((job, loaded))
    }

    /// Fills a step's budget with prompts. Gives their work, and their contexts at its end.
    fn schedule_prompts(&mut self, chosen_ms: f64, admits: bool) -> (Work, f64) {
        let is_shared = self.pool.scheduler == Scheduler::Mixed && !self.pool.is_prompt_budget;
        let taken = if is_shared { self.decoding.len() as u64 } else { 0 };
        let mut budget = u64::from(self.pool.token_budget).saturating_sub(taken).max(1);
        let (mut work, mut contexts) = (Work::default(), 0);
        while budget > 0 && (self.prefilling.is_some() || admits) {
            let under_way = self.prefilling.take().map(|job| (job, 0));
            let Some((mut job, loaded)) = under_way.or_else(|| self.admit(chosen_ms)) else { break };
            let length = tokens_of(&job.path);
            let to = length.min(job.computed + budget);
            work += Work::prefill(job.computed as f64, to as f64, length as f64);
            work[Term::LoadedToken] += loaded as f64;
            (budget, contexts, job.computed) = (budget - (to - job.computed), contexts + to, to);
            if to == length { self.starting.push(job) } else { self.prefilling = Some(job) }
        }
        if self.pool.prompts != Prompts::Computed {
            return (Work::default(), self.starting.iter().map(|job| job.computed as f64).sum());
        }
        if contexts > 0 {
            let is_mixed = self.pool.scheduler == Scheduler::Mixed && !self.decoding.is_empty();
            work += Work::prompt_steps(1.0, work[Term::PromptToken], is_mixed);
        }
        (work, contexts as f64)
    }

    /// Chooses the next step, and while nothing would change more of them.
    pub fn plan(&mut self) {
        let is_ahead = self.pool.plans_ahead && self.running() > 0;
        let launch_ms = if self.was_idle { LAUNCH_MS } else { 0.0 };
        let chosen_ms =
            if is_ahead { (self.last_began_ms + launch_ms).min(self.now_ms) } else { self.now_ms };
        self.was_idle = self.running() == 0;
        self.leaving = if is_ahead { self.leaving } else { (0, 0) };
        let has_preempted = self.preempt();
        let (prefill, prefill_contexts) = self.schedule_prompts(chosen_ms, !has_preempted);
        let prompts = self.running() - self.decoding.len();
        let decodes = prompts == 0 || self.pool.scheduler == Scheduler::Mixed;
        let (requests, contexts) = if decodes { (self.running(), self.contexts) } else { (prompts, 0.0) };
        let is_blocked = |job: &Job| job.arrived_ms <= chosen_ms && self.leaving.0 == 0 && !has_preempted;
        let steps =
            if prompts == 0 && self.waiting.front().is_none_or(is_blocked) { self.quiet_steps() } else { 1 };
        let work_of = |step: u64| {
            let contexts = contexts + prefill_contexts + step as f64 * self.growth;
            (self.pool.costs.step_work(requests as f64, contexts) + prefill).with_extras(self.extras)
        };
        let ms = |work: &Work| (self.pool.costs.ms(work) * self.pool.slowdown).max(SHORTEST_STEP_MS);
        let only_receives =
            self.pool.prompts != Prompts::Computed && self.starting.len() + self.decoding.len() == 0;
        let first = if only_receives { Work::default() } else { work_of(0) };
        let mut stride = Stride { steps, work: first, first_ms: ms(&first), longer_by_ms: 0.0, decodes };
        if steps > 1 {
            let last = work_of(steps - 1);
            stride.longer_by_ms = (ms(&last) - stride.first_ms) / (steps - 1) as f64;
            stride.work = (first + last) * 0.5;
        }
        self.stride = Some(stride);
        self.peaks.running = self.peaks.running.max(self.running() as f64);
    }

    /// Until a job ends or the cache is full.
    fn quiet_steps(&self) -> u64 {
        let next_end = self.decoding.iter().map(Job::ends_before).min().unwrap_or(0);
        let until_full = self.cache.free() as f64 / self.room_for_a_step().max(f64::MIN_POSITIVE);
        let until_full = if self.decoding.len() > 1 { until_full as u64 } else { u64::MAX };
        next_end.saturating_sub(self.steps).min(until_full).clamp(1, LONGEST_STRIDE)
    }

    /// Leaves of the stride only the step that is under way at that time.
    fn catch_up(&mut self, at_ms: f64) {
        let Some(stride) = self.stride.filter(|stride| stride.steps > 1) else { return };
        let (mut done, mut not_done) = (0, stride.steps);
        while not_done - done > 1 {
            let middle = done.midpoint(not_done);
            if self.now_ms + stride.ms_for(middle) < at_ms { done = middle } else { not_done = middle }
        }
        self.run(&stride, done);
        self.stride = Some(Stride {
            steps: 1,
            first_ms: stride.first_ms + stride.longer_by_ms * done as f64,
            ..stride
        });
    }

    fn run(&mut self, stride: &Stride, steps: u64) {
        let began_ms = self.now_ms;
        let Some(all_but_one) = steps.checked_sub(1) else { return };
        (self.last_began_ms, self.now_ms) =
            (began_ms + stride.ms_for(all_but_one), began_ms + stride.ms_for(steps));
        self.work += stride.work * steps as f64;
        if self.pool.shuns_overload && self.pool.workers > 1 && self.is_overloaded() {
            self.peaks.overloaded_ms += self.now_ms - began_ms;
        }
        if stride.decodes {
            if let Some(ends) = &mut self.step_ends_ms {
                let needed = self.decoding.first().map_or(0, |oldest| self.steps - oldest.decodes_from);
                ends.drain(..ends.len() - needed as usize);
                ends.extend((1..=steps).map(|step| began_ms + stride.ms_for(step)));
            }
            (self.steps, self.last_token_ms) = (self.steps + steps, self.now_ms);
            self.contexts += self.growth * steps as f64;
            self.hold_more(self.room_for_a_step() * steps as f64);
        }
    }

    /// Runs the stride to its end. Gives the ids of the jobs whose prompts ended there, and the jobs that ended.
    pub fn finish(&mut self) -> (Vec<usize>, Vec<Job>) {
        if let Some(stride) = self.stride.take() {
            self.run(&stride, stride.steps);
        }
        let started = self.starting.iter().map(|job| job.id).collect();
        std::mem::take(&mut self.starting).into_iter().for_each(|job| self.start_decoding(job));
        let (held, mut ended) = (self.cache.held(), Vec::new());
        self.peaks.kv_tokens = self.peaks.kv_tokens.max(held as f64);
        let mut place = 0;
        while let Some(job) = self.decoding.get(place) {
            if job.ends_before() <= self.steps {
                let mut job = self.stop_decoding(place);
                self.let_go(&mut job, false);
                ended.push(job);
            } else {
                place += 1;
            }
        }
        self.leaving = (ended.len(), held.saturating_sub(self.cache.held()));
        if self.running() == 0 && !self.waiting.is_empty() {
            self.now_ms += self.pool.waking_ms;
        } else if self.running() == 0 && self.pool.plans_ahead && !ended.is_empty() {
            // Unless an answer lacked just one token, its end came as a surprise, and a spare step is under way.
            self.now_ms += (1.0 - 1.0 / self.pool.tokens_per_step()) * self.pool.costs.step_ms(1.0, 0.0);
        }
        (started, ended)
    }
}
