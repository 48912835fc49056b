//! The highest rate at which a long run meets its SLOs, by the model.
//!
//! Near the limit a queue takes minutes to form and to drain, so neighbouring requests fare alike, and a short run is
//! one sample however many requests it has. The model can afford many long ones.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::fitted::Model;
use super::play::{Detail, Served, play};
use super::reach::Reach;
use super::server::Server;
use super::traffic::{Call, Session, Traffic};
use crate::analysis::stats::{deviation, mean, quantile, samples_of};
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::slo::Slo;
use crate::data::units::{Micros, SECOND};

/// The length of the run that a capacity has to hold for.
const LONG_RUN: Micros = 600 * SECOND;
/// A run at a high rate ends after so many requests. That is harder to pass reliably, not easier.
const MOST_CALLS: usize = 12_000;
/// So many runs give the middle of the limits, and how they spread.
const SPREAD_RUNS: u64 = 12;
/// So many more are played near the safe end, and so many of them may miss. That is one in twenty, which leaves room
/// for chance. The limits are skewed, since one burst can spoil a run, so their deviation alone would say too little.
const SAFE_RUNS: (u64, usize) = (58, 2);
/// The third lowest of so few limits is itself off by about this share of their deviation.
const CHANCE_MARGIN: f64 = 0.4;
/// The model is not trusted to give the limit better than this share.
const LEAST_ERROR: f64 = 0.01;
/// A queue stays bounded only below the most that the server can finish.
const MOST_USE: f64 = 0.995;
/// The search for one run's limit ends when it is known to this factor.
const RESOLUTION: f64 = 1.02;
/// A server that misses its SLOs at this share of its throughput misses them alone.
const LEAST_USE: f64 = 0.002;

/// In sessions a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RateLimit {
    /// Nine long runs in ten, or more, meet the SLOs here.
    pub safe: f64,
    /// Half do.
    pub likely: f64,
    /// Hardly any does.
    pub highest: f64,
    /// What the runs at the limit asked of the server.
    pub reach: Reach,
}

/// Draws the sessions of one run, arriving at one a second.
pub type Draw<'a> = &'a dyn Fn(u64) -> Box<dyn Iterator<Item = Session>>;

/// Absent if no rate meets the SLOs. Each run has arrivals and a server of its own.
pub fn rate_limit(model: &Model, slos: &[Slo], draw: Draw) -> Option<RateLimit> {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let (mut limits, mut reaches) = (Vec::new(), Vec::<Reach>::new());
    for run in 0..SPREAD_RUNS {
        let near = mean(limits.iter().copied()).map(f64::exp);
        let (limit, reach) = model.draw_any(&mut rng).rate_limit(slos, draw(run), near)?;
        limits.push(limit.ln());
        reaches.push(reach);
    }
    let (likely, spread) = (mean(limits.iter().copied())?, deviation(&limits));
    let (mut safe, mut missed) = ((likely - spread).exp(), Vec::new());
    for run in (SPREAD_RUNS..).take(SAFE_RUNS.0 as usize) {
        let server = model.draw_any(&mut rng);
        let mut run = LongRun::new(&server, slos, draw(run));
        if run.meets_slos(safe).is_none() {
            missed.push(run.limit(Some(safe)).map_or(0.0, |(limit, _)| limit));
            missed.sort_by(f64::total_cmp);
            safe = safe.min(missed.get(SAFE_RUNS.1).copied().unwrap_or(safe));
        }
        if safe == 0.0 {
            return None;
        }
    }
    let error = model.tpot_error.hypot(LEAST_ERROR);
    reaches.sort_by(|a, b| a.running.total_cmp(&b.running));
    Some(RateLimit {
        safe: safe * (-error - CHANCE_MARGIN * spread).exp(),
        likely: likely.exp(),
        highest: (likely + 2.0 * spread.hypot(error)).exp(),
        reach: reaches[reaches.len() / 2],
    })
}

impl Server {
    /// The largest share of its limit that any latency reaches under that traffic, and what that asked of the server.
    pub fn strain(&self, slos: &[Slo], traffic: Traffic) -> Option<(f64, Reach)> {
        let latencies: Vec<(&Slo, Metric, Statistic)> = (slos.iter())
            .filter_map(|slo| {
                if let Figure::Latency(metric, statistic) = slo.figure {
                    Some((slo, metric, statistic))
                } else {
                    None
                }
            })
            .collect();
        let needs_gaps = latencies.iter().any(|(_, metric, _)| *metric == Metric::Itl);
        let (mut samples, mut reach) = (vec![Vec::new(); latencies.len()], Reach::default());
        let mut add = |Served { record, .. }| {
            samples
                .iter_mut()
                .zip(&latencies)
                .for_each(|(samples, (_, metric, _))| samples.extend(samples_of(&record, *metric)));
            reach.add(&record);
            Ok(())
        };
        let detail = if needs_gaps { Detail::EveryChunk } else { Detail::FirstAndLast };
        let peaks = play(self, traffic, detail, &mut add).ok()?.peaks;
        let share = |(samples, (slo, metric, statistic)): (Vec<f64>, (&Slo, Metric, Statistic))| {
            let micros = match statistic {
                Statistic::Mean => mean(samples),
                Statistic::Percentile(percent) => quantile(samples, percent / 100.0),
                Statistic::Max => quantile(samples, 1.0),
            };
            Some(micros? / 1e3 / slo.limit_ms(metric)?)
        };
        Some((samples.into_iter().zip(latencies).filter_map(share).fold(0.0, f64::max), reach.at(peaks)))
    }

