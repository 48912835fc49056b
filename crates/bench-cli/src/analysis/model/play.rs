//! Sends traffic through the modelled server, and gives the records that a run would have left.

use std::collections::{BTreeMap, HashMap, VecDeque};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::engine::{Engine, Job, Peaks};
use super::server::{LENGTH_FACTORS, Server};
use super::traffic::{Call, Session, Traffic};
use crate::data::costs::Work;
use crate::data::exit::{Failure, Result};
use crate::data::plan::TokenSource;
use crate::data::record::{Outcome, Record};
use crate::data::units::{Micros, to_ms};

/// Two days of steps of 10 ms, whose times take 160 MB.
const MOST_STEPS: usize = 20_000_000;
/// A day at 20 a second.
const MOST_REQUESTS: usize = 2_000_000;
/// Sessions that are under way or behind the cap. Each takes about 2 kB, and no server holds so many.
const MOST_AT_ONCE: usize = 100_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    EveryChunk,
    /// Enough for every figure but ITL, and far faster.
    FirstAndLast,
}

pub struct Served {
    pub record: Record,
    /// From the scheduler's first chance to take it until it did, and from there to its first token.
    pub waiting_ms: f64,
    pub prefill_ms: f64,
    /// All that the engine did until its first token, and from there to its last.
    pub work_before_first: Work,
    pub work_after_first: Work,
}

#[derive(Default)]
pub struct Played {
    /// Of the busiest replica.
    pub peaks: Peaks,
    pub end_us: Micros,
    pub was_cut: bool,
    /// The sessions that were still behind the cap at the deadline.
    pub unsent: u64,
}

enum Happening {
    Enter(Session),
    Send { session: u64, turn: usize, queued: Micros },
    Arrive(Box<Job>),
    HangUp(usize),
    End(Box<Job>),
}

struct Ongoing {
    calls: Vec<Call>,
    /// For each call, how many it still waits for, and which wait for it.
    pending: Vec<(usize, Vec<usize>)>,
    unfinished: usize,
    started: Micros,
    user: u32,
}

