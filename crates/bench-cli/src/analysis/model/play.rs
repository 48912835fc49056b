//! Sends traffic through the modelled server, and gives the records that a run would have left.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use foldhash::HashMap;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::cache::{Segment, tokens_of};
use super::job::Job;
use super::pool::PoolInPlay;
use super::router::Ticket;
use super::server::{Drafts, LENGTH_FACTORS, Server};
use super::traffic::{Call, Session, Traffic};
use super::worker::{Peaks, Turn};
use crate::data::costs::Work;
use crate::data::exit::{Failure, Result};
use crate::data::metric::Metric;
use crate::data::plan::TokenSource;
use crate::data::record::{Outcome, Record};
use crate::data::slo::Slo;
use crate::data::units::{Micros, to_ms};

/// Of one worker: two days of steps of 10 ms.
const MOST_STEPS: u64 = 20_000_000;
/// A day at 20 a second.
pub const MOST_REQUESTS: usize = 2_000_000;
/// Sessions that are under way or behind the cap. Each takes about 2 kB, and no server holds so many.
pub const MOST_AT_ONCE: usize = 100_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    EveryChunk,
    /// Enough for every figure but ITL, and far faster.
    FirstAndLast,
}

impl Detail {
    /// The least that they can be judged by.
    pub fn for_slos(slos: &[Slo]) -> Self {
        if slos.iter().any(|slo| slo.limit_ms(Metric::Itl).is_some()) {
            Self::EveryChunk
        } else {
            Self::FirstAndLast
        }
    }
}

pub struct Served {
    pub record: Record,
    /// From the scheduler's first chance to take it until it did, and from there to its first token.
    pub waiting_ms: f64,
    pub prefill_ms: f64,
    /// All that its worker did until its first token, and from there to its last.
    pub work_before_first: Work,
    pub work_after_first: Work,
}

#[derive(Default)]
pub struct Played {
    /// Of the busiest worker.
    pub peaks: Peaks,
    pub end_us: Micros,
    pub was_cut: bool,
    /// The sessions that were still behind the cap at the deadline.
    pub unsent: u64,
}

enum Happening {
    Enter(Session),
    /// A user of a closed loop starts, with whichever session is next by then.
    Join,
    Send {
        session: u64,
        turn: usize,
        queued: Micros,
    },
    Arrive(Box<Job>),
    HangUp(usize),
    End(Box<Job>),
}

struct Ongoing {
    calls: Rc<[Call]>,
    /// For each call, how many it still waits for, and which wait for it.
    pending: Vec<(usize, Vec<usize>)>,
    unfinished: usize,
    started: Micros,
    user: u32,
}

/// A request that has been sent.
struct Flight {
    record: Record,
    /// The pool that has it.
    pool: usize,
    ticket: Ticket,
    /// What is left for the next pool, and the worker that is to do it.
    next: Option<(Box<Job>, Option<usize>)>,
    waiting_ms: f64,
    prefill_ms: f64,
}

struct Player<'a, 'b> {
    server: &'a Server,
    traffic: Traffic<'b>,
    detail: Detail,
    /// In the order in which a request passes through them.
    pools: Vec<PoolInPlay<'a>>,
    rng: ChaCha8Rng,
    /// By time, and then in the order of being planned.
    agenda: BTreeMap<(Micros, usize), Happening>,
    planned: usize,
    begun: u64,
    sent: usize,
    ongoing: HashMap<u64, Ongoing>,
    behind_cap: VecDeque<Session>,
    in_flight: HashMap<usize, Box<Flight>>,
    end_us: Micros,
}

/// `on_served` gets the requests in the order of their ends.
pub fn play(
    server: &Server,
    traffic: Traffic,
    detail: Detail,
    on_served: &mut dyn FnMut(Served) -> Result<()>,
) -> Result<Played> {
    let deadline = traffic.deadline.unwrap_or(Micros::MAX);
    let in_play = |pool| PoolInPlay::new(pool, traffic.extras, detail == Detail::EveryChunk);
    let mut player = Player {
        server,
        pools: server.prefill.iter().chain([&server.decode]).map(in_play).collect(),
        traffic,
        detail,
        rng: ChaCha8Rng::seed_from_u64(server.seed),
        agenda: BTreeMap::new(),
        planned: 0,
        begun: 0,
        sent: 0,
        ongoing: HashMap::default(),
        behind_cap: VecDeque::new(),
        in_flight: HashMap::default(),
        end_us: 0,
    };
    match player.traffic.users {
        Some(users) => player.plan_users(users)?,
        None => player.plan_entry(),
    }
    loop {
        let next = player.agenda.first_key_value().map_or(deadline, |((at, _), _)| deadline.min(*at));
        if player.advance_a_worker(next)? {
            continue;
        }
        let Some(due) = player.agenda.first_entry().filter(|due| due.key().0 < deadline) else { break };
        let ((at, _), happening) = due.remove_entry();
        player.handle(at, happening, on_served)?;
    }
    player.conclude(deadline, on_served)
}

