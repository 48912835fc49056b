//! The 80% intervals of a prediction: the same traffic through servers that fit the measurements about as well.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use statrs::distribution::{ContinuousCDF, Normal};

use super::fitted::{Model, rounded};
use super::play::{Detail, Served, play};
use super::server::Server;
use super::traffic::Traffic;
use crate::analysis::stats::{StepSummary, median, quantile};
use crate::data::exit::Result;
use crate::data::model::Ranges;
use crate::data::units::to_seconds;

/// With so many, the second lowest and the second highest enclose 80%.
const SERVERS: usize = 19;
/// In a load of so many requests chance evens out, and so few servers do.
const LONG_LOAD: (usize, usize) = (5000, 7);
/// Half of an 80% interval, in standard deviations.
const HALF_WIDTH: f64 = 1.2816;
/// What the model's form is off by, as a share, for each factor of e beyond the measured loads.
const ERROR_OF_DISTANCE: f64 = 0.03;
/// One that does not explain its run is off by at least this share.
const ERROR_IN_DOUBT: f64 = 0.25;

// The places of the figures that `means` gives.
const TTFT: usize = 0;
const TPOT: usize = 1;
const E2E: usize = 2;
const CACHED: usize = 3;
const TOKENS: usize = 4;
const REQUESTS: usize = 5;

/// The model's server with the luck that gives the most middling figures. Users in lockstep fall into one of several
/// rhythms, and a millisecond at the frontend decides which; so does a router's choice what a cache evicts.
pub fn typical_server<'a>(model: &Model, traffic: &dyn Fn() -> Traffic<'a>) -> Result<Server> {
    const SEEDS: u64 = 11;
    let mut calls = traffic().sessions.scan(0, |calls, session| {
        *calls += session.calls.len();
        Some(*calls)
    });
    let is_long = traffic().deadline.is_none() && calls.any(|calls| calls >= LONG_LOAD.0);
    if !model.server.has_chance() || is_long {
        return Ok(model.server);
    }
    let with = |seed| Server { seed, ..model.server };
    let tried = (0..SEEDS).map(|seed| means(&with(seed), traffic())).collect::<Result<Vec<_>>>()?;
    let middles = [TTFT, TPOT, CACHED].map(|figure| (figure, median(tried.iter().map(|own| own[figure]))));
    let distance = |seed: &u64| {
        let off = |(figure, middle): &(usize, Option<f64>)| {
            Some((tried[*seed as usize][*figure] / (*middle)?).ln().powi(2))
        };
        middles.iter().filter_map(off).filter(|off| off.is_finite()).sum::<f64>()
    };
    Ok(with((0..SEEDS).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(0)))
}

/// `step` was played on `typical`, and `beyond` is how many times the step exceeds what was measured.
pub fn ranges<'a>(
    model: &Model,
    typical: &Server,
    traffic: &dyn Fn() -> Traffic<'a>,
    step: &StepSummary,
    beyond: f64,
) -> Result<Ranges> {
    let (own, mut rng) = (means(typical, traffic())?, ChaCha8Rng::seed_from_u64(0));
    let servers = if step.requests.sent as usize >= LONG_LOAD.0 { LONG_LOAD.1 } else { SERVERS };
    let luck = |place: usize| Normal::standard().inverse_cdf((place + 1) as f64 / (servers + 1) as f64);
    let others = (0..servers)
        .map(|place| means(&model.draw(luck(place), &mut rng), traffic()))
        .collect::<Result<Vec<_>>>()?;
    let in_doubt = if model.figures.fit.explains_run { 0.0 } else { ERROR_IN_DOUBT };
    let distance = (ERROR_OF_DISTANCE * beyond.max(1.0).ln()).hypot(in_doubt);
    let range = |figure: usize, value: Option<f64>, error: f64| {
        let changes = || {
            others.iter().map(|other| (other[figure] / own[figure]).ln()).filter(|change| change.is_finite())
        };
        let end = |share: f64, side: f64| {
            let spread = (quantile(changes(), share).unwrap_or(0.0) * side).max(0.0);
            (side * spread.hypot(HALF_WIDTH * error)).exp()
        };
        value.map(|value| {
            [rounded(value * end(0.1, -1.0)).min(value), rounded(value * end(0.9, 1.0)).max(value)]
        })
    };
    let (ttft_error, tpot_error) = (model.ttft_error.hypot(2.0 * distance), model.tpot_error.hypot(distance));
    // At a rate that the server keeps up with, its speed hardly changes its throughput.
    let busy = if step.concurrency.is_some() {
        1.0
    } else {
        step.requests.share(step.requests.cut_off).unwrap_or(0.0).max(0.1)
    };
    let mean = |latency: Option<crate::analysis::stats::Distribution>| latency.map(|latency| latency.mean);
    Ok(Ranges {
        ttft_ms: range(TTFT, mean(step.latencies.ttft_ms), ttft_error),
        tpot_ms: range(TPOT, mean(step.latencies.tpot_ms), tpot_error),
        e2e_ms: range(E2E, mean(step.latencies.e2e_ms), tpot_error),
        output_tokens_per_s: range(TOKENS, step.output_tokens_per_s, tpot_error * busy),
        requests_per_s: range(REQUESTS, step.requests_per_s, tpot_error * busy),
    })
}

/// The mean TTFT, TPOT, E2E and cached tokens, and the tokens and requests a second.
fn means(server: &Server, traffic: Traffic) -> Result<[f64; 6]> {
    let (mut sums, mut counts) = ([0.0; 6], [0.0; 6]);
    let mut add = |Served { record, .. }| {
        let figures = [
            record.ttft().map(|micros| micros as f64),
            record.tpot(),
            record.e2e().map(|micros| micros as f64),
            record.cached_tokens.map(f64::from),
            record.output_tokens.map(f64::from),
            record.is_ok().then_some(1.0),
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
