//! A continuously batching server on tokio's paused clock. Its faults are mechanisms, not outputs.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::time::Instant;

use super::profile::{Injected, Profile};

const BLOCK: usize = 16;
const SHORTEST_REMEMBERED: usize = 200;
const WORD_EVENT: &str = "data:{\"choices\":[{\"text\":\" word\"}]}\n\n";

pub struct Job {
    pub text: String,
    pub input: usize,
    pub output: usize,
    pub streams: bool,
    /// Nothing is delivered before this.
    pub held_until: Instant,
    /// Absent for another client's request.
    pub reply: Option<UnboundedSender<(Instant, Bytes)>>,
}

/// Until when the frontend's one thread is taken.
pub type Blocked = Arc<Mutex<Instant>>;

struct Sequence {
    job: Job,
    slot: usize,
    cached: usize,
    /// Of the prompt, and after a preemption of the answer too.
    read: usize,
    to_read: usize,
    made: usize,
    sent: usize,
    /// What it says in place of each word.
    corruption: Option<String>,
}

impl Sequence {
    fn is_abandoned(&self) -> bool {
        self.job.reply.as_ref().is_some_and(UnboundedSender::is_closed)
    }
}

pub struct Engine {
    profile: Profile,
    /// How many times as slow as the profile says this replica is.
    slowdown: f64,
    blocked: Blocked,
    rng: ChaCha8Rng,
    origin: Instant,
    /// Finer than tokio's timers, so that their rounding does not add up.
    now_ms: f64,
    waiting: VecDeque<Sequence>,
    running: Vec<Sequence>,
    /// The least recently used first.
    idle_slots: VecDeque<usize>,
    cells: Vec<usize>,
    prompts: VecDeque<String>,
    begun: usize,
    frontend_free_ms: f64,
    next_hiccup_ms: f64,
    next_pause_ms: f64,
    idle_ms: f64,
    heat_ms: f64,
    /// Whether the neighbour is at work, and until when.
    neighbour: (bool, f64),
}

impl Engine {
    pub fn new(profile: Profile, replica: usize, blocked: Blocked) -> Self {
        let is_used =
            profile.defects.iter().any(|one| matches!(one, Injected::UnifiedCache { is_used: true, .. }));
        let mut rng = ChaCha8Rng::seed_from_u64(profile.seed.wrapping_add(replica as u64));
        let slowdown = |defect: &Injected| match defect {
            Injected::SlowReplica { slowdown } if replica == 1 => *slowdown,
            _ => 1.0,
        };
        Self {
            slowdown: profile.defects.iter().map(slowdown).product(),
            blocked,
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
            next_hiccup_ms: profile.pause_every_ms * rng.random::<f64>(),
            next_pause_ms: 1e3 * rng.random::<f64>(),
            idle_ms: 0.0,
            heat_ms: 0.0,
            neighbour: (rng.random(), 0.0),
            rng,
            profile,
        }
    }

