//! A deployment, as far as the model describes one.

use super::cache::{Cache, Found};
use super::router::Routing;
use crate::data::costs::{Costs, Term};
use crate::data::deployment::Deployment;
use crate::data::model::Scheduler;

pub const LENGTH_FACTORS: usize = 16;

/// Equally likely factors on the length that was asked for.
pub type LengthFactors = [f64; LENGTH_FACTORS];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Server {
    /// The workers that make the answers.
    pub decode: Pool,
    /// Present where others compute the prompts for them.
    pub prefill: Option<Pool>,
    /// Decides what is left to chance: each request's intake, its drafts, and ties in routing.
    pub seed: u64,
    /// They are below 1 where answers ended early, and around it for a table of means whose users plainly did not
    /// finish in lockstep.
    pub length_factors: LengthFactors,
    /// The same for answers that a grammar ends.
    pub grammar_length_factors: LengthFactors,
}

/// Equal workers behind a router. Limits and sizes are those of one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pool {
    pub workers: usize,
    pub routing: Routing,
    /// The router sends nothing to a worker that was overloaded when it last looked.
    pub shuns_overload: bool,
    pub costs: Costs,
    /// Steps take this many times their costs, on average: what pauses add.
    pub slowdown: f64,
    /// The part of the round trip for which a request keeps the frontend from the next, on average.
    pub intake_ms: f64,
    /// How long an idle worker takes to begin a step, so that a burst joins it whole.
    pub waking_ms: f64,
    pub scheduler: Scheduler,
    pub prompts: Prompts,
    pub token_budget: u32,
    /// The running requests' tokens take none of it.
    pub is_prompt_budget: bool,
    pub max_running: Option<u32>,
    /// A request claims room for its whole answer as it starts, and so is never preempted.
    pub reserves_output: bool,
    /// Each step is chosen while the one before it runs.
    pub plans_ahead: bool,
    pub cache: CacheSettings,
    pub tokens_per_chunk: u32,
    pub drafts: Option<Drafts>,
}

/// How a worker gets a prompt into its cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Prompts {
    Computed,
    /// From another pool, all at once.
    Received,
    /// The same, but what its own cache lacks comes a token budget a step, beside the streams.
    ReceivedInSteps,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheSettings {
    pub tokens: Option<u64>,
    pub host_tokens: Option<u64>,
    pub block_tokens: u32,
    /// The part of what the cache has that is not computed again.
    pub reuse: f64,
    /// An answer comes back in the next turn as the tokens that were made.
    pub keeps_answers: bool,
    /// The start of the chat template, which every prompt finds in the cache.
    pub template_tokens: u32,
}

/// The tokens that a step gives a request under speculative decoding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Drafts {
    pub mean: f64,
    pub variance: f64,
    /// The standard error of the mean, as a share of it.
    pub error: f64,
}

impl CacheSettings {
    pub fn of(stated: &Deployment) -> Self {
        Self {
            tokens: stated.kv_tokens,
            host_tokens: stated.host_kv_tokens,
            block_tokens: stated.block_tokens.unwrap_or(1).max(1),
            reuse: 1.0,
            keeps_answers: true,
            template_tokens: 0,
        }
    }

    pub fn empty_cache(&self) -> Cache {
        Cache::new(self.tokens, self.host_tokens, self.block_tokens)
    }

    /// The tokens of a context that need no computing, and those of them that come from the slower tier. At most
    /// `shared` tokens of it repeat an earlier one.
    pub fn hit(&self, found: Found, shared: u64, length: u64) -> [u64; 2] {
        let (block, last) = (u64::from(self.block_tokens), length.saturating_sub(1));
        let usable = |tokens: u64| {
            let blocks = (tokens.min(shared).min(last) as f64 * self.reuse) as u64 / block;
            (blocks * block).max(self.template_tokens.into()).min(last)
        };
        [usable(found.in_any_tier), usable(found.in_any_tier) - usable(found.tokens)]
    }
}

impl Pool {
    /// vLLM's and llama.cpp's default, and the least that is usual on a GPU.
    pub const USUAL_BUDGET: u32 = 2048;

    /// One worker without limits.
    pub fn new(costs: Costs) -> Self {
        Self::as_stated(costs, &Deployment::default(), 1)
    }

    pub fn as_stated(costs: Costs, stated: &Deployment, workers: usize) -> Self {
        Self {
            workers,
            routing: Routing::RoundRobin,
            shuns_overload: stated.shuns_overload,
            costs,
            slowdown: 1.0,
            intake_ms: 0.0,
            waking_ms: 0.0,
            scheduler: Scheduler::Mixed,
            prompts: Prompts::Computed,
            token_budget: stated.token_budget.unwrap_or(Self::USUAL_BUDGET),
            is_prompt_budget: false,
            max_running: stated.max_running,
            reserves_output: false,
            plans_ahead: false,
            cache: CacheSettings::of(stated),
            tokens_per_chunk: 1,
            drafts: None,
        }
    }

