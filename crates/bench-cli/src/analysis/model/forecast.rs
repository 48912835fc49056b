//! The 80% intervals of a prediction: the same traffic through servers that fit the measurements about as well.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use statrs::distribution::{ContinuousCDF, Normal};

use super::fitted::{Model, rounded};
use super::play::{Detail, Served, play};
use super::server::Server;
use super::traffic::Traffic;
use crate::analysis::stats::{StepSummary, quantile};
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

/// The model's server with the luck that gives a middling TTFT. Users in lockstep fall into one of several rhythms,
/// and a millisecond at the frontend decides which.
pub fn typical_server<'a>(model: &Model, traffic: &dyn Fn() -> Traffic<'a>) -> Result<Server> {
    const SEEDS: u64 = 7;
    let mut calls = traffic().sessions.scan(0, |calls, session| {
        *calls += session.calls.len();
        Some(*calls)
    });
    let is_long = traffic().deadline.is_none() && calls.any(|calls| calls >= LONG_LOAD.0);
    if !model.server.has_chance() || is_long {
        return Ok(model.server);
    }
    let servers = (0..SEEDS).map(|seed| Server { seed, ..model.server });
    let mut tried =
        servers.map(|server| Ok((means(&server, traffic())?[0], server))).collect::<Result<Vec<_>>>()?;
    tried.sort_by(|a, b| a.0.total_cmp(&b.0));
    Ok(tried[tried.len() / 2].1)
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
        ttft_ms: range(0, mean(step.latencies.ttft_ms), ttft_error),
        tpot_ms: range(1, mean(step.latencies.tpot_ms), tpot_error),
        e2e_ms: range(2, mean(step.latencies.e2e_ms), tpot_error),
        output_tokens_per_s: range(3, step.output_tokens_per_s, tpot_error * busy),
        requests_per_s: range(4, step.requests_per_s, tpot_error * busy),
    })
}

/// The mean TTFT, TPOT and E2E, and the tokens and requests a second.
fn means(server: &Server, traffic: Traffic) -> Result<[f64; 5]> {
    let (mut sums, mut counts) = ([0.0; 5], [0.0; 5]);
    let mut add = |Served { record, .. }| {
        let figures = [
            record.ttft().map(|micros| micros as f64),
            record.tpot(),
            record.e2e().map(|micros| micros as f64),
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
    Ok([sums[0] / counts[0], sums[1] / counts[1], sums[2] / counts[2], sums[3] / seconds, sums[4] / seconds])
}
