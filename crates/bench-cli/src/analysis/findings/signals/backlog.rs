//! Whether requests arrive faster than they finish, from a step's windows.

use itertools::Itertools;

use crate::analysis::findings::scope::most;
use crate::analysis::stats::{Moments, Step, Window, mean, median};
use crate::data::plan::Pattern;
use crate::data::record::Record;
use crate::data::units::{Micros, SECOND, to_ms, to_seconds};

/// Fewer show no trend.
const FEWEST_REQUESTS: u64 = 12;
/// A server that keeps up finishes within this share of what arrives, despite the requests still under way.
const KEEPING_UP: f64 = 0.93;
/// A backlog that does not lengthen latency by this factor hurts nobody.
const LEAST_SLOWDOWN: f64 = 1.5;
/// A server that batches slows down as its batch fills, and may take this many of its quickest answers to settle.
const SETTLING_ANSWERS: f64 = 20.0;
/// Arrivals over a shorter time are a burst, however long they then wait.
const SHORTEST_HEAVY_SPAN: Micros = 4 * SECOND;
/// No chance run of arrivals leaves this share of them without a first token, and waiting so many times as long.
const HEAVY_BACKLOG: f64 = 0.3;
const HEAVY_SLOWDOWN: f64 = 4.0;
/// The most arrivals whose latency is looked at, evenly spaced.
const MOST_AGES: u64 = 512;

pub struct Backlog<'a> {
    pub step: &'a Step,
    pub offered_per_s: f64,
    pub sustained_per_s: f64,
    pub early_ms: f64,
    pub late_ms: f64,
    pub requests: f64,
    /// The latencies are waits for the first token, and the rate is that at which answers began: at most the true one.
    pub by_first_tokens: bool,
}

impl<'a> Backlog<'a> {
    /// Absent unless the backlog grows for as long as requests arrive, or in a shaped load through its spike.
    pub fn of(step: &'a Step) -> Option<Self> {
        let requests: Vec<&Record> =
            step.sample.iter().filter(|one| one.streamed && one.turn == 0 && !one.is_failed()).collect();
        match step.plan.load.pattern {
            Pattern::Rate { .. } | Pattern::Ramp(_) | Pattern::Trace { .. } => {
                Self::by_answers(step).or_else(|| Self::by_first_tokens(step, &requests))
            }
            Pattern::Shape { .. } => Self::by_first_tokens(step, spike(&requests)?),
            _ => None,
        }
    }

    /// Under a heavy overload hardly an answer ends in time to be counted, but the queue shows before the first token.
    fn by_first_tokens(step: &'a Step, requests: &[&Record]) -> Option<Self> {
        let (began, ended) = (requests.first()?.planned_us, requests.last()?.planned_us);
        let (span, count) = (ended - began, requests.len());
        (count as u64 >= FEWEST_REQUESTS && span >= SHORTEST_HEAVY_SPAN).then_some(())?;
        let waiting = |at: Micros| {
            let waits = |one: &Record| one.chunks_us.first().is_none_or(|first| *first > at);
            requests.iter().filter(|one| one.planned_us <= at && waits(one)).count() as f64
        };
        let [first, half, third, last] = [1, 2, 3, 4].map(|quarters| waiting(began + span * quarters / 4));
        let waits_ms = || requests.iter().map(|one| to_ms(begun_at(one).saturating_sub(one.planned_us)));
        let (early_ms, late_ms) = (median(waits_ms().take(3))?, most(waits_ms())?);
        let seconds = to_seconds(span);
        (last >= HEAVY_BACKLOG * count as f64
            && last > third.max(1.3 * half)
            && third > first
            && late_ms >= (HEAVY_SLOWDOWN * early_ms).max(HEAVY_BACKLOG * to_ms(span)))
        .then_some(Self {
            step,
            offered_per_s: (count - 1) as f64 / seconds,
            sustained_per_s: (count as f64 - last) / seconds,
            early_ms,
            late_ms,
            requests: last,
            by_first_tokens: true,
        })
    }

