//! The 80% intervals of a prediction: the same traffic through servers that fit the measurements about as well.

use std::ops::RangeInclusive;

use itertools::Itertools;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use statrs::distribution::{ContinuousCDF, Normal};

use super::excerpt::{LONG_LOAD, TrafficExcerpt};
use super::fitted::{HALF_WIDTH, Model, rounded};
use super::play::{Detail, Served, play};
use super::server::Server;
use super::traffic::Traffic;
use crate::analysis::stats::{StepSummary, deviation, is_good, median, quantile};
use crate::data::exit::Result;
use crate::data::model::Ranges;
use crate::data::slo::Slo;
use crate::data::units::to_seconds;

/// With so many, the second lowest and the second highest enclose 80%.
const SERVERS: usize = 19;
/// For a long load so few do.
const FEW_SERVERS: usize = 7;

/// A short load has more chance in it and is quick to play, so as many seeds are tried as make so many requests.
const SEEDS: RangeInclusive<usize> = 11..=61;
const REQUESTS_FOR_SEEDS: usize = 20_000;

/// A model that does not explain its run is off by at least this share.
const ERROR_IN_DOUBT: f64 = 0.25;
/// Blocks and chat templates move the hits by about this share, even where nothing is evicted.
const HIT_ERROR: f64 = 0.01;
/// Even at a low rate, the speed decides which requests end within the step.
const LEAST_BUSY: f64 = 0.1;

// The places of the figures that `means` gives.
const TTFT: usize = 0;
const TPOT: usize = 1;
const E2E: usize = 2;
const CACHED: usize = 3;
const TOKENS: usize = 4;
const REQUESTS: usize = 5;
const GOODPUT: usize = 6;

/// The model's server with the luck that gives the most middling figures. Users in lockstep fall into one of several
/// rhythms, and a millisecond at the frontend decides which; so does a router's choice what a cache evicts.
pub fn typical_server(model: &Model, load: &TrafficExcerpt) -> Result<Server> {
    /// No server repeats its speed better than this share. Without it most seeds would give the very same order.
    const SPEED_JITTER: f64 = 0.005;
    if !model.server.has_chance() || !load.is_from_the_start {
        return Ok(model.server);
    }
    let mut requests = 0;
    let mut count = |_| {
        requests += 1;
        Ok(())
    };
    play(&model.server, load.traffic(), Detail::FirstAndLast, &mut count)?;
    let seeds = (REQUESTS_FOR_SEEDS / requests.max(1)).clamp(*SEEDS.start(), *SEEDS.end());
    let with = |seed: usize| {
        let side = 2.0 * seed as f64 / (seeds - 1) as f64 - 1.0;
        Server { seed: seed as u64, ..model.server.slower_by(1.0 + SPEED_JITTER * side) }
    };
    let tried = (0..seeds).map(|seed| means(&with(seed), load.traffic(), &[])).collect::<Result<Vec<_>>>()?;
    // Each figure counts by how much it varies, or TTFT alone would decide.
    let squared_scores = [TTFT, TPOT, CACHED, TOKENS].map(|figure| {
        let all = tried.iter().map(|own| own[figure]).collect_vec();
        let (middle, spread) = (median(&all).unwrap_or(0.0), deviation(&all));
        all.iter().map(|own| ((own - middle) / spread).powi(2)).collect_vec()
    });
    let distance =
        |seed: &usize| squared_scores.iter().map(|own| own[*seed]).filter(|own| own.is_finite()).sum::<f64>();
    Ok(with((0..seeds).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(0)))
}