impl Player<'_, '_> {
    fn plan(&mut self, at: Micros, happening: Happening) {
        self.planned += 1;
        self.agenda.insert((at, self.planned), happening);
    }

    fn plan_entry(&mut self) {
        if let Some(session) = self.traffic.sessions.next() {
            self.plan(session.at, Happening::Enter(session));
        }
    }

    /// The first sessions' times are the users' starts.
    fn plan_users(&mut self, users: u32) -> Result<()> {
        let first: Vec<Session> =
            self.traffic.sessions.by_ref().take((users as usize).min(MOST_AT_ONCE + 1)).collect();
        if first.len() > MOST_AT_ONCE {
            return Err(too_many_at_once());
        }
        first.iter().for_each(|session| self.plan(session.at, Happening::Join));
        let rest = std::mem::replace(&mut self.traffic.sessions, Box::new(std::iter::empty()));
        self.traffic.sessions = Box::new(first.into_iter().chain(rest));
        Ok(())
    }

    /// Gives the earliest worker its turn, if that is by `until`. What happens at one moment happens after the steps
    /// that end then, and before those that begin.
    fn advance_a_worker(&mut self, until: Micros) -> Result<bool> {
        // A plain loop: with many workers, `min_by` spent most of a prediction's time on copying its tuples.
        let (mut at_ms, mut turn, mut first) = (f64::INFINITY, Turn::Plan, None);
        for (pool, own) in self.pools.iter().enumerate() {
            for (place, worker) in own.workers.iter().enumerate() {
                if let Some((own_ms, own_turn)) = worker.next_turn()
                    && (own_ms < at_ms || (own_ms == at_ms && own_turn < turn) || first.is_none())
                {
                    (at_ms, turn, first) = (own_ms, own_turn, Some((pool, place)));
                }
            }
        }
        let Some((pool, place)) = first else { return Ok(false) };
        let (at, PoolInPlay { workers, router, .. }) = (micros(at_ms), &mut self.pools[pool]);
        if workers[place].steps > MOST_STEPS || self.sent > MOST_REQUESTS || at == Micros::MAX {
            return Err(Failure::usage(format!(
                "a predicted step may have {MOST_REQUESTS} requests and {MOST_STEPS} steps of a worker; lower --requests or --duration"
            )));
        }
        match turn {
            Turn::Plan if at < until => workers[place].plan(),
            Turn::Finish if at <= until => {
                let (started, ended) = workers[place].finish();
                for id in started {
                    self.in_flight
                        .get_mut(&id)
                        .into_iter()
                        .for_each(|flight| router.first_token(&mut flight.ticket));
                }
                ended.into_iter().for_each(|job| self.plan(at, Happening::End(Box::new(job))));
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn handle(
        &mut self,
        at: Micros,
        happening: Happening,
        on_served: &mut dyn FnMut(Served) -> Result<()>,
    ) -> Result<()> {
        let (job, outcome) = match happening {
            Happening::Enter(session) => {
                if self.ongoing.len() + self.behind_cap.len() >= MOST_AT_ONCE {
                    return Err(too_many_at_once());
                }
                self.plan_entry();
                if self.traffic.max_concurrency.is_some_and(|cap| self.ongoing.len() >= cap as usize) {
                    self.behind_cap.push_back(session);
                } else {
                    self.begin(at, session, self.ongoing.len() as u32);
                }
                return Ok(());
            }
            Happening::Join => {
                self.traffic
                    .sessions
                    .next()
                    .into_iter()
                    .for_each(|next| self.begin(at, next, self.ongoing.len() as u32));
                return Ok(());
            }
            Happening::Send { session, turn, queued } => {
                self.send(at, session, turn, queued);
                return Ok(());
            }
            Happening::Arrive(job) => {
                if let Some(flight) = self.in_flight.get(&job.id) {
                    self.pools[flight.pool].workers[flight.ticket.worker].submit(*job, to_ms(at));
                }
                return Ok(());
            }
            Happening::HangUp(id) => {
                let Some(flight) = self.in_flight.get(&id) else { return Ok(()) };
                let aborted = self.pools[flight.pool].workers[flight.ticket.worker].abort(id, to_ms(at));
                (aborted.unwrap_or(Job { id, ..Job::default() }), Outcome::CutOff)
            }
            Happening::End(job) if self.hand_over(&job, at) => return Ok(()),
            Happening::End(job) => (*job, Outcome::Ok),
        };
        let Some(mut served) = self.served(&job, outcome, at) else { return Ok(()) };
        served.record.cancelled = outcome == Outcome::CutOff;
        self.go_on(at, served.record.index, served.record.turn as usize);
        on_served(served)
    }

    fn begin(&mut self, at: Micros, session: Session, user: u32) {
        let (index, calls) = (self.begun, session.calls);
        let queued = if self.traffic.users.is_some() { 0 } else { at.saturating_sub(session.at) };
        self.begun += 1;
        let mut pending = vec![(0, Vec::new()); calls.len()];
        for (turn, call) in calls.iter().enumerate() {
            for earlier in
                call.after.iter().map(|earlier| *earlier as usize).filter(|earlier| *earlier < turn)
            {
                pending[turn].0 += 1;
                pending[earlier].1.push(turn);
            }
            if pending[turn].0 == 0 {
                let queued = if turn == 0 { queued } else { 0 };
                self.plan(
                    at.saturating_add(call.pause.max(call.not_before)),
                    Happening::Send { session: index, turn, queued },
                );
            }
        }
        self.ongoing
            .insert(index, Ongoing { unfinished: calls.len(), calls, pending, started: at - queued, user });
    }

    fn send(&mut self, at: Micros, index: u64, turn: usize, queued: Micros) {
        /// Spreads the lengths evenly, whichever of them are taken.
        const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;
        while let [(from, replicas), later @ ..] = self.traffic.serving
            && *from <= at
        {
            let pools = self.pools.iter_mut().rev().zip(self.server.layout_with(*replicas));
            pools.for_each(|(pool, workers)| pool.set_serving(workers));
            self.traffic.serving = later;
        }
        let Some(session) = self.ongoing.get(&index) else { return };
        let (server, calls, id) = (self.server, session.calls.clone(), self.sent);
        let call = &calls[turn];
        let factors = if self.traffic.extras.has_grammar {
            &server.grammar_length_factors
        } else {
            &server.length_factors
        };
        let stretch = factors[((id as f64 * GOLDEN_RATIO).fract() * LENGTH_FACTORS as f64) as usize];
        let (input, output) =
            (call.input_tokens.max(1), ((f64::from(call.output_tokens) * stretch).round() as u64).max(1));
        let record = Record {
            index,
            class: call.class.clone(),
            user: session.user,
            turn: turn as u32,
            turns: Some(calls.len() as u32).filter(|turns| *turns > 1),
            planned_us: at - queued,
            queued_us: queued,
            start_us: at,
            streamed: true,
            asked_input_tokens: Some(input),
            asked_output_tokens: output as u32,
            shared_tokens: call.shared_tokens,
            input_tokens: Some(input),
            input_source: Some(TokenSource::Server),
            ..Record::default()
        };
        let mut job = Box::new(Job {
            id,
            path: path_of(call, input, id, server.front().cache.reuse > 0.0),
            prompt: input.into(),
            output,
            steps: server.decode.drafts.map_or(output, |drafts| match call.known_steps {
                Some(steps) => u64::from(steps).max(2).min(output),
                None => steps_with(drafts, output, &mut self.rng),
            }),
            shared: tokens_of(&call.prefix).max(call.shared_tokens.into()),
            cached: call.known_hit.map(Into::into),
            ..Job::default()
        });
        let [mut worker, decoder] = call.workers.map_or([None; 2], |workers| workers.map(Some));
        let next = server.prefill.map(|_| (job.clone(), decoder));
        match next {
            Some(_) => (job.output, job.steps) = (1, 1),
            None => worker = decoder,
        }
        let (ticket, arrives) = self.dispatch(0, worker, index, job, at);
        self.sent += 1;
        self.in_flight
            .insert(id, Box::new(Flight { record, pool: 0, ticket, next, waiting_ms: 0.0, prefill_ms: 0.0 }));
        let hangs_up = call.hang_up_after.map(|wait| at.saturating_add(wait).max(arrives));
        hangs_up.into_iter().for_each(|at| self.plan(at, Happening::HangUp(id)));
    }

    /// Routes a job within a pool, and gives the time at which it arrives.
    fn dispatch(
        &mut self,
        pool: usize,
        worker: Option<usize>,
        session: u64,
        job: Box<Job>,
        at: Micros,
    ) -> (Ticket, Micros) {
        let pool = &mut self.pools[pool];
        pool.poll(at, &mut self.rng);
        let ticket = pool.route(worker, session, &job.path, &mut self.rng);
        let arrives = micros(pool.arrival_ms(ticket.worker, to_ms(at), job.prompt, &mut self.rng)).max(at);
        self.plan(arrives, Happening::Arrive(job));
        (ticket, arrives)
    }

    /// Passes a request whose prompt is computed on to the pool that decodes, if that is another.
    fn hand_over(&mut self, job: &Job, at: Micros) -> bool {
        let Some(flight) = self.in_flight.get_mut(&job.id) else { return false };
        let Some((next, worker)) = flight.next.take() else { return false };
        flight.add_times(job, at);
        let (session, from) = (flight.record.index, std::mem::take(&mut flight.ticket));
        self.pools[0].router.end(from);
        let (ticket, _) = self.dispatch(1, worker, session, next, at);
        self.in_flight.entry(job.id).and_modify(|flight| (flight.pool, flight.ticket) = (1, ticket));
        true
    }

    /// Sends what waited for that call, and after a session's last one lets the next session in.
    fn go_on(&mut self, at: Micros, index: u64, turn: usize) {
        let Some(session) = self.ongoing.get_mut(&index) else { return };
        let mut ready = Vec::new();
        for next in std::mem::take(&mut session.pending[turn].1) {
            session.pending[next].0 -= 1;
            let call = &session.calls[next];
            let due = at.saturating_add(call.pause).max(session.started.saturating_add(call.not_before));
            ready.extend((session.pending[next].0 == 0).then_some((due, next)));
        }
        session.unfinished -= 1;
        let (user, has_ended) = (session.user, session.unfinished == 0);
        for (due, turn) in ready {
            self.plan(due, Happening::Send { session: index, turn, queued: 0 });
        }
        if has_ended {
            self.ongoing.remove(&index);
            let next = if self.traffic.users.is_some() {
                self.traffic.sessions.next()
            } else {
                self.behind_cap.pop_front()
            };
            next.into_iter().for_each(|next| self.begin(at, next, user));
        }
    }

    /// The request as its client saw it by `at`.
    fn served(&mut self, job: &Job, outcome: Outcome, at: Micros) -> Option<Served> {
        let mut flight = self.in_flight.remove(&job.id)?;
        flight.add_times(job, at);
        let Flight { mut record, pool, ticket, next, waiting_ms, prefill_ms } = *flight;
        let (decode, worker) = (&self.server.decode, ticket.worker);
        self.pools[pool].router.end(ticket);
        // A token from a worker that only prefills does not reach the client.
        let times = if next.is_some() { &[][..] } else { &job.token_times_ms[..] };
        let each = decode.tokens_per_chunk.max(1) as usize;
        let is_kept = |place: &usize| {
            place + 1 == times.len()
                || if self.detail == Detail::EveryChunk { place.is_multiple_of(each) } else { *place == 0 }
        };
        record.chunks_us = (0..times.len()).filter(is_kept).map(|place| micros(times[place])).collect();
        if !times.is_empty() {
            record.only_ends = self.detail == Detail::FirstAndLast;
            (record.first_byte_us, record.first_chunk_tokens) = (record.chunks_us.first().copied(), Some(1));
            (record.output_tokens, record.output_source) =
                (Some(job.made().round() as u32), Some(TokenSource::Server));
        }
        (record.outcome, record.end_us, self.end_us) = (outcome, at, self.end_us.max(at));
        record.worker =
            (decode.workers > 1 && next.is_none()).then(|| format!("replica {}", worker + 1).into());
        Some(Served {
            waiting_ms,
            prefill_ms,
            work_before_first: job.work_at_first - job.work_at_arrival,
            work_after_first: job.work_at_end - job.work_at_first,
            record,
        })
    }

    /// Cuts off what is still under way.
    fn conclude(
        mut self,
        deadline: Micros,
        on_served: &mut dyn FnMut(Served) -> Result<()>,
    ) -> Result<Played> {
        let was_cut = !self.agenda.is_empty() || !self.ongoing.is_empty();
        let mut jobs: Vec<Job> = (self.pools.iter_mut().flat_map(|pool| &mut pool.workers))
            .flat_map(|worker| worker.drain(to_ms(deadline)))
            .collect();
        for happening in std::mem::take(&mut self.agenda).into_values() {
            if let Happening::Arrive(job) | Happening::End(job) = happening {
                jobs.push(*job);
            }
        }
        jobs.sort_by_key(|job| job.id);
        for job in jobs {
            self.served(&job, Outcome::CutOff, deadline).map_or(Ok(()), &mut *on_served)?;
        }
        let most = |pool: Option<&PoolInPlay>, of: fn(&Peaks) -> f64| {
            pool.iter().flat_map(|pool| &pool.workers).map(|worker| of(&worker.peaks)).fold(0.0, f64::max)
        };
        let (front, decode) = (self.pools.first(), self.pools.last());
        Ok(Played {
            peaks: Peaks {
                running: most(decode, |peaks| peaks.running),
                kv_tokens: most(decode, |peaks| peaks.kv_tokens),
                prefix_distance: most(front, |peaks| peaks.prefix_distance),
                loads_prefixes: most(front, |peaks| peaks.loads_prefixes.into()) > 0.0,
                overloaded_ms: most(front, |peaks| peaks.overloaded_ms)
                    .max(most(decode, |peaks| peaks.overloaded_ms)),
                length_ms: to_ms(self.end_us),
            },
            end_us: if was_cut { deadline } else { self.end_us },
            was_cut,
            unsent: self.behind_cap.len() as u64,
        })
    }
}

fn too_many_at_once() -> Failure {
    Failure::usage(format!(
        "over {MOST_AT_ONCE} requests would be waiting at once, which is the limit of a prediction; lower the load"
    ))
}

impl Flight {
    /// What its job in the current pool has come to by `at`.
    fn add_times(&mut self, job: &Job, at: Micros) {
        let scheduled_ms = job.scheduled_ms.unwrap_or(to_ms(at));
        self.waiting_ms += if job.prompt > 0 { scheduled_ms - job.seen_ms } else { 0.0 };
        if self.pool == 0 {
            self.prefill_ms = job.token_times_ms.first().map_or(0.0, |first| first - scheduled_ms);
            self.record.cached_tokens = job.cached.map(|tokens| tokens.min(job.prompt - 1) as u32);
        }
    }
}

/// Where nothing `is_reused`, each request has its prompt to itself.
fn path_of(call: &Call, input: u32, id: usize, is_reused: bool) -> Vec<Segment> {
    let is_shared = is_reused && tokens_of(&call.prefix) <= input.into();
    let mut path = Vec::with_capacity(call.prefix.len() + 1);
    path.extend(call.prefix.iter().filter(|_| is_shared));
    let strand = call.history.filter(|_| is_shared).unwrap_or(u64::MAX - id as u64);
    path.push(Segment { strand, tokens: input - tokens_of(&path) as u32 });
    path
}

/// The steps that an answer takes. The number of steps in which a sum of draws reaches a length is about normal.
fn steps_with(Drafts { mean, variance, .. }: Drafts, output: u64, rng: &mut impl Rng) -> u64 {
    let later = (output - 1) as f64;
    let overshoot = (variance + mean * mean - mean) / (2.0 * mean * mean);
    let deviation = (later * variance / mean.powi(3)).sqrt();
    let steps = later / mean + overshoot + deviation * rng.sample::<f64, _>(rand_distr::StandardNormal);
    1 + (steps.round() as u64).max(1).min(output - 1)
}

fn micros(ms: f64) -> Micros {
    (ms * 1e3).round() as Micros
}
