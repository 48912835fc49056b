//! Chooses a worker for each request, from what a router can know of them.

use std::cell::LazyCell;
use std::cmp::Reverse;

use super::cache::{Cache, Segment, in_whole_blocks, tokens_of};
use crate::analysis::stats::mean;
use crate::data::model::RoutingKind;
use crate::data::units::{Micros, SECOND};

/// The routers of SGLang and vLLM give up on prefixes once two workers differ by so many requests, and this factor.
const IMBALANCE: (f64, f64) = (64.0, 1.5);

/// SMG passes over the worker that has a prefix once that has so many more requests than the mean, or two standard
/// deviations if that is more, and the same factor.
const LEAST_SPILL_MARGIN: f64 = 4.0;

/// By default SMG reads its workers' loads so often, and leaves out any with so many requests waiting, or that share
/// of its cache held.
pub const POLL: Micros = 10 * SECOND;
const OVERLOAD: (usize, f64) = (8, 0.8);

pub fn is_overloaded(waiting: usize, cache: &Cache) -> bool {
    waiting >= OVERLOAD.0 || cache.held_share() >= OVERLOAD.1
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Routing {
    /// As llmbench does with several URLs.
    SessionsInTurn,
    RoundRobin,
    Random,
    FewestRequests,
    /// To the worker that was sent the longest prefix, if that is more than this share of the prompt. Otherwise to
    /// the one with the fewest requests, or without `weighs_requests` to any.
    LongestPrefix {
        least_share: f64,
        weighs_requests: bool,
    },
    /// To the one with the fewest tokens, with these weights on prompt tokens still to compute, and on the whole
    /// blocks of the prompts under way.
    FewestTokens {
        to_compute: f64,
        held: f64,
    },
}

impl Routing {
    pub fn kind(self) -> RoutingKind {
        match self {
            Self::SessionsInTurn | Self::RoundRobin => RoutingKind::RoundRobin,
            Self::Random => RoutingKind::Random,
            Self::LongestPrefix { .. } => RoutingKind::CacheAware,
            Self::FewestTokens { to_compute, .. } if to_compute > 0.0 => RoutingKind::CacheAware,
            Self::FewestRequests | Self::FewestTokens { .. } => RoutingKind::LeastLoaded,
        }
    }
}

/// A worker, as its router sees it.
struct View {
    requests: u32,
    to_compute: u64,
    last_turn: u64,
    is_left_out: bool,
    /// All that it was sent. What is under way is held.
    sent: Cache,
}

/// What a router has counted for a request, and takes back as that goes on.
#[derive(Default)]
pub struct Ticket {
    pub worker: usize,
    to_compute: u64,
    path: Vec<Segment>,
}

pub struct Router {
    routing: Routing,
    shuns_overload: bool,
    block_tokens: u32,
    views: Vec<View>,
    /// Only so many of the workers get new requests.
    pub serving: usize,
    turns: u64,
}

impl Router {
    pub fn new(routing: Routing, workers: usize, shuns_overload: bool, block_tokens: u32) -> Self {
        let view =
            |_| View { requests: 0, to_compute: 0, last_turn: 0, is_left_out: false, sent: Cache::default() };
        Self {
            routing,
            shuns_overload,
            block_tokens,
            views: (0..workers).map(view).collect(),
            serving: workers,
            turns: 0,
        }
    }

    /// What it notes of a prompt.
    fn noted(&self, path: &[Segment]) -> Vec<Segment> {
        match self.routing {
            Routing::LongestPrefix { .. } => path.to_vec(),
            Routing::FewestTokens { .. } => in_whole_blocks(path, self.block_tokens.max(1).into()).collect(),
            _ => Vec::new(),
        }
    }

    /// The workers among which only chance decides. `cached` is how much of the path a worker has now.
    pub fn best(&self, session: u64, path: &[Segment], cached: impl Fn(usize) -> u64) -> Vec<usize> {
        let (views, noted) = (&self.views[..self.serving], LazyCell::new(|| self.noted(path)));
        let (length, requests) = (tokens_of(path), || views.iter().map(|view| view.requests));
        let (most, is_balanced) = (requests().max().unwrap_or(0), self.is_balanced(path));
        let cost = |(worker, view): (usize, &View)| match self.routing {
            _ if view.is_left_out => f64::INFINITY,
            Routing::SessionsInTurn => f64::from(session % views.len() as u64 != worker as u64),
            Routing::RoundRobin => view.last_turn as f64,
            Routing::Random => 0.0,
            Routing::FewestRequests => view.requests.into(),
            Routing::LongestPrefix { least_share, weighs_requests } => {
                let known = view.sent.find(path).tokens as f64;
                let known = if is_balanced && known > least_share * length as f64 { known } else { 0.0 };
                // The requests only part workers with equal prefixes.
                f64::from(view.requests * u32::from(weighs_requests)) / f64::from(most + 1) - known
            }
            Routing::FewestTokens { to_compute, held } => {
                to_compute * (view.to_compute + length - cached(worker)) as f64
                    + held * (view.sent.held() + view.sent.room_for(&noted)) as f64
            }
        };
        let costs: Vec<f64> = views.iter().enumerate().map(cost).collect();
        let least = costs.iter().copied().fold(f64::INFINITY, f64::min);
        (0..costs.len()).filter(|worker| costs[*worker] == least).collect()
    }

    /// Whether a router that follows prefixes still does so for this path.
    fn is_balanced(&self, path: &[Segment]) -> bool {
        let Routing::LongestPrefix { .. } = self.routing else { return true };
        let views = || self.views[..self.serving].iter().filter(|view| !view.is_left_out);
        let requests = || views().map(|view| f64::from(view.requests));
        let (busy, usual, margin) = if self.shuns_overload {
            let holder = views().max_by_key(|view| (view.sent.find(path).tokens, Reverse(view.requests)));
            let mean = mean(requests()).unwrap_or(0.0);
            (holder.map_or(0, |view| view.requests).into(), mean, LEAST_SPILL_MARGIN.max(2.0 * mean.sqrt()))
        } else {
            (requests().fold(0.0, f64::max), requests().fold(f64::INFINITY, f64::min), IMBALANCE.0)
        };
        busy <= (usual + margin).max(usual * IMBALANCE.1)
    }

    /// Takes in which workers are overloaded. If all are, it keeps the least loaded.
    pub fn leave_out(&mut self, overloaded: impl Iterator<Item = bool>) {
        let views = &mut self.views[..self.serving];
        views.iter_mut().zip(overloaded).for_each(|(view, is_overloaded)| view.is_left_out = is_overloaded);
        if views.iter().all(|view| view.is_left_out) {
            views
                .iter_mut()
                .min_by_key(|view| view.requests)
                .into_iter()
                .for_each(|view| view.is_left_out = false);
        }
    }

    pub fn send(&mut self, worker: usize, path: &[Segment], cached: u64) -> Ticket {
        let (to_compute, path) = (tokens_of(path).saturating_sub(cached), self.noted(path));
        let view = &mut self.views[worker];
        self.turns += 1;
        (view.requests, view.to_compute, view.last_turn) =
            (view.requests + 1, view.to_compute + to_compute, self.turns);
        view.sent.hold(&path);
        Ticket { worker, to_compute, path }
    }

    pub fn first_token(&mut self, ticket: &mut Ticket) {
        self.views[ticket.worker].to_compute -= std::mem::take(&mut ticket.to_compute);
    }

    pub fn end(&mut self, mut ticket: Ticket) {
        self.first_token(&mut ticket);
        let view = &mut self.views[ticket.worker];
        view.requests -= 1;
        view.sent.release(&ticket.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn smg_spills_a_prefix_to_an_idle_worker_long_before_the_other_routers() {
        let first_spill = |shuns_overload| {
            let routing = Routing::LongestPrefix { least_share: 0.3, weighs_requests: true };
            let (mut router, path) =
                (Router::new(routing, 2, shuns_overload, 1), [Segment { strand: 1, tokens: 500 }]);
            (1..100).find(|_| {
                router.send(0, &path, 0);
                router.best(0, &path, |_| 0) == [1]
            })
        };
        assert_eq!([true, false].map(first_spill), [Some(9), Some(65)]);
    }

    #[test]
    fn dynamo_counts_only_the_whole_blocks_of_a_prompt() {
        let mut router = Router::new(Routing::FewestTokens { to_compute: 0.0, held: 1.0 }, 2, false, 64);
        let prompt = |strand, tokens| [Segment { strand, tokens }];
        router.send(0, &prompt(1, 63), 0);
        router.send(0, &prompt(2, 63), 0);
        router.send(1, &prompt(3, 64), 0);
        assert_eq!(router.best(0, &prompt(4, 100), |_| 0), [0]);
    }
}
