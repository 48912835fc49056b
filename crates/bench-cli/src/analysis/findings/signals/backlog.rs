//! Whether requests arrive faster than they finish.

use crate::analysis::findings::prelude::*;
use crate::analysis::stats::{Moments, Window};
use crate::data::plan::Pattern;

/// Fewer show no trend.
const FEWEST_REQUESTS: usize = 12;
/// The typical latency at one moment is that of this part of the requests, and of so many at least.
const NEIGHBOURS: (usize, usize) = (8, 3);
/// A server that keeps up finishes within this share of what arrives, despite the requests still under way.
const KEEPING_UP: f64 = 0.93;

pub struct Backlog<'a> {
    pub step: &'a Step,
    pub offered_per_s: f64,
    pub sustained_per_s: f64,
    /// Early, and at its worst.
    pub latency_ms: [f64; 2],
    pub requests: f64,
    /// The latencies are waits for the first token, and the rate is that at which answers began: at most the true one.
    pub by_first_tokens: bool,
}

impl<'a> Backlog<'a> {
    /// Absent unless the backlog grows for as long as requests arrive, or in a shaped load through its spike.
    pub fn of(step: &'a Step) -> Option<Self> {
        let requests =
            step.sample.iter().filter(|one| one.streamed && one.turn == 0 && !one.is_failed()).collect_vec();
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
        /// Arrivals over a shorter time are a burst, however long they then wait.
        const SHORTEST_SPAN: Micros = 4 * SECOND;
        /// No chance run of arrivals leaves this share of them without a first token.
        const HEAVY: f64 = 0.3;
        let (began, count) = (requests.first()?.planned_us, requests.len() as f64);
        let span = Some(requests.last()?.planned_us - began).filter(|span| *span >= SHORTEST_SPAN)?;
        let waits =
            |one: &Record, at| one.planned_us <= at && one.chunks_us.first().is_none_or(|first| *first > at);
        let [first, half, third, last] = std::array::from_fn(|part| {
            requests.iter().filter(|one| waits(one, began + span * (part as u64 + 1) / 4)).count() as f64
        });
        let waits_ms = || requests.iter().map(|one| to_ms(begun_at(one).saturating_sub(one.planned_us)));
        let (latency_ms, seconds) =
            ([median(waits_ms().take(NEIGHBOURS.1))?, most(waits_ms())?], to_seconds(span));
        let grows = last >= HEAVY * count && last > third.max(NOTABLE * half) && third > first;
        let hurts = latency_ms[1] >= (GROSS * GROSS * latency_ms[0]).max(HEAVY * to_ms(span));
        let [offered_per_s, sustained_per_s] = [count - 1.0, count - last].map(|requests| requests / seconds);
        let backlog =
            Self { step, offered_per_s, sustained_per_s, latency_ms, requests: last, by_first_tokens: true };
        (requests.len() >= FEWEST_REQUESTS && grows && hurts).then_some(backlog)
    }

    /// From the step's windows. Times are in microseconds.
    fn by_answers(step: &'a Step) -> Option<Self> {
        /// Until the first answers are out every backlog grows, and a server slows down while its batch fills. So a
        /// step must last so many of its quickest answers to tell, and so many to have surely settled.
        const ANSWERS: (f64, f64) = (3.0, 20.0);
        let windows = &step.windows[..];
        let arrivals: Moments = windows.iter().map(|window| &window.arrivals).sum();
        let completions: Moments = windows.iter().map(|window| &window.completions).sum();
        let (began, last_sent, unsent) = (arrivals.min()?, arrivals.max()?, step.summary.unsent as f64);
        let cut_at = step.cut_at().map(|at| at as f64);
        let ended = cut_at.filter(|_| unsent > 0.0).unwrap_or(last_sent).max(last_sent);
        let (span, quickest) = (ended - began, step.summary.service_e2e_ms?.min * 1e3);
        (arrivals.count as usize >= FEWEST_REQUESTS && span >= ANSWERS.0 * quickest).then_some(())?;
        // Sessions go on adding requests until the first have ended.
        let settling = step
            .summary
            .work
            .sessions
            .as_ref()
            .map_or(quickest, |own| own.duration_ms.map_or(span, |all| all.min * 1e3));
        (span >= ANSWERS.1 * settling || queue_grows(windows, span)).then_some(())?;
        let due = |at: f64| {
            count_until(windows, |window| &window.arrivals, at)
                + unsent * (at - last_sent).max(0.0) / (ended - last_sent).max(1.0)
        };
        let done = |at: f64| count_until(windows, |window| &window.completions, at);
        let from = Some((began + QUICK * span).max(completions.min()?)).filter(|from| *from <= ended)?;
        let [first, second, third, last] = std::array::from_fn(|quarter| {
            let parts =
                (1..=NEIGHBOURS.0).map(|part| (quarter as f64 + part as f64 / NEIGHBOURS.0 as f64) / 4.0);
            mean(parts.map(|part| from + (ended - from) * part).map(|at| due(at) - done(at))).unwrap_or(0.0)
        });
        let grows = last - first >= first.sqrt().max(NEIGHBOURS.1 as f64)
            && third > first
            && last > second.max(third);
        let until = cut_at.or(completions.max()).filter(|until| *until > from)?;
        // A short random draw can be far from the rate that was asked for.
        let offered_per_s = (due(ended) - 1.0) / span.max(1.0) * SECOND as f64;
        let sustained_per_s = (completions.count as f64 - done(from)) / (until - from) * SECOND as f64;
        let ages_ms = ages_ms(windows, arrivals.count);
        let typical = ages_ms
            .chunks_exact(neighbours(&ages_ms))
            .filter_map(|ages| median(ages.iter().copied()))
            .collect_vec();
        let latency_ms = [*typical.first()?, most(typical.iter().skip(2).copied())?];
        let requests = due(ended) - done(ended);
        let backlog =
            Self { step, offered_per_s, sustained_per_s, latency_ms, requests, by_first_tokens: false };
        (grows && sustained_per_s < KEEPING_UP * offered_per_s && latency_ms[1] >= CLEAR * latency_ms[0])
            .then_some(backlog)
    }
}

fn neighbours(all: &[f64]) -> usize {
    (all.len() / NEIGHBOURS.0).max(NEIGHBOURS.1)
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
    let waits = windows.iter().filter_map(|window| window.ttft.mean()).collect_vec();
    let (waits, size) = (waits.iter().copied(), neighbours(&waits));
    let ends = median(waits.clone().take(size)).zip(median(waits.rev().take(size)));
    ends.is_some_and(|(early, late)| late - early >= (1.0 - KEEPING_UP) * span)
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
    const MOST_AGES: u64 = 512;
    let (stride, mut seen, mut ages) = (arrivals.div_ceil(MOST_AGES), 0, Vec::new());
    for window in windows {
        seen += window.ages.count;
        ages.resize(seen.div_ceil(stride) as usize, window.ages.mean().unwrap_or(0.0) / 1e3);
    }
    ages
}