    pub async fn serve(mut self, mut jobs: UnboundedReceiver<Job>) {
        let queued = |job: Job| Sequence {
            to_read: job.input,
            job,
            slot: 0,
            cached: 0,
            read: 0,
            made: 0,
            sent: 0,
            corruption: None,
        };
        loop {
            self.idle_ms = 0.0;
            if self.waiting.is_empty() && self.running.is_empty() {
                let Some(job) = jobs.recv().await else { return };
                self.waiting.push_back(queued(job));
                let now_ms = self.origin.elapsed().as_secs_f64() * 1e3;
                (self.idle_ms, self.now_ms) = (now_ms - self.now_ms, now_ms);
            }
            self.waiting.extend(std::iter::from_fn(|| jobs.try_recv().ok()).map(queued));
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
        if !self.profile.has(Injected::IgnoredHangUps) {
            self.waiting.retain(|sequence| !sequence.is_abandoned());
            let gone = self.running.extract_if(.., |sequence| sequence.is_abandoned());
            self.idle_slots.extend(gone.map(|sequence| sequence.slot));
        }
    }

    /// What a sequence takes of the KV cache.
    fn footprint(&self, sequence: &Sequence) -> usize {
        let answer =
            if self.profile.has(Injected::ReservedCache) { sequence.job.output } else { sequence.made + 1 };
        (sequence.job.input + answer).next_multiple_of(BLOCK)
    }

    /// Preempts the youngest until the rest fit, and gives the tokens that are then free; none if any was preempted.
    fn make_room(&mut self) -> usize {
        let mut used: usize = self.running.iter().map(|sequence| self.footprint(sequence)).sum();
        let free = self.profile.kv_tokens.saturating_sub(used);
        while used > self.profile.kv_tokens && self.running.len() > 1 {
            let youngest = self.running.pop().unwrap();
            used -= self.footprint(&youngest);
            self.idle_slots.push_back(youngest.slot);
            self.waiting.push_front(Sequence {
                read: 0,
                to_read: youngest.job.input + youngest.made,
                ..youngest
            });
        }
        free
    }

    fn admit(&mut self, free: &mut usize) -> Option<()> {
        self.idle_slots.front()?;
        let rest = free.checked_sub(self.footprint(self.waiting.front()?));
        *free = rest.or(self.running.is_empty().then_some(0))?;
        let mut sequence = Sequence { slot: self.idle_slots.pop_front()?, ..self.waiting.pop_front()? };
        if sequence.made == 0 {
            sequence.cached = self.look_up(&sequence.job);
            (sequence.read, sequence.corruption) = (sequence.cached, self.corruption());
            self.begun += 1;
        }
        self.running.push(sequence);
        Some(())
    }

    /// The cached tokens of the prompt, which is then remembered.
    fn look_up(&mut self, job: &Job) -> usize {
        if job.input < SHORTEST_REMEMBERED || job.reply.is_none() || self.profile.has(Injected::NoPrefixReuse)
        {
            return 0;
        }
        // In words, since their lengths differ from run to run and a seed must always take the same course.
        let own = || job.text.split(' ').skip(1);
        let common = |known: &String| known.split(' ').skip(1).zip(own()).take_while(|(a, b)| a == b).count();
        let common = self.prompts.iter().map(common).max().filter(|words| *words > 8).unwrap_or(0);
        self.prompts.push_front(job.text.clone());
        self.prompts.truncate(self.profile.remembered_prompts);
        ((common as f64 * self.profile.tokens_per_word) as usize).min(job.input - 1) / BLOCK * BLOCK
    }

    fn corruption(&mut self) -> Option<String> {
        self.profile.defects.iter().find_map(|defect| match *defect {
            Injected::Corruption { above, share, leaks }
                if self.running.len() >= above && self.rng.random_bool(share) =>
            {
                // The end of a neighbour's prompt.
                let text = &self.running.last()?.job.text;
                Some(if leaks { text[text.len().saturating_sub(80)..].to_owned() } else { "!".into() })
            }
            _ => None,
        })
    }

    /// One step: a token for each stream, and prompts up to the chunk. Gives its undisturbed time.
    fn compute(&mut self) -> f64 {
        let Profile { step_ms, prefill_ms, decode_ms, attention_cells, chunk, tokens_a_step, .. } =
            self.profile;
        let (mut ms, mut budget, mut place, mut free) = (step_ms, chunk, 0, self.make_room());
        let unified = self.profile.defects.iter().find_map(|defect| match defect {
            Injected::UnifiedCache { flash, .. } => Some(*flash),
            _ => None,
        });
        let all_cells: usize = unified.map_or(0, |_| self.cells.iter().sum());
        let is_whole = self.profile.has(Injected::WholePrefill);
        while place < self.running.len() || (budget > 0 && self.admit(&mut free).is_some()) {
            let running = &mut self.running[place];
            place += 1;
            let rest = running.to_read - running.read;
            if rest > 0 {
                let rows = if is_whole && budget > 0 { rest } else { rest.min(budget) };
                let foreign = if unified == Some(false) {
                    all_cells.saturating_sub(self.cells[running.slot])
                } else {
                    0
                };
                ms += rows as f64
                    * prefill_ms
                    * (1.0 + (running.read + rows / 2 + foreign) as f64 / attention_cells);
                (running.read, budget) = (running.read + rows, budget.saturating_sub(rows));
                running.made = (running.made + usize::from(rows == rest)).min(running.job.output);
            } else {
                ms += decode_ms * (1.0 + (running.job.input + running.made) as f64 / attention_cells);
                running.made = (running.made + tokens_a_step).min(running.job.output);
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
        let mut ms = work_ms * self.slowdown * (1.0 + profile.jitter * rng.random_range(-1.0..1.0));
        ms *= if self.neighbour.0 { profile.neighbour } else { 1.0 };
        let mut added_ms = std::mem::take(&mut profile.cold_ms);
        for defect in &profile.defects {
            match *defect {
                Injected::Drift { per_request, per_second } => {
                    ms *= 1.0 + per_request * self.begun as f64 + per_second * self.now_ms / 1e3
                }
                Injected::Cliff { above, slowdown } if self.running.len() > above => ms *= slowdown,
                Injected::Throttle { after_ms, slowdown } => {
                    // One stream leaves much of a device idle, and a rest cools it three times as fast as work heats it.
                    let load = (self.running.len() as f64 / 8.0).min(1.0);
                    let change = ms * (2.0 * load - 1.0) - 3.0 * self.idle_ms;
                    self.heat_ms = (self.heat_ms + change).clamp(0.0, 1.2 * after_ms);
                    ms *= if self.heat_ms >= after_ms { slowdown } else { 1.0 };
                }
                Injected::Sleep { after_ms, waking_ms } if self.idle_ms >= after_ms => added_ms += waking_ms,
                Injected::Pauses { every_ms, ms } if self.now_ms >= self.next_pause_ms => {
                    added_ms += if self.idle_ms < 50.0 { ms * rng.random_range(0.7..1.3) } else { 0.0 };
                    self.next_pause_ms = self.now_ms + every_ms * rng.random_range(0.92..1.08);
                }
                _ => {}
            }
        }
        if self.next_hiccup_ms <= self.now_ms {
            self.next_hiccup_ms = self.now_ms + 2.0 * profile.pause_every_ms * rng.random::<f64>();
            added_ms += rng.random_range(10.0..100.0);
        }
        ms + added_ms
    }

    fn emit(&mut self) {
        let (mut clump, mut token_ms) = (1, 0.0);
        for defect in &self.profile.defects {
            match *defect {
                Injected::Buffer { tokens } => clump = tokens,
                Injected::SlowFrontend { token_ms: own } => token_ms = own,
                _ => {}
            }
        }
        let (mut running, blocked) = (std::mem::take(&mut self.running), *self.blocked.lock().unwrap());
        running.retain_mut(|running| {
            let (fresh, is_done) = (running.made - running.sent, running.made == running.job.output);
            if is_done || (running.job.streams && fresh >= clump) {
                running.sent = running.made;
                if let Some(reply) = running.job.reply.as_ref().filter(|reply| !reply.is_closed()) {
                    let events = if running.job.streams { fresh as f64 } else { 1.0 };
                    self.frontend_free_ms = self.frontend_free_ms.max(self.now_ms) + token_ms * events;
                    let sent = self.instant(self.frontend_free_ms).max(blocked);
                    let arrives = sent + Duration::from_secs_f64(self.profile.round_trip_ms / 1e3);
                    let _ = reply
                        .send((arrives.max(running.job.held_until), self.bytes(running, fresh, is_done)));
                }
            }
            self.idle_slots.extend(is_done.then_some(running.slot));
            !is_done
        });
        self.running = running;
    }

    fn bytes(&self, running: &Sequence, fresh: usize, is_done: bool) -> Bytes {
        let (job, word) = (&running.job, running.corruption.as_deref());
        if job.streams && !is_done && fresh == 1 && word.is_none() {
            return Bytes::from_static(WORD_EVENT.as_bytes());
        }
        let word = word.unwrap_or(" word");
        let usage = || {
            let cached = if self.profile.counts_all_as_cached { job.input - 1 } else { running.cached };
            let details = format!(r#","prompt_tokens_details":{{"cached_tokens":{cached}}}"#);
            let details = if self.profile.counts_cached { &details[..] } else { "" };
            format!(
                r#""usage":{{"prompt_tokens":{},"completion_tokens":{}{details}}}"#,
                job.input, running.made
            )
        };
        let events = || WORD_EVENT.replace(" word", word).repeat(fresh);
        let ending = r#""choices":[{"finish_reason":"length""#;
        match (job.streams, is_done) {
            (true, false) => events(),
            (true, true) => format!("{}data: {{{ending}}}],{}}}\n\ndata: [DONE]\n\n", events(), usage()),
            (false, _) => {
                format!(r#"{{{ending},"message":{{"content":"{}"}}}}],{}}}"#, word.repeat(fresh), usage())
            }
        }
        .into()
    }
}