    pub fn tokens_per_step(&self) -> f64 {
        self.drafts.map_or(1.0, |drafts| drafts.mean)
    }

    /// The most requests a second that it can ever finish, if each computes and holds so many tokens.
    fn most_rate(&self, computed: f64, context: f64, output: f64) -> f64 {
        let by_kv = self.cache.tokens.map_or(f64::INFINITY, |pool| pool as f64 / context.max(1.0));
        let (budget, own_steps) = (f64::from(self.token_budget), output / self.tokens_per_step());
        let batch = self.max_running.map_or(f64::INFINITY, f64::from).min(by_kv).max(1.0);
        let budgeted = if self.is_prompt_budget { computed.max(1.0) } else { computed + own_steps };
        let steps = (own_steps / batch).max(budgeted / budget);
        let running = (own_steps / steps).max(1.0);
        let each_ms =
            steps * self.costs.step_ms(running, running * context) + self.costs.prefill_ms(computed);
        self.workers as f64 * 1e3 / (each_ms * self.slowdown).max(1e-3)
    }
}

impl From<Pool> for Server {
    fn from(decode: Pool) -> Self {
        let as_asked = [1.0; LENGTH_FACTORS];
        Self { decode, prefill: None, seed: 0, length_factors: as_asked, grammar_length_factors: as_asked }
    }
}

impl Server {
    /// From the preflight's costs, which are those of one user. A decoded token is taken to cost a batch as much as
    /// a prefilled one.
    pub fn before_any_load(mut costs: Costs, stated: &Deployment) -> Self {
        let each = costs.each[Term::PromptToken].min(costs.each[Term::Step] / 2.0);
        (costs.each[Term::Request], costs.each[Term::Step]) = (each, costs.each[Term::Step] - each);
        let [decode, prefill] = stated.layout().map(|workers| Pool::as_stated(costs, stated, workers));
        if prefill.workers == 0 {
            return decode.into();
        }
        Self { prefill: Some(prefill), ..Pool { prompts: Prompts::Received, ..decode }.into() }
    }

    /// The pool that computes the prompts.
    pub fn front(&self) -> &Pool {
        self.prefill.as_ref().unwrap_or(&self.decode)
    }

    /// The workers that decode, and those that only prefill.
    pub fn layout(&self) -> [usize; 2] {
        [self.decode.workers, self.prefill.map_or(0, |prefill| prefill.workers)]
    }

    /// The same with so many replicas. Split pools grow in proportion.
    pub fn layout_with(&self, replicas: usize) -> [usize; 2] {
        let [decoding, prefilling] = self.layout();
        [replicas, (prefilling * replicas).div_ceil(decoding.max(1))]
    }

    pub fn with_replicas(mut self, replicas: usize) -> Self {
        let [decoding, prefilling] = self.layout_with(replicas);
        self.decode.workers = decoding;
        self.prefill.iter_mut().for_each(|prefill| prefill.workers = prefilling);
        self
    }

    pub fn mean_length_factor(&self) -> f64 {
        self.length_factors.iter().sum::<f64>() / LENGTH_FACTORS as f64
    }

    pub fn each_pool(&mut self, change: impl FnMut(&mut Pool)) {
        self.prefill.iter_mut().chain([&mut self.decode]).for_each(change);
    }

    pub fn slower_by(mut self, factor: f64) -> Self {
        self.each_pool(|pool| pool.slowdown *= factor);
        self
    }

    /// Whether two plays of one load differ with their seeds.
    pub fn has_chance(&self) -> bool {
        let mut pools = self.prefill.iter().chain([&self.decode]);
        pools.any(|pool| pool.intake_ms > 0.0 || pool.drafts.is_some() || pool.workers > 1)
    }

    pub fn most_rate(&self, computed: f64, context: f64, output: f64) -> f64 {
        match &self.prefill {
            Some(prefill) => {
                prefill.most_rate(computed, context, 1.0).min(self.decode.most_rate(1.0, context, output))
            }
            None => self.decode.most_rate(computed, context, output),
        }
    }

    /// A stream's time for a token, in a batch of so many requests and KV tokens.
    pub fn token_ms(&self, requests: f64, kv_tokens: f64) -> f64 {
        /// So that nothing is divided by zero.
        const SHORTEST_MS: f64 = 0.1;
        (self.decode.costs.step_ms(requests, kv_tokens) / self.decode.tokens_per_step()).max(SHORTEST_MS)
    }

    /// A request's time on the idle server.
    pub fn seconds_alone(&self, input_tokens: f64, output_tokens: f64) -> f64 {
        let apart = self.prefill.map_or(0.0, |prefill| prefill.costs.seconds_alone(input_tokens, 1.0));
        apart + self.decode.costs.seconds_alone(input_tokens, output_tokens / self.decode.tokens_per_step())
    }
}
