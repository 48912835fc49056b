//! A continuously batching server on tokio's paused clock. Its faults are mechanisms, not outputs.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::time::Instant;

use super::profile::{Defect, Profile};

const BLOCK: usize = 16;
const REMEMBERED_PROMPTS: usize = 4;
const TOKEN_EVENT: &str = "data: {\"choices\":[{\"delta\":{\"content\":\" word\"}}]}\n\n";

pub struct Job {
    pub text: String,
    pub input: usize,
    pub output: usize,
    pub streams: bool,
    /// Nothing is delivered before this.
    pub held_until: Instant,
    pub reply: UnboundedSender<(Instant, Bytes)>,
}

struct Running {
    job: Job,
    slot: usize,
    cached: usize,
    read: usize,
    made: usize,
    sent: usize,
}

pub struct Engine {
    profile: Profile,
    rng: ChaCha8Rng,
    origin: Instant,
    /// Finer than tokio's timers, so that their rounding does not add up.
    now_ms: f64,
    waiting: VecDeque<Job>,
    running: Vec<Running>,
    /// The least recently used first.
    idle_slots: VecDeque<usize>,
    cells: Vec<usize>,
    prompts: VecDeque<String>,
    begun: usize,
    frontend_free_ms: f64,
    next_pause_ms: f64,
    /// Whether the neighbour is at work, and until when.
    neighbour: (bool, f64),
}

impl Engine {
    pub fn new(profile: Profile) -> Self {
        let is_used = matches!(profile.defect, Defect::UnifiedCache { is_used: true, .. });
        let mut rng = ChaCha8Rng::seed_from_u64(profile.seed);
        Self {
            origin: Instant::now(),
            now_ms: 0.0,
            waiting: VecDeque::new(),
            running: Vec::new(),
            idle_slots: (0..profile.slots).collect(),
            cells: (0..profile.slots)
                .map(|_| if is_used { rng.random_range(200..1500) } else { 0 })
                .collect(),
            prompts: VecDeque::new(),
            begun: 0,
            frontend_free_ms: 0.0,
            next_pause_ms: profile.pause_every_ms * rng.random::<f64>(),
            neighbour: (rng.random(), 0.0),
            rng,
            profile,
        }
    }

    pub async fn serve(mut self, mut jobs: UnboundedReceiver<Job>) {
        loop {
            if self.waiting.is_empty() && self.running.is_empty() {
                let Some(job) = jobs.recv().await else { return };
                self.waiting.push_back(job);
                self.now_ms = self.origin.elapsed().as_secs_f64() * 1e3;
            }
            self.waiting.extend(std::iter::from_fn(|| jobs.try_recv().ok()));
            self.drop_abandoned();
            let work_ms = self.compute();
            self.now_ms += self.disturbed(work_ms);
            tokio::time::sleep_until(self.instant(self.now_ms)).await;
            self.emit();
        }
    }

    fn instant(&self, ms: f64) -> Instant {
        self.origin + Duration::from_secs_f64(ms / 1e3)
    }

    fn drop_abandoned(&mut self) {
        if self.profile.defect != Defect::IgnoredHangUps {
            self.waiting.retain(|job| !job.reply.is_closed());
            let gone = self.running.extract_if(.., |running| running.job.reply.is_closed());
            self.idle_slots.extend(gone.map(|running| running.slot));
        }
    }

    fn admit(&mut self) -> Option<()> {
        self.idle_slots.front()?;
        let (job, slot) = (self.waiting.pop_front()?, self.idle_slots.pop_front()?);
        // In words, since their lengths differ from run to run and a seed must always take the same course.
        let own = || job.text.split(' ').skip(1);
        let common = |known: &String| known.split(' ').skip(1).zip(own()).take_while(|(a, b)| a == b).count();
        let words = own().count() as f64;
        let uncommon = words - self.prompts.iter().map(common).max().unwrap_or(0) as f64;
        let cached = match self.profile.defect {
            Defect::NoPrefixReuse => 0,
            Defect::FalseHits => job.input * 3 / 4,
            _ if uncommon > 0.9 * words => 0,
            _ => (job.input - 1).saturating_sub((uncommon * self.profile.tokens_per_word) as usize),
        } / BLOCK
            * BLOCK;
        self.prompts.push_front(job.text.clone());
        self.prompts.truncate(REMEMBERED_PROMPTS);
        self.begun += 1;
        self.running.push(Running { job, slot, cached, read: cached, made: 0, sent: 0 });
        Some(())
    }

