//! What the server did differently in the slow stretch, each by a witness of its own.

use itertools::Itertools;

use super::server::thinned;
use super::source::WorkerState;
use crate::analysis::findings::effects::{CLEAR, GROSS, NOTABLE, NOTICEABLE_MS, SLIGHT};
use crate::analysis::model::{Pool, TimedCosts};
use crate::analysis::stats::{mean, median, quantile};
use crate::data::costs::Term;

/// Costs are not quite linear in the batch, and may be off by this share for each factor of e beyond the calm's.
const ERROR_OF_DISTANCE: f64 = 0.1;
/// So many samples show a worker's speed, or a limit.
const FEWEST_SAMPLES: usize = 3;
/// Requests wait for a cache that is so full, since the next one does not fit.
const FULL_CACHE: f64 = 0.7;
/// This share of the samples with a queue lie at its limit.
const MOST_SAMPLES: f64 = 0.6;
/// A queue shows its limit if it is this share of the longest. Shorter ones come and go behind any prompt.
const LONG_QUEUE: f64 = 0.2;
/// A few samples may pass a limit, since a log's times are not the scheduler's.
const TOP: f64 = 0.9;

#[derive(Clone, Debug, PartialEq)]
pub enum ServerChange {
    /// `workers` is empty where all were slower.
    Slower {
        factor: f64,
        workers: Vec<usize>,
    },
    SlowerPrompts {
        factor: f64,
    },
    FewerWorkers {
        before: usize,
        now: usize,
        lost: Vec<usize>,
    },
    /// One worker took this share of the requests.
    Skewed {
        worker: usize,
        share: f64,
        workers: usize,
    },
    LowerLimit {
        most_running: f64,
        before: f64,
    },
    /// Sizes are present where the server states them. `limit` is in held tokens, if requests waited for room.
    SmallerCache {
        sizes: Option<[f64; 2]>,
        limit: Option<f64>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    Running(f64),
    Tokens(f64),
}

impl Limit {
    pub fn apply(self, pool: &mut Pool) {
        match self {
            Self::Running(most) => pool.max_running = Some(most.round().max(1.0) as u32),
            Self::Tokens(most) => pool.cache.tokens = Some(most as u64),
        }
    }

    /// The limit that held requests back, if they waited at one level.
    pub fn met_in(samples: &[WorkerState], costs: &TimedCosts) -> Option<Self> {
        // In requests or in noticeable delays.
        let queue = |sample: &WorkerState| {
            let delay = sample.to_first_token.map_or(0.0, |own| own.ms - NOTABLE * costs.ms(&own));
            sample.queued.unwrap_or(delay / NOTICEABLE_MS)
        };
        let [short, long] =
            [0.25, TOP].map(|share| quantile(samples.iter().map(queue), share).unwrap_or(0.0));
        let waited =
            samples.iter().filter(|sample| queue(sample) >= (LONG_QUEUE * long).max(1.0)).collect_vec();
        (waited.len() >= FEWEST_SAMPLES).then_some(())?;
        let at = |of: fn(&WorkerState) -> f64, share| quantile(waited.iter().map(|sample| of(sample)), share);
        let (running, tokens) = (at(|own| own.running, TOP)?, at(|own| own.held_tokens, 0.5)?);
        let is_level = at(|own| own.running, 1.0 - MOST_SAMPLES)? * SLIGHT >= running;
        // Requests also wait for a moment behind a prompt, while more could run.
        let workers = waited.iter().map(|sample| sample.worker).unique().collect_vec();
        let usual_top = quantile(
            samples.iter().filter(|own| workers.contains(&own.worker)).map(|own| own.running),
            0.75,
        )?;
        let is_top = running * SLIGHT >= usual_top;
        let is_level = is_level && is_top;
        match median(waited.iter().filter_map(|sample| sample.kv_use)) {
            Some(used) if used >= FULL_CACHE && !is_level || used >= 1.0 / SLIGHT => {
                Some(Self::Tokens(tokens))
            }
            _ if is_level => Some(Self::Running(running)),
            // A delay before the engine is the same for all, where a queue grows.
            None => (long > GROSS * short).then_some(Self::Tokens(tokens)),
            Some(_) => is_top.then_some(Self::Running(running)),
        }
    }