    /// Times are in microseconds.
    fn by_answers(step: &'a Step) -> Option<Self> {
        let windows = &step.windows[..];
        let arrivals: Moments = windows.iter().map(|window| &window.arrivals).sum();
        let completions: Moments = windows.iter().map(|window| &window.completions).sum();
        let (began, last_sent, unsent) = (arrivals.min()?, arrivals.max()?, step.summary.unsent as f64);
        let cut_at = step.cut_at().map(|at| at as f64);
        let ended = cut_at.filter(|_| unsent > 0.0).unwrap_or(last_sent).max(last_sent);
        // Until the first answers are out every backlog grows, and a burst is no rate.
        let quickest = step.summary.service_e2e_ms?.min * 1e3;
        (arrivals.count >= FEWEST_REQUESTS && ended - began >= 3.0 * quickest).then_some(())?;

        let has_settled = ended - began >= SETTLING_ANSWERS * quickest;
        (has_settled || queue_grows(windows, ended - began)).then_some(())?;

        let due = |at: f64| {
            count_until(windows, |window| &window.arrivals, at)
                + unsent * (at - last_sent).max(0.0) / (ended - last_sent).max(1.0)
        };
        // A short random draw can be far from the rate that was asked for.
        let offered_per_s = (due(ended) - 1.0) / (ended - began).max(1.0) * SECOND as f64;
        let done = |at: f64| count_until(windows, |window| &window.completions, at);
        let from =
            Some((began + (ended - began) / 5.0).max(completions.min()?)).filter(|from| *from <= ended)?;
        let quarter = |quarter: u32| {
            let times = (1..=8).map(|eighth| from + (ended - from) * f64::from(8 * quarter + eighth) / 32.0);
            mean(times.map(|at| due(at) - done(at))).unwrap_or(0.0)
        };
        let [first, second, third, last] = [0, 1, 2, 3].map(quarter);
        let grows = last - first >= first.sqrt().max(3.0) && third > first && last > second.max(third);

        let until = cut_at.or(completions.max()).filter(|until| *until > from)?;
        let sustained_per_s = (completions.count as f64 - done(from)) / (until - from) * SECOND as f64;
        let ages_ms = ages_ms(windows, arrivals.count);
        let size = (ages_ms.len() / 8).max(3);
        let typical = |ages: &[f64]| median(ages.iter().copied());
        let early_ms = typical(ages_ms.get(..size)?)?;
        let late_ms = most(ages_ms[ages_ms.len() / 3..].chunks_exact(size).filter_map(typical))?;
        (grows && sustained_per_s < KEEPING_UP * offered_per_s && late_ms >= LEAST_SLOWDOWN * early_ms).then(
            || Self {
                step,
                offered_per_s,
                sustained_per_s,
                early_ms,
                late_ms,
                requests: due(ended) - done(ended),
                by_first_tokens: false,
            },
        )
    }
}

fn begun_at(record: &Record) -> Micros {
    record.chunks_us.first().copied().unwrap_or(record.end_us)
}

/// The arrivals from the last one that found nobody waiting to the one that waited longest.
fn spike<'a, 'b>(requests: &'b [&'a Record]) -> Option<&'b [&'a Record]> {
    let peak = requests.iter().position_max_by_key(|one| begun_at(one).saturating_sub(one.planned_us))?;
    let (mut start, mut waiting_until) = (0, 0);
    for (place, request) in requests[..peak].iter().enumerate() {
        start = if waiting_until <= request.planned_us { place } else { start };
        waiting_until = waiting_until.max(begun_at(request));
    }
    Some(&requests[start..=peak])
}

/// Whether the wait for a first token grew as fast as it does at a server that is not keeping up.
fn queue_grows(windows: &[Window], span: f64) -> bool {
    let waits: Vec<f64> = windows.iter().filter_map(|window| window.ttft.mean()).collect();
    let size = (waits.len() / 8).max(3).min(waits.len());
    let (early, late) =
        (median(waits[..size].iter().copied()), median(waits.iter().rev().take(size).copied()));
    early.zip(late).is_some_and(|(early, late)| late - early >= (1.0 - KEEPING_UP) * span)
}

/// How many of the times lie at or before `at`. Within a window they are taken to be evenly spaced.
fn count_until(windows: &[Window], times: fn(&Window) -> &Moments, at: f64) -> f64 {
    let within = |times: &Moments| {
        let (first, last) = times.min().filter(|first| *first <= at).zip(times.max())?;
        let share = if at >= last { 1.0 } else { (at - first) / (last - first) };
        Some(1.0 + ((times.count - 1) as f64 * share).floor())
    };
    windows.iter().map(times).filter_map(within).sum()
}

/// The latency of arrivals in their order, each as the mean of its window. What was cut off took at least its age.
fn ages_ms(windows: &[Window], arrivals: u64) -> Vec<f64> {
    let (stride, mut seen, mut ages) = (arrivals.div_ceil(MOST_AGES), 0, Vec::new());
    for window in windows {
        seen += window.ages.count;
        ages.resize(seen.div_ceil(stride) as usize, window.ages.mean().unwrap_or(0.0) / 1e3);
    }
    ages
}
