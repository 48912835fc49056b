//! A pool in play: its router, the frontends of its workers, and the workers.

use rand::Rng;
use rand::seq::IndexedRandom;

use super::cache::Segment;
use super::router::{POLL, Router, Ticket};
use super::server::Pool;
use super::worker::Worker;
use crate::data::costs::{Extras, Work};
use crate::data::units::Micros;

pub struct PoolInPlay<'a> {
    pool: &'a Pool,
    pub router: Router,
    pub workers: Vec<Worker<'a>>,
    /// When each worker's frontend is free.
    intake_ends_ms: Vec<f64>,
    /// When a router that shuns overloaded workers next reads their loads.
    next_poll: Option<Micros>,
}

impl<'a> PoolInPlay<'a> {
    pub fn new(pool: &'a Pool, extras: Extras, times_every_token: bool) -> Self {
        let count = pool.workers.max(1);
        Self {
            pool,
            router: Router::new(pool.routing, count, pool.shuns_overload, pool.cache.block_tokens),
            workers: (0..count).map(|_| Worker::new(pool, extras, times_every_token)).collect(),
            intake_ends_ms: vec![0.0; count],
            next_poll: None,
        }
    }

    /// A worker that was stopped comes back with an empty cache. One that is still draining was never stopped.
    pub fn set_serving(&mut self, workers: usize) {
        let before = std::mem::replace(&mut self.router.serving, workers.clamp(1, self.workers.len()));
        let started = self.workers.iter_mut().take(workers).skip(before);
        started
            .filter(|worker| worker.next_turn().is_none())
            .for_each(|worker| worker.cache = self.pool.cache.empty_cache());
    }

    /// Call before each request is routed.
    pub fn poll(&mut self, now: Micros, rng: &mut impl Rng) {
        if !self.pool.shuns_overload || self.workers.len() == 1 {
            return;
        }
        if now >= *self.next_poll.get_or_insert_with(|| now + rng.random_range(0..POLL)) {
            self.next_poll = Some(now + POLL);
            self.router.leave_out(self.workers.iter().map(Worker::is_overloaded));
        }
    }

    /// Sends a request to `worker`, or else to the router's choice.
    pub fn route(
        &mut self,
        worker: Option<usize>,
        session: u64,
        path: &[Segment],
        rng: &mut impl Rng,
    ) -> Ticket {
        let cached = |worker: usize| self.workers[worker].cache.find(path).in_any_tier;
        let worker = match worker {
            _ if self.workers.len() == 1 => return self.router.send(0, &[], 0),
            Some(worker) => worker % self.workers.len(),
            None => self.router.best(session, path, cached).choose(rng).copied().unwrap_or(0),
        };
        self.router.send(worker, path, cached(worker))
    }

    /// When a request that is sent now reaches that worker's scheduler.
    pub fn arrival_ms(&mut self, worker: usize, now_ms: f64, prompt: u64, rng: &mut impl Rng) -> f64 {
        let round_trip_ms = self.pool.costs.ms(&Work::round_trip(prompt as f64));
        let intake_ms = self.pool.intake_ms.min(round_trip_ms);
        let free_ms = &mut self.intake_ends_ms[worker];
        *free_ms = free_ms.max(now_ms) + intake_ms * rng.sample::<f64, _>(rand_distr::Exp1);
        *free_ms + round_trip_ms - intake_ms
    }
}
