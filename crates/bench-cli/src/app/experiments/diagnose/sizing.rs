//! What is known of the server's speed and limits. It sizes the experiments, and decides no finding.

use crate::data::costs::{Costs, Term};
use crate::data::plan::{Pattern, StepPlan};
use crate::data::units::to_seconds;

/// The server model's costs, as far as the experiments so far have shown them. Times are in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProbedCosts {
    costs: Costs,
    /// The longest that a lone request has waited, which beside other traffic is far more than `first_token`.
    pub longest_wait: f64,
}

impl ProbedCosts {
    /// A tiny request's whole wait for its first token stands for the round trip.
    pub fn learn_alone(&mut self, first_token: f64, per_input_token: f64, per_output_token: f64) {
        self.costs = Costs::of_one_user(1e3 * first_token, 1e3 * per_input_token, 1e3 * per_output_token);
    }

    pub fn learn_batch(&mut self, streams: u32, tpot_ms: f64) {
        self.costs.each[Term::Request] =
            ((tpot_ms - self.costs.each[Term::Step]) / f64::from(streams.max(1))).max(0.0);
    }

    pub fn learn_context(&mut self, streams: u32, tokens: u32, tpot_ms: f64) {
        self.costs.each[Term::KvToken] =
            (tpot_ms - 1e3 * self.tpot(streams)).max(0.0) / f64::from(tokens.max(1));
    }

    /// The answer that lasts `seconds` in a batch of so many, whose steps lengthen as their contexts grow.
    pub fn long_answer(&self, streams: u32, seconds: f64) -> f64 {
        let (first, growth) = (self.tpot(streams), f64::from(streams) * self.costs.each[Term::KvToken] / 1e3);
        2.0 * seconds / (first + (first * first + 2.0 * growth * seconds).sqrt())
    }

    pub fn first_token(&self) -> f64 {
        self.costs.each[Term::RoundTrip] / 1e3
    }

    pub fn per_input_token(&self) -> f64 {
        self.costs.each[Term::PromptToken] / 1e3
    }

    pub fn tpot(&self, streams: u32) -> f64 {
        self.costs.step_ms(streams.into(), 0.0) / 1e3
    }

    /// For so many equal requests that run together.
    pub fn seconds(&self, requests: u32, input: u32, output: u32) -> f64 {
        let reading_s = f64::from(requests) * self.costs.prefill_ms(input.into()) / 1e3;
        self.first_token() + reading_s + f64::from(output) * self.tpot(requests)
    }

    /// How long the step should take on a server that runs `admitted` requests at once.
    pub fn of_step(&self, step: &StepPlan, admitted: u32) -> f64 {
        let (requests, (input, output)) = (size(step).requests, step.workload.mean_lengths());
        let waves = |at_once: u32| f64::from(requests.div_ceil(at_once.min(admitted).max(1)));
        match &step.load.pattern {
            Pattern::Script { arrivals } => {
                let reading_s = size(step).input_tokens as f64 * self.per_input_token();
                let ends = arrivals
                    .iter()
                    .map(|one| to_seconds(one.at.0) + f64::from(one.output_tokens) * self.tpot(requests));
                self.longest_wait + reading_s + ends.fold(0.0, f64::max)
            }
            Pattern::Closed { concurrency, .. } => {
                let at_once = (*concurrency).min(admitted).min(requests);
                waves(at_once) * (self.longest_wait + self.seconds(at_once, input as u32, output as u32))
            }
            other => {
                f64::from(requests) / other.rate_per_s().unwrap_or(1.0)
                    + self.seconds(1, input as u32, output as u32)
            }
        }
    }
}

/// What a step sends.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub requests: u32,
    pub in_flight: u32,
    pub input_tokens: u64,
    pub output_tokens: u64,
}

pub fn size(step: &StepPlan) -> Size {
    let (requests, (input, output)) = (step.load.requests.unwrap_or(0), step.workload.mean_lengths());
    let (input_tokens, output_tokens) = match &step.load.pattern {
        Pattern::Script { arrivals } => arrivals.iter().fold((0, 0), |sums, one| {
            (sums.0 + u64::from(one.input_tokens), sums.1 + u64::from(one.output_tokens))
        }),
        _ => (requests * input as u64, requests * output as u64),
    };
    let requests = requests.try_into().unwrap_or(u32::MAX);
    Size {
        requests,
        in_flight: step.load.pattern.concurrency().unwrap_or(requests),
        input_tokens,
        output_tokens,
    }
}

/// What the ladders have found.
#[derive(Clone, Copy, Debug)]
pub struct SeenLimits {
    /// The most streams that have run together without trouble.
    pub streams: u32,
    /// How many requests the server runs at once, if it kept others waiting.
    pub admitted: Option<u32>,
    /// The tokens that they held.
    pub admitted_tokens: u32,
    /// The fewest streams whose batch cost as much as the step itself, or the user's own load.
    pub knee: Option<u32>,
    pub kv_tokens: Option<u32>,
    /// So many are known to fit.
    pub held_tokens: u32,
    /// How many tokens the first stream of a burst gets for each further request that is let in.
    pub lead_per_request: f64,
}

impl Default for SeenLimits {
    fn default() -> Self {
        Self {
            streams: 1,
            admitted: None,
            admitted_tokens: 0,
            knee: None,
            kv_tokens: None,
            held_tokens: 0,
            lead_per_request: 0.5,
        }
    }
}

impl SeenLimits {
    /// The load at which experiments hurt: the knee, or as near to it as the server and `most` allow.
    pub fn at_the_knee(&self, most: u32) -> u32 {
        self.knee.unwrap_or(u32::MAX).min(self.streams).min(most)
    }

    /// So many requests of this size leave room in the KV cache.
    pub fn fitting(&self, request_tokens: u32) -> u32 {
        self.kv_tokens.map_or(u32::MAX, |pool| (pool / 5 * 3 / request_tokens.max(1)).max(1))
    }

    /// The tokens that an answer needs to last until all of a burst have begun.
    pub fn lead_tokens(&self, requests: u32) -> u32 {
        (1.3 * self.lead_per_request * f64::from(requests)) as u32
    }
}