struct Player<'a, 'b> {
    server: &'a Server,
    traffic: Traffic<'b>,
    detail: Detail,
    engines: Vec<Engine<'a>>,
    /// When each replica's frontend is free.
    intake_ends_ms: Vec<f64>,
    rng: ChaCha8Rng,
    /// By time, and then in the order of being planned.
    agenda: BTreeMap<(Micros, usize), Happening>,
    planned: usize,
    entered: u64,
    begun: u64,
    sent: usize,
    ongoing: HashMap<u64, Ongoing>,
    behind_cap: VecDeque<Session>,
    /// Each request's record so far, with its replica.
    in_flight: HashMap<usize, (Record, usize)>,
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
    let mut player = Player {
        server,
        traffic,
        detail,
        engines: (0..server.replicas.max(1)).map(|_| Engine::new(server)).collect(),
        intake_ends_ms: vec![0.0; server.replicas.max(1)],
        rng: ChaCha8Rng::seed_from_u64(server.seed),
        agenda: BTreeMap::new(),
        planned: 0,
        entered: 0,
        begun: 0,
        sent: 0,
        ongoing: HashMap::new(),
        behind_cap: VecDeque::new(),
        in_flight: HashMap::new(),
        end_us: 0,
    };
    player.plan_entry();
    loop {
        let next = player.agenda.first_key_value().map_or(deadline, |((at, _), _)| deadline.min(*at));
        if player.advance_an_engine(to_ms(next))? {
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
        if self.traffic.users.is_none_or(|users| self.entered < u64::from(users))
            && let Some(session) = self.traffic.sessions.next()
        {
            self.entered += 1;
            self.plan(session.at, Happening::Enter(session));
        }
    }

    /// Runs the engine that is furthest behind, if that is before `until_ms`.
    fn advance_an_engine(&mut self, until_ms: f64) -> Result<bool> {
        let busy = || self.engines.iter().enumerate().filter(|(_, engine)| engine.has_work());
        let first = busy().min_by(|a, b| a.1.now_ms.total_cmp(&b.1.now_ms));
        let Some((replica, _)) = first.filter(|(_, engine)| engine.now_ms < until_ms) else {
            return Ok(false);
        };
        // What ends on another replica may send a request to this one.
        let others = busy().filter(|(other, _)| *other != replica).map(|(_, engine)| engine.now_ms);
        let until_ms = others.fold(until_ms, f64::min);
        let most_steps = MOST_STEPS / self.engines.len();
        let engine = &mut self.engines[replica];
        let (ended, at) = (engine.advance(until_ms), micros(engine.now_ms));
        if engine.step_ends_ms.len() > most_steps || self.sent > MOST_REQUESTS {
            return Err(Failure::usage(format!(
                "a predicted step may have {MOST_REQUESTS} requests and {MOST_STEPS} steps of the engine; lower --requests or --duration"
            )));
        }
        ended.into_iter().for_each(|job| self.plan(at, Happening::End(Box::new(job))));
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
                    return Err(Failure::usage(format!(
                        "over {MOST_AT_ONCE} requests would be waiting at once, which is the limit of a prediction; lower the load"
                    )));
                }
                self.plan_entry();
                if self.traffic.max_concurrency.is_some_and(|cap| self.ongoing.len() >= cap as usize) {
                    self.behind_cap.push_back(session);
                } else {
                    self.begin(at, session, self.ongoing.len() as u32);
                }
                return Ok(());
            }
            Happening::Send { session, turn, queued } => {
                self.send(at, session, turn, queued);
                return Ok(());
            }
            Happening::Arrive(job) => {
                if let Some((_, replica)) = self.in_flight.get(&job.id) {
                    self.engines[*replica].submit(*job, to_ms(at));
                }
                return Ok(());
            }
            Happening::HangUp(id) => {
                let aborted =
                    self.in_flight.get(&id).and_then(|(_, replica)| self.engines[*replica].abort(id));
                let Some(job) = aborted else { return Ok(()) };
                (job, Outcome::CutOff)
            }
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
        let Some(session) = self.ongoing.get(&index) else { return };
        let (server, call, id) = (self.server, &session.calls[turn], self.sent);
        let stretch =
            server.length_factors[((id as f64 * GOLDEN_RATIO).fract() * LENGTH_FACTORS as f64) as usize];
        let (input, output) =
            (call.input_tokens.max(1), ((f64::from(call.output_tokens) * stretch).round() as u32).max(1));
        let cached = ((f64::from(call.shared_tokens) * server.prefix_reuse) as u32)
            .max(server.template_tokens)
            .min(input - 1);
        let shared = if call.shares_own_history { server.template_tokens.min(cached) } else { cached };
        let record = Record {
            index,
            user: session.user,
            turn: turn as u32,
            turns: Some(session.calls.len() as u32).filter(|turns| *turns > 1),
            planned_us: at - queued,
            queued_us: queued,
            start_us: at,
            streamed: true,
            asked_input_tokens: Some(input),
            asked_output_tokens: output,
            shared_tokens: call.shared_tokens,
            input_tokens: Some(input),
            input_source: Some(TokenSource::Server),
            cached_tokens: Some(cached).filter(|cached| *cached > 0 || call.shared_tokens > 0),
            ..Record::default()
        };
        let replica = call.replica.unwrap_or(index as usize) % self.engines.len();
        let round_trip_ms = server.costs.ms(&Work::round_trip(input.into()));
        let intake_ms = server.intake_ms.min(round_trip_ms);
        let free_ms = &mut self.intake_ends_ms[replica];
        *free_ms = free_ms.max(to_ms(at)) + intake_ms * self.rng.sample::<f64, _>(rand_distr::Exp1);
        let arrives = micros(*free_ms + round_trip_ms - intake_ms).max(at);
        let hangs_up = call.hang_up_after.map(|wait| at.saturating_add(wait).max(arrives));
        self.sent += 1;
        self.in_flight.insert(id, (record, replica));
        self.plan(
            arrives,
            Happening::Arrive(Box::new(Job::new(
                id,
                input.into(),
                output.into(),
                cached.into(),
                shared.into(),
            ))),
        );
        hangs_up.into_iter().for_each(|at| self.plan(at, Happening::HangUp(id)));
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
        let (mut record, replica) = self.in_flight.remove(&job.id)?;
        let ends = &self.engines[replica].step_ends_ms;
        let seen = ends.partition_point(|end| micros(*end) <= at);
        let steps = || job.runs.iter().flat_map(|run| run.start.min(seen)..run.end.min(seen));
        let made = job.runs.iter().map(|run| run.end.min(seen).saturating_sub(run.start)).sum::<usize>();
        let each = self.server.tokens_per_chunk.max(1) as usize;
        record.chunks_us = match self.detail {
            Detail::EveryChunk => (steps().enumerate())
                .filter(|(token, _)| token.is_multiple_of(each) || token + 1 == made)
                .map(|(_, step)| micros(ends[step]))
                .collect(),
            Detail::FirstAndLast => [steps().next(), steps().next_back().filter(|_| made > 1)]
                .into_iter()
                .flatten()
                .map(|step| micros(ends[step]))
                .collect(),
        };
        if made > 0 {
            (record.first_byte_us, record.first_chunk_tokens) = (record.chunks_us.first().copied(), Some(1));
            (record.output_tokens, record.output_source) = (Some(made as u32), Some(TokenSource::Server));
        }
        (record.outcome, record.end_us, self.end_us) = (outcome, at, self.end_us.max(at));
        record.replica = (self.engines.len() > 1).then(|| format!("replica {}", replica + 1));
        let scheduled_ms = job.scheduled_ms.unwrap_or(to_ms(at));
        Some(Served {
            waiting_ms: scheduled_ms - job.seen_ms,
            prefill_ms: record.chunks_us.first().map_or(0.0, |first| to_ms(*first) - scheduled_ms),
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
        let mut jobs: Vec<Job> = self.engines.iter_mut().flat_map(Engine::drain).collect();
        for happening in std::mem::take(&mut self.agenda).into_values() {
            if let Happening::Arrive(job) | Happening::End(job) = happening {
                jobs.push(*job);
            }
        }
        jobs.sort_by_key(|job| job.id);
        for job in jobs {
            self.served(&job, Outcome::CutOff, deadline).map_or(Ok(()), &mut *on_served)?;
        }
        let most =
            |of: fn(&Peaks) -> f64| self.engines.iter().map(|engine| of(&engine.peaks)).fold(0.0, f64::max);
        Ok(Played {
            peaks: Peaks { running: most(|peaks| peaks.running), kv_tokens: most(|peaks| peaks.kv_tokens) },
            end_us: if was_cut { deadline } else { self.end_us },
            was_cut,
            unsent: self.behind_cap.len() as u64,
        })
    }
}

fn micros(ms: f64) -> Micros {
    (ms * 1e3).round() as Micros
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::costs::Costs;

    /// A step takes 10 ms, and a prompt token 0.1 ms.
    fn server() -> Server {
        Server::new(Costs::of_one_user(0.0, 0.1, 10.0))
    }

    /// Each request's chunks in milliseconds, for sessions of one call: a start in milliseconds, input and output.
    fn chunks(server: &Server, calls: &[(u64, u32, u32)]) -> Vec<Vec<u64>> {
        let session = |&(ms, input, output): &(u64, u32, u32)| Session {
            at: ms * 1000,
            calls: vec![Call::new(input, output)],
        };
        let records = records(server, Traffic::open(calls.iter().map(session)));
        records.iter().map(|record| record.chunks_us.iter().map(|at| (at + 500) / 1000).collect()).collect()
    }

    fn records(server: &Server, traffic: Traffic) -> Vec<Record> {
        let mut records = Vec::new();
        let mut keep = |served: Served| {
            records.push(served.record);
            Ok(())
        };
        play(server, traffic, Detail::EveryChunk, &mut keep).unwrap();
        records.sort_by_key(|record| (record.index, record.turn));
        records
    }

    #[test]
    fn a_prompt_is_split_by_the_budget_and_holds_up_a_stream() {
        let server = Server { token_budget: 501, ..server() };
        assert_eq!(
            chunks(&server, &[(0, 100, 5), (25, 700, 2)]),
            [vec![20, 30, 90, 120, 130], vec![120, 130]]
        );
    }

    #[test]
    fn planning_ahead_costs_an_arrival_one_more_step() {
        let server = Server { plans_ahead: true, ..server() };
        assert_eq!(chunks(&server, &[(0, 100, 5), (25, 100, 1)]), [vec![20, 30, 40, 60, 70], vec![60]]);
    }

    #[test]
    fn a_request_waits_for_a_place_and_replicas_each_have_their_own() {
        let (server, calls) = (Server { max_running: Some(1), ..server() }, [(0, 100, 2), (0, 100, 2)]);
        assert_eq!(chunks(&server, &calls), [[20, 30], [50, 60]]);
        assert_eq!(chunks(&Server { replicas: 2, ..server }, &calls), [[20, 30], [20, 30]]);
    }

    #[test]
    fn a_full_cache_preempts_the_latest_request_unless_answers_are_reserved() {
        let (server, calls) =
            (Server { kv_tokens: Some(206), prefix_reuse: 0.0, ..server() }, [(0, 100, 5), (0, 100, 5)]);
        assert_eq!(chunks(&server, &calls), [[30, 40, 50, 60, 70], [30, 40, 50, 90, 100]]);
        assert_eq!(
            chunks(&Server { reserves_output: true, ..server }, &calls),
            [[20, 30, 40, 50, 60], [80, 90, 100, 110, 120]]
        );
    }

    #[test]
    fn a_call_waits_for_those_before_it_and_the_deadline_cuts_off_the_rest() {
        let second = Call { after: vec![0], pause: 5000, shared_tokens: 100, ..Call::new(200, 50) };
        let session = Session { at: 0, calls: vec![Call::new(100, 2), second] };
        let traffic =
            Traffic { users: Some(1), deadline: Some(70_000), ..Traffic::open(std::iter::repeat(session)) };
        let [first, second] = &records(&server(), traffic)[..] else { panic!() };
        assert!(first.is_ok() && second.outcome == Outcome::CutOff);
        assert_eq!(
            (second.start_us, &second.chunks_us[..], second.end_us),
            (35_000, &[55_000, 65_000][..], 70_000)
        );
    }
}