    /// The highest rate at which one long run of these sessions meets the SLOs. `near` is where to look first.
    pub fn rate_limit(
        &self,
        slos: &[Slo],
        sessions: impl Iterator<Item = Session>,
        near: Option<f64>,
    ) -> Option<(f64, Reach)> {
        LongRun::new(self, slos, sessions).limit(near)
    }
}

struct LongRun<'a, Rest> {
    server: &'a Server,
    slos: &'a [Slo],
    drawn: Vec<Session>,
    calls: usize,
    rest: Rest,
}

impl<'a, Rest: Iterator<Item = Session>> LongRun<'a, Rest> {
    fn new(server: &'a Server, slos: &'a [Slo], sessions: Rest) -> Self {
        Self { server, slos, drawn: Vec::new(), calls: 0, rest: sessions }
    }

    fn limit(&mut self, near: Option<f64>) -> Option<(f64, Reach)> {
        let server = self.server;
        self.draw_until(100 * SECOND);
        let calls = || self.drawn.iter().flat_map(|session| &session.calls);
        let each = |of: &dyn Fn(&Call) -> f64| mean(calls().map(of));
        let reused = |call: &Call| f64::from(call.shared_tokens.min(call.input_tokens)) * server.prefix_reuse;
        let computed = each(&|call| f64::from(call.input_tokens) - reused(call))?;
        let held = each(&|call| {
            f64::from(call.input_tokens) - if call.shares_own_history { 0.0 } else { reused(call) }
        })?;
        let output = each(&|call| (f64::from(call.output_tokens) * server.mean_length_factor()).max(1.0))?;
        let most =
            MOST_USE * server.most_rate(computed, held + output / 2.0, output) * self.drawn.len() as f64
                / self.calls as f64;

        let (mut low, mut high) = (None::<(f64, Reach)>, None::<f64>);
        let (mut rate, mut stride) = near.map_or((most, 1.5), |near| (near.min(most), RESOLUTION.powi(2)));
        loop {
            match self.meets_slos(rate) {
                Some(reach) => low = Some((rate, reach)),
                None => high = Some(rate),
            }
            rate = match (low, high) {
                (Some((low, reach)), Some(high)) if high < low * RESOLUTION * 1.001 => {
                    return Some(((low * high).sqrt(), reach));
                }
                (Some((low, _)), Some(high)) => (low * high).sqrt(),
                (Some(_), None) if rate >= most => return low,
                (Some(_), None) => (rate * stride).min(most),
                (None, _) if rate < most * LEAST_USE && self.requests_hardly_meet(rate) => return None,
                (None, _) => rate / stride,
            };
            stride = (stride * stride).min(4.0);
        }
    }

    fn draw_until(&mut self, at: Micros) {
        while self.calls < MOST_CALLS
            && self.drawn.last().is_none_or(|last| last.at < at)
            && let Some(session) = self.rest.next()
        {
            self.calls += session.calls.len();
            self.drawn.push(session);
        }
    }

    /// Whether requests hardly meet at that rate, so that a lower one cannot help.
    fn requests_hardly_meet(&self, rate: f64) -> bool {
        let alone = |call: &Call| {
            self.server.costs.seconds_alone(call.input_tokens.into(), call.output_tokens.into())
        };
        let seconds = self.drawn.iter().flat_map(|session| &session.calls).map(alone).sum::<f64>();
        rate * seconds / (self.drawn.len() as f64) < 0.05
    }

    /// If it does, with what it asked of the server.
    fn meets_slos(&mut self, rate: f64) -> Option<Reach> {
        /// Even at a low rate, a percentile needs requests.
        const FEWEST_SESSIONS: f64 = 100.0;
        let until = (LONG_RUN as f64 * rate).max(FEWEST_SESSIONS * SECOND as f64) as Micros;
        self.draw_until(until);
        let sessions = self.drawn.iter().take_while(|session| session.at <= until);
        let sessions =
            sessions.map(|session| Session { at: (session.at as f64 / rate) as Micros, ..session.clone() });
        let (strain, reach) = self.server.strain(self.slos, Traffic::open(sessions))?;
        (strain < 1.0).then_some(reach)
    }
}
