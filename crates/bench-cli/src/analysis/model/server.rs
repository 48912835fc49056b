//! A continuously batching server, as far as the model describes one.

use crate::data::costs::{Costs, Term};

pub const LENGTH_FACTORS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Server {
    pub costs: Costs,
    /// Steps take this many times their costs, on average: what pauses add.
    pub slowdown: f64,
    /// The part of the round trip for which a request keeps the frontend from the next, on average.
    pub intake_ms: f64,
    /// How long an idle engine takes to begin a step, so that a burst joins it whole.
    pub waking_ms: f64,
    /// Decides how each request's intake differs from that.
    pub seed: u64,
    pub token_budget: u32,
    /// The running requests' tokens take none of it.
    pub is_prompt_budget: bool,
    pub max_running: Option<u32>,
    pub kv_tokens: Option<u64>,
    /// A request claims room for its whole answer as it starts, and so is never preempted.
    pub reserves_output: bool,
    /// Each step is chosen while the one before it runs.
    pub plans_ahead: bool,
    /// The part of a shared prefix that is not computed again.
    pub prefix_reuse: f64,
    /// The start of the chat template, which every prompt finds in the cache.
    pub template_tokens: u32,
    pub tokens_per_chunk: u32,
    /// Equally likely factors on the length that was asked for. They are below 1 where answers ended early, and around
    /// it for a table of means whose users plainly did not finish in lockstep.
    pub length_factors: [f64; LENGTH_FACTORS],
    pub replicas: usize,
}

impl Server {
    /// vLLM's and llama.cpp's default, and the least that is usual on a GPU.
    pub const USUAL_BUDGET: u32 = 2048;

    /// One without limits.
    pub fn new(costs: Costs) -> Self {
        Self {
            costs,
            slowdown: 1.0,
            intake_ms: 0.0,
            waking_ms: 0.0,
            seed: 0,
            token_budget: Self::USUAL_BUDGET,
            is_prompt_budget: false,
            max_running: None,
            kv_tokens: None,
            reserves_output: false,
            plans_ahead: false,
            prefix_reuse: 1.0,
            template_tokens: 0,
            tokens_per_chunk: 1,
            length_factors: [1.0; LENGTH_FACTORS],
            replicas: 1,
        }
    }

    /// From the preflight's costs, which are those of one user. A decoded token is taken to cost a batch as much as
    /// a prefilled one.
    pub fn before_any_load(mut costs: Costs, replicas: usize) -> Self {
        let each = costs.each[Term::PromptToken].min(costs.each[Term::Step] / 2.0);
        (costs.each[Term::Request], costs.each[Term::Step]) = (each, costs.each[Term::Step] - each);
        Self { replicas, ..Self::new(costs) }
    }

    pub fn mean_length_factor(&self) -> f64 {
        self.length_factors.iter().sum::<f64>() / LENGTH_FACTORS as f64
    }

    /// The most requests a second that it can ever finish, if each computes and holds so many tokens.
    pub fn most_rate(&self, computed: f64, context: f64, output: f64) -> f64 {
        let by_kv = self.kv_tokens.map_or(f64::INFINITY, |pool| pool as f64 / context.max(1.0));
        let budget = f64::from(self.token_budget);
        let batch = self.max_running.map_or(f64::INFINITY, f64::from).min(by_kv).max(1.0);
        let budgeted = if self.is_prompt_budget { computed.max(1.0) } else { computed + output };
        let steps = (output / batch).max(budgeted / budget);
        let running = (output / steps).max(1.0);
        let each_ms =
            steps * self.costs.step_ms(running, running * context) + self.costs.prefill_ms(computed);
        self.replicas as f64 * 1e3 / (each_ms * self.slowdown).max(1e-3)
    }
}
