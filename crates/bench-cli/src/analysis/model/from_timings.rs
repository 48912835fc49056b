//! Fits the model to times whose work is known only in sum, as a log or metrics give them.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::fit_costs::{FittedCosts, KV_SHARE_OF_PREFILL};
use super::fitted::{Model, cost_figures};
use super::reach::Reach;
use super::regression::{Coefficients, Observation, Unknown, cauchy_loss};
use super::server::Pool;
use crate::analysis::stats::{mean, median, quantile};
use crate::data::costs::{Costs, Term, Work};
use crate::data::model::ModelFigures;
use crate::data::observed::{ObservedServer, Timing};

const TERMS: [Term; 7] = [
    Term::Step,
    Term::Request,
    Term::KvToken,
    Term::PromptStep,
    Term::PromptToken,
    Term::AttendedPair,
    Term::RoundTrip,
];
/// Attention costs as much as the rest of a prompt at about this length.
const LONG_PROMPT: f64 = 30_000.0;
/// Timings overlap, so they are never trusted to better than their errors, however well they fit.
const LEAST_NOISE: f64 = 1.0;
/// Of so many costs that fit about as well, the least favourable is taken.
const DRAWS: usize = 9;
/// What the model misses of TTFT and TPOT on a new load, even if it gives the calm back exactly.
const LEAST_ERRORS: [f64; 2] = [0.15, 0.06];

pub struct TimedCosts(FittedCosts);

fn work(timing: &Timing) -> Work {
    let [prompts, tokens, pairs] =
        [0, 1, 2].map(|of| timing.others[of] + timing.own.map_or(0.0, |own| own[of]));
    let amounts = [
        timing.steps,
        timing.steps * timing.batch,
        timing.steps * timing.kv_tokens,
        prompts.min(timing.steps),
        tokens,
        pairs,
        timing.own.is_some().into(),
    ];
    Work::of(&std::array::from_fn::<_, 7, _>(|place| (TERMS[place], amounts[place])))
}

fn observation(timing: &Timing, amounts: Vec<f64>) -> Observation {
    Observation { amounts, value: timing.ms, scale: timing.error_ms.max(f64::EPSILON) }
}

impl TimedCosts {
    pub fn new(timings: &[Timing]) -> Option<Self> {
        // Both are upper bounds, and only size the priors.
        let step = median(timings.iter().filter(|own| own.own.is_none()).map(|own| own.ms / own.steps))?
            .max(f64::EPSILON);
        let prefill = quantile(timings.iter().filter_map(|timing| Some(timing.ms / timing.own?[1])), 0.1)?
            .max(f64::EPSILON);
        let prior = |term: Term| match term {
            Term::Request => Some((prefill.min(step / 4.0) / 2.0, prefill / 2.0 + step / 200.0)),
            Term::KvToken => Some((prefill * KV_SHARE_OF_PREFILL, 1.5 * prefill * KV_SHARE_OF_PREFILL)),
            Term::PromptStep => Some((0.0, step / 2.0)),
            Term::AttendedPair => Some((0.0, prefill / LONG_PROMPT)),
            Term::RoundTrip => Some((0.0, step)),
            _ => None,
        };
        let observations: Vec<Observation> = timings
            .iter()
            .map(|timing| observation(timing, TERMS.map(|term| work(timing)[term]).into()))
            .collect();
        let unknowns = TERMS.map(|term| Unknown { prior: prior(term), may_be_negative: false });
        Some(Self(FittedCosts::new(&TERMS, Coefficients::new(&observations, &unknowns, LEAST_NOISE)?, None)))
    }

    pub fn costs(&self) -> Costs {
        self.0.costs
    }

    pub fn ms(&self, timing: &Timing) -> f64 {
        self.0.costs.ms(&work(timing))
    }

    pub fn loss(&self, timings: &[Timing]) -> f64 {
        mean(
            timings
                .iter()
                .map(|timing| cauchy_loss((timing.ms - self.ms(timing)) / timing.error_ms.max(f64::EPSILON))),
        )
        .unwrap_or(0.0)
    }

    /// How many times their costs the steps of these streams took, and the prompts among them: the likeliest
    /// factors, and the least likely ones.
    pub fn slowdown(&self, streams: &[Timing]) -> Option<[[f64; 2]; 2]> {
        /// Prompts mostly slow down with the steps.
        const APART: f64 = 0.3;
        let factors = |costs: &Costs| {
            let parts =
                |timing: &Timing| vec![costs.ms(&work(timing)), costs.ms(&work(timing).prefill_alone())];
            let observations: Vec<Observation> =
                streams.iter().map(|timing| observation(timing, parts(timing))).collect();
            let unknowns = [Unknown::default(), Unknown { prior: Some((0.0, APART)), may_be_negative: true }];
            let estimate = Coefficients::new(&observations, &unknowns, LEAST_NOISE)?;
            let (values, errors) = (&estimate.values, estimate.errors());
            Some([
                [values[0], values[0] + values[1]],
                [values[0] - errors[0], values[0] + values[1] - errors[1].min(APART)],
            ])
        };
        let ([likeliest, mut least], mut rng) = (factors(&self.0.costs)?, ChaCha8Rng::seed_from_u64(0));
        for _ in 0..DRAWS {
            let [drawn, _] = factors(&self.0.draw(&mut rng))?;
            least = [0, 1].map(|of| least[of].min(drawn[of]));
        }
        Some([likeliest, least])
    }
}

pub fn from_timings(observed: &ObservedServer) -> Option<Model> {
    let (TimedCosts(costs), [workers, _]) =
        (TimedCosts::new(&observed.timings)?, observed.deployment.layout());
    let most = |of: fn(&Timing) -> f64| quantile(observed.timings.iter().map(of), 0.99).unwrap_or(0.0);
    let reach = Reach {
        running: most(|timing| timing.batch),
        kv_tokens: most(|timing| timing.kv_tokens),
        prompt_tokens: observed.longest_prompt,
        shares_prefixes: observed.counts_hits,
        prefix_distance: f64::INFINITY,
        ..Reach::default()
    };
    let mut pool = Pool::as_stated(costs.costs, &observed.deployment, workers);
    pool.cache.reuse = observed.counts_hits.into();
    let error = |missed: Option<f64>, least: f64| missed.unwrap_or(1.0).min(1.0).hypot(least);
    Some(Model {
        server: pool.into(),
        figures: ModelFigures {
            max_running: pool.max_running,
            kv_tokens: pool.cache.tokens,
            replicas: workers,
            fit: observed.fit.clone(),
            ..cost_figures(&costs, &reach, observed.mean_tokens[0])
        },
        reach,
        requests_per_user: None,
        media_tokens: 0,
        costs,
        prefill_costs: None,
        speed_error: 0.0,
        ttft_error: error(observed.fit.ttft_error, LEAST_ERRORS[0]),
        ttft_error_ms: 0.0,
        tpot_error: error(observed.fit.tpot_error, LEAST_ERRORS[1]),
    })
}