    /// One step: a token for each stream, and prompts up to the chunk. Gives its undisturbed time.
    fn compute(&mut self) -> f64 {
        let Profile { step_ms, prefill_ms, decode_ms, attention_cells, chunk, defect, .. } = self.profile;
        let (mut ms, mut budget, mut place) = (step_ms, chunk, 0);
        let all_cells: usize =
            if matches!(defect, Defect::UnifiedCache { .. }) { self.cells.iter().sum() } else { 0 };
        while place < self.running.len() || (budget > 0 && self.admit().is_some()) {
            let running = &mut self.running[place];
            place += 1;
            let rest = running.job.input - running.read;
            let foreign = all_cells.saturating_sub(self.cells[running.slot]) as f64;
            if rest > 0 {
                let rows = if defect == Defect::WholePrefill && budget > 0 { rest } else { rest.min(budget) };
                let is_flash = matches!(defect, Defect::UnifiedCache { flash: true, .. });
                let cells = (running.read + rows / 2) as f64 + if is_flash { 0.0 } else { foreign };
                ms += rows as f64 * prefill_ms * (1.0 + cells / attention_cells);
                (running.read, budget) = (running.read + rows, budget.saturating_sub(rows));
                running.made = usize::from(rows == rest);
            } else {
                ms += decode_ms * (1.0 + (running.read + running.made) as f64 / attention_cells);
                running.made = (running.made + self.profile.tokens_a_step).min(running.job.output);
            }
            self.cells[running.slot] = running.read + running.made;
        }
        // Decoding is bound by memory, and a shared buffer is read once a step.
        ms + step_ms * all_cells as f64 / (2.0 * attention_cells)
    }

    fn disturbed(&mut self, work_ms: f64) -> f64 {
        let (profile, rng) = (&mut self.profile, &mut self.rng);
        while self.neighbour.1 <= self.now_ms {
            self.neighbour = (!self.neighbour.0, self.neighbour.1 + rng.random_range(1e3..12e3));
        }
        let mut ms = work_ms * (1.0 + profile.jitter * rng.random_range(-1.0..1.0));
        ms *= if self.neighbour.0 { profile.neighbour } else { 1.0 };
        if let Defect::Drift { per_request, per_second } = profile.defect {
            ms *= 1.0 + per_request * self.begun as f64 + per_second * self.now_ms / 1e3;
        }
        if self.next_pause_ms <= self.now_ms {
            self.next_pause_ms = self.now_ms + 2.0 * profile.pause_every_ms * rng.random::<f64>();
            ms += rng.random_range(20.0..300.0);
        }
        ms + std::mem::take(&mut profile.cold_ms)
    }

    fn emit(&mut self) {
        let mut running = std::mem::take(&mut self.running);
        running.retain_mut(|running| {
            let (fresh, is_done) = (running.made - running.sent, running.made == running.job.output);
            let is_due = match self.profile.defect {
                _ if !running.job.streams => false,
                Defect::Buffer { tokens } => fresh >= tokens,
                _ => fresh > 0,
            };
            if is_due || is_done {
                self.deliver(running, is_done);
            }
            self.idle_slots.extend(is_done.then_some(running.slot));
            !is_done
        });
        self.running = running;
    }

    fn deliver(&mut self, running: &mut Running, is_done: bool) {
        let (job, fresh) = (&running.job, running.made - running.sent);
        running.sent = running.made;
        if job.reply.is_closed() {
            return;
        }
        let usage = || {
            let details = format!(r#","prompt_tokens_details":{{"cached_tokens":{}}}"#, running.cached);
            let details = if self.profile.counts_cached { &details[..] } else { "" };
            format!(
                r#""usage":{{"prompt_tokens":{},"completion_tokens":{}{details}}}"#,
                job.input, running.made
            )
        };
        let bytes = match (job.streams, is_done) {
            (true, false) => TOKEN_EVENT.repeat(fresh),
            (true, true) => format!("{}data: {{{}}}\n\ndata: [DONE]\n\n", TOKEN_EVENT.repeat(fresh), usage()),
            (false, _) => {
                let message = format!(r#""message":{{"content":"{}"}}"#, " word".repeat(fresh));
                format!(r#"{{"choices":[{{{message},"finish_reason":"length"}}],{}}}"#, usage())
            }
        };
        let mut sent_ms = self.now_ms;
        if let Defect::SlowFrontend { token_ms } = self.profile.defect {
            let events = if job.streams { fresh as f64 } else { 1.0 };
            self.frontend_free_ms = self.frontend_free_ms.max(sent_ms) + token_ms * events;
            sent_ms = self.frontend_free_ms;
        }
        let arrives = self.instant(sent_ms + self.profile.round_trip_ms).max(job.held_until);
        let _ = job.reply.send((arrives, bytes.into()));
    }
}