    /// The change, if the calm went past this limit.
    pub fn as_change(self, calm: &[WorkerState]) -> Option<ServerChange> {
        let top = |of: fn(&WorkerState) -> f64| quantile(calm.iter().map(of), TOP);
        match self {
            Self::Running(most_running) => {
                let before = top(|own| own.running)
                    .filter(|before| *before > (SLIGHT * most_running).max(most_running + 1.0))?;
                Some(ServerChange::LowerLimit { most_running, before })
            }
            Self::Tokens(tokens) => (quantile(calm.iter().map(|own| own.held_tokens), 1.0)?
                > SLIGHT * tokens)
                .then_some(ServerChange::SmallerCache { sizes: None, limit: Some(tokens) }),
        }
    }
}

impl ServerChange {
    /// One slow worker is played as all of them slow, which it is at most.
    pub fn apply(&self, pool: &mut Pool) {
        match *self {
            Self::Slower { factor, .. } => pool.slowdown *= factor,
            Self::SlowerPrompts { factor } => [Term::PromptToken, Term::AttendedPair, Term::PromptStep]
                .into_iter()
                .for_each(|term| pool.costs.each[term] *= factor),
            Self::FewerWorkers { before, now, .. } => pool.workers = (pool.workers * now / before).max(1),
            Self::Skewed { share, workers, .. } => {
                pool.workers = ((pool.workers as f64 / (share * workers as f64)) as usize).max(1)
            }
            Self::LowerLimit { most_running, .. } => Limit::Running(most_running).apply(pool),
            Self::SmallerCache { limit, .. } => {
                limit.into_iter().for_each(|tokens| Limit::Tokens(tokens).apply(pool))
            }
        }
    }

    /// By the prompts that each of so many `workers` began while its streams ran.
    pub fn in_balance(calm: &[WorkerState], slow: &[WorkerState], workers: usize) -> Option<Self> {
        let busiest = |samples: &[WorkerState]| {
            let streams = samples.iter().filter_map(|sample| Some((sample.worker, sample.streaming?)));
            let sums = streams
                .into_grouping_map()
                .fold((0.0, 0.0), |(prompts, ms), _, own| (prompts + own.others[0], ms + own.ms));
            let rates = sums.into_iter().map(|(worker, (prompts, ms))| (worker, prompts / ms)).collect_vec();
            let (worker, most) = rates.iter().copied().max_by(|a, b| a.1.total_cmp(&b.1))?;
            Some((worker, most / rates.iter().map(|own| own.1).sum::<f64>()))
        };
        let ((_, usual), (worker, share)) = (busiest(calm)?, busiest(slow)?);
        (workers > 1 && share >= CLEAR * usual).then_some(Self::Skewed { worker, share, workers })
    }

    /// By the streams' times, against the costs of the calm. `serving` workers took requests at once.
    pub fn in_speed(
        calm: &[WorkerState],
        slow: &[WorkerState],
        costs: &TimedCosts,
        serving: usize,
    ) -> Option<Self> {
        let streams = |samples: &[WorkerState], worker: Option<usize>| {
            let own = samples.iter().filter(|sample| worker.is_none_or(|worker| sample.worker == worker));
            Some(thinned(own.filter_map(|sample| sample.streaming)))
                .filter(|streams| streams.len() >= FEWEST_SAMPLES)
        };
        let batch = |samples: &[WorkerState]| mean(streams(samples, None)?.iter().map(|timing| timing.batch));
        let doubt = (ERROR_OF_DISTANCE * (batch(slow)? / batch(calm)?).ln().max(0.0)).exp();
        let of_worker = |worker: usize| {
            let [likeliest, least] = costs.slowdown(&streams(slow, Some(worker))?)?;
            // A card that was always slower explains nothing.
            let usual = streams(calm, Some(worker))
                .and_then(|own| costs.slowdown(&own))
                .map_or(1.0, |[own, _]| own[0].max(1.0));
            Some((worker, likeliest[0] / usual, least[0] / usual / doubt))
        };
        let each = slow.iter().map(|sample| sample.worker).unique().filter_map(of_worker).collect_vec();
        let quickest = each.iter().map(|own| own.1).reduce(f64::min)?;
        let slower = each
            .iter()
            .filter(|(_, factor, least)| {
                *least >= SLIGHT && *factor >= NOTABLE * quickest || *factor >= CLEAR * quickest
            })
            .collect_vec();
        // In a redeploy the old pods still end their requests, so the uneven ones must have served beside the others.
        let serves = |worker: usize| slow.iter().filter(|sample| sample.worker == worker).count() as f64;
        let is_beside = serving > 1
            && each
                .iter()
                .any(|own| own.1 < NOTABLE && GROSS * serves(own.0) * each.len() as f64 >= slow.len() as f64);
        if let Some(factor) =
            slower.iter().map(|own| own.1).reduce(f64::max).filter(|_| is_beside || slower.len() >= serving)
        {
            return Some(Self::Slower {
                factor,
                workers: slower.iter().map(|own| own.0).filter(|_| is_beside).collect(),
            });
        }
        let [[steps, prompts], least] = costs.slowdown(&streams(slow, None)?)?;
        if least[0] >= SLIGHT * doubt || least[1] >= CLEAR && steps >= NOTABLE {
            return Some(Self::Slower { factor: steps, workers: Vec::new() });
        }
        (least[1] >= CLEAR).then_some(Self::SlowerPrompts { factor: prompts })
    }
}
