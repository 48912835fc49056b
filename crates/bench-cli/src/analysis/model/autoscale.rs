//! The replicas that each window of a long load needs, and those that an autoscaler would have running.
//!
//! The autoscaler behaves as Kubernetes' does by default. It goes by the work that arrives, so its course is known
//! before anything is played.

use itertools::Itertools;

use super::fitted::Model;
use super::play::MOST_REQUESTS;
use super::reach::Reach;
use super::server::Server;
use super::traffic::{Session, Traffic};
use crate::data::deployment::MOST_WORKERS;
use crate::data::model::Autoscaling;
use crate::data::slo::Slo;
use crate::data::units::{Micros, SECOND, Span, to_seconds};

/// It decides so often, by the mean of so many decisions' load, and keeps a replica for so many after it was needed.
const TICK: Micros = 15 * SECOND;
const AVERAGED_TICKS: usize = 4;
const KEPT_TICKS: usize = 20;
/// It aims at no more than this share of the least load a replica that has missed the SLOs.
const MARGIN: f64 = 0.9;
/// A window begins with the requests and prefixes that the time before it has left.
const LEAD_IN: Micros = 60 * SECOND;
/// With so many times the replicas that the work fills, and so little gained by more, requests miss the SLOs alone.
const NO_QUEUE: (f64, f64) = (4.0, 0.97);

pub struct Fleet {
    pub figures: Autoscaling,
    /// The fewest replicas that meet the SLOs in every window in which any do.
    pub fixed: usize,
    /// What each window asked of the replicas that it needs.
    pub reach: Reach,
    /// From each of these times on.
    pub serving: Vec<(Micros, usize)>,
}

impl Fleet {
    /// Absent if no number of replicas meets the SLOs in any window. The load lasts at least for `length`.
    pub fn plan(
        model: &Model,
        slos: &[Slo],
        traffic: Traffic,
        [length, window, start_up]: [Span; 3],
    ) -> Option<Self> {
        // A fleet that held only if the model were exact would miss half of the time.
        let server = &model.slowest_likely();
        let (work, needed, reach) = size_windows(server, slos, traffic, window.0);
        let fixed = needed.iter().copied().max().flatten()?;
        let ticks = work.len().max(length.0.div_ceil(TICK) as usize);
        let load = |tick: usize| {
            // Whoever starts the day knows its first minute.
            let last = tick.max(AVERAGED_TICKS).min(ticks);
            let recent = last.saturating_sub(AVERAGED_TICKS)..last;
            recent.clone().filter_map(|tick| work.get(tick)).sum::<f64>() / recent.len() as f64
        };
        let ticks_of = |place: usize| {
            let tick = |place: usize| (place as u64 * window.0 / TICK) as usize;
            tick(place).min(ticks - 1)..tick(place + 1).max(tick(place) + 1).min(ticks)
        };
        let peaks = needed.iter().enumerate().filter_map(|(place, needed)| {
            Some((ticks_of(place).map(|tick| load(tick + 1)).fold(0.0, f64::max), (*needed)? as f64))
        });
        let held = peaks.clone().map(|(peak, needed)| peak / needed).fold(0.0, f64::max);
        let aim = peaks
            .filter(|(peak, _)| *peak > 0.0)
            .map(|(peak, needed)| MARGIN * peak / (needed - 1.0))
            .fold(held, f64::min);

        let wanted =
            (0..ticks).map(|tick| ((load(tick) / aim).ceil() as usize).clamp(1, fixed)).collect_vec();
        let paid = (0..ticks).filter_map(|tick| last(&wanted, tick, KEPT_TICKS).max()).collect_vec();
        let ready = (0..ticks)
            .filter_map(|tick| last(&paid, tick, start_up.0.div_ceil(TICK) as usize).min())
            .collect_vec();
        let workers = paid.iter().map(|replicas| server.layout_with(*replicas).iter().sum::<usize>());
        let windows = needed.len().max(length.0.div_ceil(window.0) as usize);
        let figures = Autoscaling {
            start_up,
            length: Span(length.0.max((ticks as u64 - 1) * TICK)),
            mean_workers: workers.sum::<usize>() as f64 / ticks as f64,
            window,
            serving: (0..windows).filter_map(|place| ready[ticks_of(place)].iter().copied().max()).collect(),
            needed,
        };
        let serving = (0..).map(|tick| tick * TICK).zip(ready).dedup_by(|a, b| a.1 == b.1).collect();
        Some(Self { figures, fixed, reach, serving })
    }
}

