//! The model of a deployment that differs from the measured one.

use super::fitted::Model;
use super::router::Routing;
use super::server::{Pool, Prompts};
use crate::data::costs::Term;
use crate::data::model::RoutingKind;
use crate::data::what_if::Change;

/// What an assumption may be off by, as a share of TPOT. TTFT has twice that.
const SLIGHT: f64 = 0.02;
const GRAVE: f64 = 0.1;
/// A cache that gave less of the shared prefixes than this was switched off.
const LEAST_REUSE: f64 = 0.1;
/// As for any reach, a line is trusted this far past its last point.
const TRUSTED_BUDGET: f64 = 1.3;

#[derive(Clone)]
pub struct Changed {
    pub model: Model,
    /// Clauses on what the sources do not show. The model's errors are larger for each.
    pub assumes: Vec<String>,
    /// Present if the change is one that no measurement bears out.
    pub unmeasured: Option<&'static str>,
}

impl Model {
    /// Dynamo weighs tokens where other routers follow the longest prefix.
    pub fn with(&self, changes: &[Change], is_dynamo: bool) -> Changed {
        let mut changed = Changed { model: self.clone(), assumes: Vec::new(), unmeasured: None };
        // The pools come first, since the other changes are to each of them.
        let (of_pools, others): (Vec<Change>, _) =
            changes.iter().partition(|change| matches!(change, Change::PrefillWorkers(_)));
        of_pools.into_iter().chain(others).for_each(|change| changed.apply(change, is_dynamo));
        let has_router = |model: &Model| model.server.layout().iter().any(|workers| *workers > 1);
        if has_router(&changed.model) && self.figures.routing.is_none() {
            let is_chosen = changes.iter().any(|change| matches!(change, Change::Routing(_)));
            if !is_chosen {
                changed.model.server.each_pool(|pool| pool.routing = Routing::RoundRobin);
            }
            let rule = if is_chosen { "" } else { "takes the workers in turn and " };
            changed.assume(format!("a router {rule}adds no delay"), SLIGHT);
        }
        changed
    }
}

impl Changed {
    fn assume(&mut self, words: impl Into<String>, error: f64) {
        let Model { ttft_error, tpot_error, .. } = &mut self.model;
        (*ttft_error, *tpot_error) = (ttft_error.hypot(2.0 * error), tpot_error.hypot(error));
        self.assumes.push(words.into());
    }

    fn apply(&mut self, change: Change, is_dynamo: bool) {
        let front = *self.model.server.front();
        match change {
            Change::MaxRunning(most) => self.model.server.each_pool(|pool| pool.max_running = Some(most)),
            Change::KvTokens(tokens) => self.model.server.each_pool(|pool| pool.cache.tokens = Some(tokens)),
            Change::TokenBudget(budget) => {
                if f64::from(budget) > f64::from(front.token_budget) * TRUSTED_BUDGET {
                    self.assume(
                        format!(
                            "a prompt token costs as much in steps of over {} as in smaller ones",
                            front.token_budget
                        ),
                        SLIGHT,
                    );
                }
                self.model.server.each_pool(|pool| pool.token_budget = budget);
                self.model.figures.token_budget = Some(budget);
            }
            Change::PrefixCache(false) => {
                self.model.server.each_pool(|pool| (pool.cache.reuse, pool.cache.template_tokens) = (0.0, 0))
            }
            Change::PrefixCache(true) if front.cache.reuse < LEAST_REUSE => {
                self.assume("every prefix in the cache is reused, at no cost", SLIGHT);
                self.model.server.each_pool(|pool| pool.cache.reuse = 1.0);
            }
            Change::Replicas(workers) => self.model.server.decode.workers = workers,
            Change::PrefillWorkers(workers) => self.split(workers),
            Change::Routing(kind) if self.model.figures.routing != Some(kind) => self.route(kind, is_dynamo),
            Change::Speed(factor) if factor != 1.0 => {
                self.assume(
                    "speed scales every step alike, and neither the frontend, the cache's size nor the price",
                    SLIGHT,
                );
                self.model.server = self.model.server.slower_by(1.0 / factor);
            }
            Change::PrefixCache(true) | Change::Routing(_) | Change::Speed(_) => {}
        }
    }

    fn route(&mut self, kind: RoutingKind, is_dynamo: bool) {
        let is_split = self.model.server.prefill.is_some();
        let routing = |pool: &Pool| match kind {
            RoutingKind::RoundRobin => Routing::RoundRobin,
            RoutingKind::Random => Routing::Random,
            RoutingKind::LeastLoaded => Routing::FewestRequests,
            RoutingKind::CacheAware if pool.prompts != Prompts::Computed => {
                Routing::FewestTokens { to_compute: 0.0, held: 1.0 }
            }
            RoutingKind::CacheAware if is_dynamo => {
                Routing::FewestTokens { to_compute: 1.0, held: f64::from(!is_split) }
            }
            RoutingKind::CacheAware => Routing::LongestPrefix { least_share: 0.3, weighs_requests: true },
        };
        self.model.server.each_pool(|pool| pool.routing = routing(pool));
        if kind == RoutingKind::CacheAware && !is_dynamo {
            self.assume("the router reads the prompts, which vllm-router does not for chat requests", SLIGHT);
        }
        if matches!(kind, RoutingKind::LeastLoaded | RoutingKind::CacheAware) {
            self.assume("the router knows each worker's load without delay", SLIGHT);
        }
    }

    fn split(&mut self, workers: usize) {
        let Model { server, costs, prefill_costs, .. } = &mut self.model;
        let assumed = match (&mut server.prefill, workers) {
            (None, 0) => return,
            (Some(prefill), 1..) => return prefill.workers = workers,
            (None, 1..) => {
                (server.prefill, *prefill_costs) =
                    (Some(Pool { workers, ..server.decode }), Some(costs.clone()));
                server.decode.prompts = Prompts::Received;
                self.unmeasured = Some("prefill apart was not measured");
                let ms = server.decode.costs.each[Term::RoundTrip];
                format!(
                    "handing a prompt over takes {ms:.0} ms, as a request's way does, and no time for its KV cache"
                )
            }
            (Some(prefill), 0) => {
                let costs = server.decode.costs.with_prompts_of(&prefill.costs);
                let Pool { routing, token_budget, is_prompt_budget, cache, .. } = *prefill;
                server.decode = Pool {
                    costs,
                    routing,
                    token_budget,
                    is_prompt_budget,
                    cache,
                    prompts: Prompts::Computed,
                    ..server.decode
                };
                server.prefill = None;
                self.unmeasured = Some("prompts and streams on one worker were not measured");
                "a prompt adds only its own tokens' time to a step of streams".into()
            }
        };
        self.assume(assumed, GRAVE);
    }
}
