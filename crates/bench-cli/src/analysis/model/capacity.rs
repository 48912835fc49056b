//! The highest load at which a long run meets its SLOs, by the model.
//!
//! Near the limit a queue takes minutes to form and to drain, so neighbouring requests fare alike, and a short run is
//! one sample however many requests it has. The model can afford many long ones.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::cache::tokens_of;
use super::fitted::Model;
use super::play::{Detail, Served, play};
use super::reach::Reach;
use super::server::Server;
use super::traffic::{Call, Session, Traffic};
use crate::analysis::stats::{deviation, mean, samples_of, statistic_of};
use crate::data::costs::Extras;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::plan::Pattern;
use crate::data::slo::Slo;
use crate::data::units::{Micros, SECOND, three_figures, to_seconds};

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

/// As for a search.
const MOST_USERS: f64 = 4096.0;

/// What a load is counted in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    SessionsASecond,
    Users,
}

impl Unit {
    pub fn of(pattern: &Pattern) -> Self {
        if pattern.concurrency().is_some() { Self::Users } else { Self::SessionsASecond }
    }

    /// To a load that can be run and printed.
    pub fn rounded(self, load: f64) -> f64 {
        if self == Self::Users { load.floor().max(1.0) } else { three_figures(load) }
    }

    pub fn in_words(self, load: f64) -> String {
        if self == Self::Users { format!("{load} users") } else { format!("{load}/s") }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LoadLimit {
    /// Nine long runs in ten, or more, meet the SLOs here.
    pub safe: f64,
    /// Half do.
    pub likely: f64,
    /// Hardly any does.
    pub highest: f64,
    /// What the runs at the limit asked of the server.
    pub reach: Reach,
}

/// Absent if no load meets the SLOs. Each run has a server of its own, and sessions from `draw` at one a second.
pub fn load_limit(
    model: &Model,
    slos: &[Slo],
    unit: Unit,
    draw: &dyn Fn(u64) -> Traffic<'static>,
) -> Option<LoadLimit> {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let (mut limits, mut reaches) = (Vec::new(), Vec::<Reach>::new());
    for run in 0..SPREAD_RUNS {
        let near = mean(limits.iter().copied()).map(f64::exp);
        let (limit, reach) = model.draw_any(&mut rng).load_limit(slos, unit, draw(run), near)?;
        limits.push(limit.ln());
        reaches.push(reach);
    }
    let (likely, spread) = (mean(limits.iter().copied())?, deviation(&limits));
    let (mut safe, mut missed) = ((likely - spread).exp(), Vec::new());
    for run in (SPREAD_RUNS..).take(SAFE_RUNS.0 as usize) {
        let server = model.draw_any(&mut rng);
        let mut run = LongRun::new(&server, slos, unit, draw(run));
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
    Some(LoadLimit {
        safe: safe * (-error - CHANCE_MARGIN * spread).exp(),
        likely: likely.exp(),
        highest: (likely + 2.0 * spread.hypot(error)).exp(),
        reach: reaches[reaches.len() / 2],
    })
}

impl Server {
    /// The tokens that a call computes, holds on average and makes, if all that it shares is in the cache.
    pub(super) fn demand_of(&self, call: &Call) -> [f64; 3] {
        let (input, output) = (
            f64::from(call.input_tokens),
            (f64::from(call.output_tokens) * self.mean_length_factor()).max(1.0),
        );
        let reused = f64::from(call.shared_tokens).min(input) * self.front().cache.reuse;
        [input - reused, input - reused.min(tokens_of(&call.prefix) as f64) + output / 2.0, output]
    }

    /// The largest share of its limit that any latency reaches under that traffic, and what that asked of the server.
    pub fn slo_use(&self, slos: &[Slo], traffic: Traffic) -> Option<(f64, Reach)> {
        self.slo_use_from(0, slos, traffic)
    }

    /// The same for the requests from a moment on.
    pub(super) fn slo_use_from(&self, from: Micros, slos: &[Slo], traffic: Traffic) -> Option<(f64, Reach)> {
        let latencies: Vec<(&Slo, Metric, Statistic)> = (slos.iter())
            .filter_map(|slo| {
                if let Figure::Latency(metric, statistic) = slo.figure {
                    Some((slo, metric, statistic))
                } else {
                    None
                }
            })
            .collect();
        let (mut samples, mut reach) = (vec![Vec::new(); latencies.len()], Reach::default());
        let mut add = |Served { record, .. }| {
            samples
                .iter_mut()
                .zip(&latencies)
                .filter(|(_, (slo, ..))| record.planned_us >= from && slo.covers(record.class.as_deref()))
                .for_each(|(samples, (_, metric, _))| samples.extend(samples_of(&record, *metric)));
            reach.add(&record);
            Ok(())
        };
        let peaks = play(self, traffic, Detail::for_slos(slos), &mut add).ok()?.peaks;
        let share = |(samples, (slo, metric, statistic)): (Vec<f64>, (&Slo, Metric, Statistic))| {
            Some(statistic_of(samples, statistic)? / 1e3 / slo.limit_ms(metric)?)
        };
        Some((samples.into_iter().zip(latencies).filter_map(share).fold(0.0, f64::max), reach.at(peaks)))
    }

    /// The highest load at which one long run of these sessions meets the SLOs. `near` is where to look first.
    pub fn load_limit(
        &self,
        slos: &[Slo],
        unit: Unit,
        sessions: Traffic,
        near: Option<f64>,
    ) -> Option<(f64, Reach)> {
        LongRun::new(self, slos, unit, sessions).limit(near)
    }
}

struct LongRun<'a> {
    server: &'a Server,
    slos: &'a [Slo],
    unit: Unit,
    extras: Extras,
    drawn: Vec<Session>,
    calls: usize,
    rest: Box<dyn Iterator<Item = Session> + 'a>,
    /// A session's time on the idle server, with its pauses.
    session_s: f64,
}

impl<'a> LongRun<'a> {
    fn new(server: &'a Server, slos: &'a [Slo], unit: Unit, traffic: Traffic<'a>) -> Self {
        let (extras, rest) = (traffic.extras, traffic.sessions);
        let mut run = Self { server, slos, unit, extras, drawn: Vec::new(), calls: 0, rest, session_s: 0.0 };
        run.draw_until(100 * SECOND);
        let pauses = |session: &Session| session.calls.iter().map(|call| to_seconds(call.pause)).sum::<f64>();
        run.session_s = run.busy_s() + mean(run.drawn.iter().map(pauses)).unwrap_or(0.0);
        run
    }

    fn limit(&mut self, near: Option<f64>) -> Option<(f64, Reach)> {
        let server = self.server;
        let calls = || self.drawn.iter().flat_map(|session| session.calls.iter());
        let each = |of: &dyn Fn(&Call) -> f64| mean(calls().map(of));
        let [computed, context, output] = [0, 1, 2].map(|part| each(&|call| server.demand_of(call)[part]));
        let most = MOST_USE * server.most_rate(computed?, context?, output?) * self.drawn.len() as f64
            / self.calls as f64;

        // Users queue without bound, so only a latency limits them.
        let (first, most) = match self.unit {
            Unit::SessionsASecond => (most, most),
            Unit::Users => ((most * self.session_s).clamp(1.0, MOST_USERS), MOST_USERS),
        };
        let (mut low, mut high) = (None::<(f64, Reach)>, None::<f64>);
        let (mut rate, mut stride) = near.map_or((first, 1.5), |near| (near.min(most), RESOLUTION.powi(2)));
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
                (None, _) if self.is_least(rate, most) => return None,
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

    /// A session's time on the idle server, without its pauses.
    fn busy_s(&self) -> f64 {
        let alone = |call: &Call| {
            let computed = f64::from(call.input_tokens.saturating_sub(call.shared_tokens));
            self.server.seconds_alone(computed, call.output_tokens.into())
        };
        mean(self.drawn.iter().map(|session| session.calls.iter().map(alone).sum::<f64>())).unwrap_or(0.0)
    }

    /// Whether requests hardly meet at that load, so that a lower one cannot help.
    fn is_least(&self, load: f64, most: f64) -> bool {
        match self.unit {
            Unit::SessionsASecond => load < most * LEAST_USE && load * self.busy_s() < 0.05,
            Unit::Users => load <= 1.0,
        }
    }

    /// If it does, with what it asked of the server.
    fn meets_slos(&mut self, load: f64) -> Option<Reach> {
        /// Even at a low load, a percentile needs requests.
        const FEWEST_SESSIONS: f64 = 100.0;
        let users = (self.unit == Unit::Users).then(|| load.round().max(1.0));
        // Users start one by one over a session's time, which is not judged, since no steady load starts together.
        let (rate, ramp) =
            users.map_or((load, 0), |users| (users / self.session_s, (self.session_s * 1e6) as Micros));
        let sessions =
            (to_seconds(LONG_RUN + ramp) * rate).max(FEWEST_SESSIONS).max(2.0 * users.unwrap_or(0.0));
        let until = (sessions * SECOND as f64) as Micros;
        self.draw_until(until);
        let sessions = self.drawn.iter().take_while(|session| session.at <= until);
        let sessions =
            sessions.map(|session| Session { at: (session.at as f64 / rate) as Micros, ..session.clone() });
        let traffic = Traffic {
            users: users.map(|users| users as u32),
            extras: self.extras,
            ..Traffic::open(sessions)
        };
        // Too few sessions were drawn to keep so many users busy.
        let from = if users.is_some_and(|users| 2.0 * users > self.drawn.len() as f64) { 0 } else { ramp };
        let (slo_use, reach) = self.server.slo_use_from(from, self.slos, traffic)?;
        (slo_use < 1.0).then_some(reach)
    }
}