/// That of a tick, and of so many before it.
fn last(all: &[usize], tick: usize, before: usize) -> impl Iterator<Item = usize> {
    all[tick.saturating_sub(before)..=tick].iter().copied()
}

/// The work of each tick in replicas kept busy, the replicas that each window needs, and what it asks of them.
fn size_windows(
    server: &Server,
    slos: &[Slo],
    traffic: Traffic,
    window: Micros,
) -> (Vec<f64>, Vec<Option<usize>>, Reach) {
    let Traffic { sessions, max_concurrency, deadline, extras, .. } = traffic;
    let (mut work, mut needed, mut reach) = (Vec::new(), Vec::<Option<usize>>::new(), Reach::default());
    let (mut recent, mut replicas_for_load) = (Vec::<Session>::new(), 1.5);
    let due =
        sessions.take_while(|session| session.at < deadline.unwrap_or(Span::LONGEST)).take(MOST_REQUESTS);
    for (place, own) in &due.chunk_by(|session| session.at / window) {
        let from = place * window;
        recent.retain(|session| session.at + LEAD_IN >= from);
        let mut load = 0.0;
        for session in own {
            load += add_work(server, &session, &mut work) / to_seconds(window);
            recent.push(session);
        }
        let slo_use = |replicas: usize| {
            let before = needed.last().copied().flatten().unwrap_or(replicas);
            let serving = [(0, before), (from, replicas)];
            let traffic = Traffic {
                max_concurrency,
                extras,
                serving: &serving,
                ..Traffic::open(recent.iter().cloned())
            };
            let played = server.with_replicas(replicas.max(before)).slo_use_from(from, slos, traffic);
            played.unwrap_or((f64::INFINITY, Reach::default()))
        };
        let fewest = fewest_replicas(load, (load * replicas_for_load).round() as usize, slo_use);
        needed.resize(place as usize, Some(1));
        needed.push(fewest.map(|(replicas, _)| replicas));
        if let Some((replicas, own)) = fewest {
            (reach, replicas_for_load) = (reach.joined(own), replicas as f64 / load.max(1.0));
        }
    }
    (work, needed, reach)
}

/// Gives the seconds for which the session keeps one replica busy.
fn add_work(server: &Server, session: &Session, work: &mut Vec<f64>) -> f64 {
    let (mut at, mut sum) = (session.at, 0.0);
    for call in session.calls.iter() {
        at = at.saturating_add(call.pause).max(session.at.saturating_add(call.not_before));
        let ([computed, context, output], tick) =
            (server.demand_of(call), (at.min(Span::LONGEST) / TICK) as usize);
        let seconds = server.decode.workers as f64 / server.most_rate(computed, context, output);
        work.resize(work.len().max(tick + 1), 0.0);
        work[tick] += seconds / to_seconds(TICK);
        sum += seconds;
    }
    sum
}

/// Fewer than `load` could only pass their queue on to the next window.
fn fewest_replicas(
    load: f64,
    guess: usize,
    slo_use: impl Fn(usize) -> (f64, Reach),
) -> Option<(usize, Reach)> {
    let (mut too_few, mut enough) = ((load as usize).min(MOST_WORKERS - 1), None);
    let (mut replicas, mut stride, mut last_share) =
        (guess.clamp(too_few + 1, MOST_WORKERS), 1, f64::INFINITY);
    loop {
        let (share, reach) = slo_use(replicas);
        let is_hopeless = replicas as f64 > NO_QUEUE.0 * load.max(1.0) && share > NO_QUEUE.1 * last_share;
        match enough {
            _ if share < 1.0 => enough = Some((replicas, reach)),
            None if is_hopeless || replicas == MOST_WORKERS => return None,
            _ => too_few = replicas,
        }
        replicas = match enough {
            Some((enough, reach)) if enough == too_few + 1 => return Some((enough, reach)),
            Some((enough, _)) => enough.saturating_sub(stride).max(too_few.midpoint(enough)),
            None => (replicas + stride).min(MOST_WORKERS),
        };
        (stride, last_share) = (stride * 2, share);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fewest_are_found_from_any_guess_and_none_where_more_do_not_help() {
        for (truth, guess) in [1, 2, 7, 100, MOST_WORKERS].into_iter().cartesian_product([0, 3, 50, 1000]) {
            let slo_use = |replicas: usize| ((truth as f64 - 0.5) / replicas as f64, Reach::default());
            assert_eq!(fewest_replicas(truth as f64 / 2.0, guess, slo_use).map(|found| found.0), Some(truth));
        }
        assert_eq!(fewest_replicas(3.0, 4, |_| (1.2, Reach::default())), None);
    }
}