/// `step` was played on `typical`, and `beyond` is the error of going past what was measured.
pub fn ranges(
    model: &Model,
    typical: &Server,
    load: &TrafficExcerpt,
    step: &StepSummary,
    beyond: f64,
) -> Result<Ranges> {
    let slos: Vec<Slo> = step.slo.iter().flat_map(|slo| &slo.checks).map(|check| check.slo.clone()).collect();
    let (own, mut rng) = (means(typical, load.traffic(), &slos)?, ChaCha8Rng::seed_from_u64(0));
    let servers = if step.requests.sent as usize >= LONG_LOAD { FEW_SERVERS } else { SERVERS };
    let luck = |place: usize| Normal::standard().inverse_cdf((place + 1) as f64 / (servers + 1) as f64);
    let others = (0..servers)
        .map(|place| means(&model.draw(luck(place), &mut rng), load.traffic(), &slos))
        .collect::<Result<Vec<_>>>()?;
    let in_doubt = if model.figures.fit.explains_run { 0.0 } else { ERROR_IN_DOUBT };
    let distance = beyond.hypot(in_doubt);
    let range = |figure: usize, value: Option<f64>, error: f64| {
        let changes = || {
            others.iter().map(|other| (other[figure] / own[figure]).ln()).filter(|change| change.is_finite())
        };
        let end = |share: f64, side: f64| {
            let spread = (quantile(changes(), share).unwrap_or(0.0) * side).max(0.0);
            // What the model missed of a run holds that run's chance too, so only for a table do the two add up.
            let join = if model.requests_per_user.is_some() { f64::hypot } else { f64::max };
            (side * join(spread, HALF_WIDTH * error)).exp()
        };
        value.map(|value| {
            [rounded(value * end(0.1, -1.0)).min(value), rounded(value * end(0.9, 1.0)).max(value)]
        })
    };
    let of_frontend = step.latencies.ttft_ms.map_or(0.0, |ttft| (model.ttft_error_ms / ttft.mean).min(1.0));
    let ttft_error = model.ttft_error.hypot(of_frontend).hypot(2.0 * distance);
    let tpot_error = model.tpot_error.hypot(distance);
    // The server's speed does not change the time that users think, nor a rate that it keeps up with.
    let waiting =
        step.mean_in_flight.zip(step.concurrency).map(|(requests, users)| requests / f64::from(users));
    let busy = waiting.or(step.requests.share(step.requests.cut_off)).unwrap_or(0.0).clamp(LEAST_BUSY, 1.0);
    let mean = |latency: Option<crate::analysis::stats::Distribution>| latency.map(|latency| latency.mean);
    Ok(Ranges {
        ttft_ms: range(TTFT, mean(step.latencies.ttft_ms), ttft_error),
        tpot_ms: range(TPOT, mean(step.latencies.tpot_ms), tpot_error),
        e2e_ms: range(E2E, mean(step.latencies.e2e_ms), tpot_error),
        output_tokens_per_s: range(TOKENS, step.output_tokens_per_s, tpot_error * busy),
        requests_per_s: range(REQUESTS, step.requests_per_s, tpot_error * busy),
        goodput_per_s: step.slo.as_ref().and_then(|slo| {
            let missing = 1.0 - slo.attainment.unwrap_or(0.0);
            range(GOODPUT, slo.goodput_per_s, (tpot_error * busy).hypot(ttft_error * missing))
        }),
        cache_hit_rate: range(
            CACHED,
            step.cache_hit_rate.filter(|rate| *rate > 0.0),
            HIT_ERROR.hypot(distance),
        )
        .map(|ends| ends.map(|end| end.min(1.0))),
    })
}

/// The mean TTFT, TPOT, E2E and cached tokens, and the tokens, requests and good requests a second.
fn means(server: &Server, traffic: Traffic, slos: &[Slo]) -> Result<[f64; 7]> {
    let (mut sums, mut counts) = ([0.0; 7], [0.0; 7]);
    let mut add = |Served { record, .. }| {
        let figures = [
            record.ttft().map(|micros| micros as f64),
            record.tpot(),
            record.e2e().map(|micros| micros as f64),
            record.cached_tokens.map(f64::from),
            record.output_tokens.map(f64::from),
            record.is_ok().then_some(1.0),
            is_good(slos, &record).then_some(1.0),
        ];
        for (place, figure) in figures.into_iter().enumerate() {
            sums[place] += figure.unwrap_or(0.0);
            counts[place] += f64::from(figure.is_some());
        }
        Ok(())
    };
    let seconds = to_seconds(play(server, traffic, Detail::FirstAndLast, &mut add)?.end_us);
    Ok(std::array::from_fn(|place| sums[place] / if place < TOKENS { counts[place] } else { seconds }))
}
