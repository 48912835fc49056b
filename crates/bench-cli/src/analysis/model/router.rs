//! Chooses a worker for each request, from what a router can know of them.

use super::cache::{Cache, Segment, tokens_of};
use crate::data::model::RoutingKind;
use crate::data::units::{Micros, SECOND};

/// The routers of SGLang and vLLM give up on prefixes once two workers differ by so many requests, and this factor.
const IMBALANCE: (u32, f64) = (64, 1.5);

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
    /// To the one with the fewest tokens, with these weights on prompt tokens still to compute, and on contexts.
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

    fn follows_prefixes(self) -> bool {
        matches!(self, Self::LongestPrefix { .. } | Self::FewestTokens { .. })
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
    views: Vec<View>,
    /// Only so many of the workers get new requests.
    pub serving: usize,
    turns: u64,
}

impl Router {
    pub fn new(routing: Routing, workers: usize) -> Self {
        let view =
            |_| View { requests: 0, to_compute: 0, last_turn: 0, is_left_out: false, sent: Cache::default() };
        Self { routing, views: (0..workers).map(view).collect(), serving: workers, turns: 0 }
    }

    /// The workers among which only chance decides. `cached` is how much of the path a worker has now.
    pub fn best(&self, session: u64, path: &[Segment], cached: impl Fn(usize) -> u64) -> Vec<usize> {
        let views = &self.views[..self.serving];
        let (length, requests) = (tokens_of(path), || views.iter().map(|view| view.requests));
        let (fewest, most) = (requests().min().unwrap_or(0), requests().max().unwrap_or(0));
        let is_balanced = most - fewest <= IMBALANCE.0 || f64::from(most) <= f64::from(fewest) * IMBALANCE.1;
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
                    + held * (view.sent.held() + view.sent.room_for(path)) as f64
            }
        };
        let costs: Vec<f64> = views.iter().enumerate().map(cost).collect();
        let least = costs.iter().copied().fold(f64::INFINITY, f64::min);
        (0..costs.len()).filter(|worker| costs[*worker] == least).collect()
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
        let (view, to_compute) = (&mut self.views[worker], tokens_of(path) - cached);
        let path = if self.routing.follows_prefixes() { path.to_vec() } else { Vec::new() };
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
