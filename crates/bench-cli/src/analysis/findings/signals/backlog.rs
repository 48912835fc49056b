//! Whether requests arrive faster than they finish.

use crate::analysis::findings::prelude::{Pattern::Ramp, Pattern::Rate, Pattern::Shape, Pattern::Trace, *};

/// Fewer show no trend.
const FEWEST_REQUESTS: usize = 12;
/// The typical latency at one moment is that of this part of the requests, and of so many at least.
const NEIGHBOURS: (usize, usize) = (8, 3);
/// A server that keeps up finishes within this share of what arrives, despite the requests still under way.
const KEEPING_UP: f64 = 0.93;

#[derive(Clone, Copy)]
pub struct Backlog {
    /// The requests a second that arrived, and that the server got through.
    pub rates: [f64; 2],
    /// Early, and at its worst.
    pub latency_ms: [f64; 2],
    pub requests: f64,
    /// The latencies are waits for the first token, and the rate is that at which answers began: at most the true one.
    pub by_first_tokens: bool,
}

/// Absent unless it grows for as long as requests arrive, or in a shaped load through its spike.
pub fn backlog(step: &Step) -> Option<Backlog> {
    let sent = Vec::from_iter(&step.sample).those(|one| one.streamed && one.turn == 0 && !one.is_failed());
    match step.plan.load.pattern {
        Rate { .. } | Ramp(_) | Trace { .. } => by_answers(step).or_else(|| by_first_tokens(&sent)),
        Shape { .. } => by_first_tokens(spike(&sent)?),
        _ => None,
    }
}

/// Under a heavy overload hardly an answer ends in time to be counted, but the queue shows before the first token.
fn by_first_tokens(sent: &[&Record]) -> Option<Backlog> {
    /// Arrivals over a shorter time are a burst, however long they then wait.
    const SHORTEST_SPAN: Micros = 4 * SECOND;
    /// No chance run of arrivals leaves this share of them without a first token.
    const HEAVY: f64 = 0.3;
    let (began, count) = (sent.first()?.planned_us, sent.len() as f64);
    let span = Some(sent.last()?.planned_us - began).filter(|span| *span >= SHORTEST_SPAN)?;
    let waiting =
        |at| sent.those(|one| one.planned_us <= at && one.chunks_us.first().is_none_or(|first| *first > at));
    let [first, half, third, last] = [1, 2, 3, 4].map(|part| waiting(began + span * part / 4).len() as f64);
    let waits_ms = sent.iter().map(|one| length_ms((one.planned_us, begun_at(one))));
    let latency_ms = [median(waits_ms.clone().take(NEIGHBOURS.1))?, most(waits_ms)?];
    let grows = last >= HEAVY * count && last > third.max(NOTABLE * half) && third > first;
    let hurts = latency_ms[1] >= (GROSS * GROSS * latency_ms[0]).max(HEAVY * to_ms(span));
    let rates = [count - 1.0, count - last].map(|requests| requests / to_seconds(span));
    let backlog = Backlog { rates, latency_ms, requests: last, by_first_tokens: true };
    (sent.len() >= FEWEST_REQUESTS && grows && hurts).then_some(backlog)
}

/// From the step's windows. Times are in microseconds.
fn by_answers(step: &Step) -> Option<Backlog> {
    /// Until the first answers are out every backlog grows, and a server slows down while its batch fills. So a
    /// step must last so many of its quickest answers to tell, and so many to have surely settled.
    const ANSWERS: (f64, f64) = (3.0, 20.0);
    let (windows, cut_at) = (&step.windows[..], step.cut_at().map(|at| at as f64));
    let arrivals: Moments = windows.iter().map(|window| &window.arrivals).sum();
    let completions: Moments = windows.iter().map(|window| &window.completions).sum();
    let (began, last_sent, unsent) = (arrivals.min()?, arrivals.max()?, step.unsent as f64);
    let ended = cut_at.filter(|_| unsent > 0.0).unwrap_or(last_sent).max(last_sent);
    let (span, quickest) = (ended - began, step.service_e2e_ms?.min * 1e3);
    // Sessions go on adding requests until the first have ended.
    let session = step.work.sessions.as_ref().map(|own| own.duration_ms.map_or(span, |all| all.min * 1e3));
    let settled = span >= ANSWERS.1 * session.unwrap_or(quickest) || queue_grows(windows, span);
    (arrivals.count >= FEWEST_REQUESTS as u64 && span >= ANSWERS.0 * quickest && settled).then_some(())?;
    let held_back = |at: f64| unsent * (at - last_sent).max(0.0) / (ended - last_sent).max(1.0);
    let due = |at: f64| count_until(windows, |window| &window.arrivals, at) + held_back(at);
    let done = |at: f64| count_until(windows, |window| &window.completions, at);
    let from = Some((began + QUICK * span).max(completions.min()?)).filter(|from| *from <= ended)?;
    let [first, second, third, last] = [0.0, 1.0, 2.0, 3.0].map(|quarter| {
        let parts = (1..=NEIGHBOURS.0).map(|part| (quarter + part as f64 / NEIGHBOURS.0 as f64) / 4.0);
        mean(parts.map(|part| from + (ended - from) * part).map(|at| due(at) - done(at))).unwrap_or(0.0)
    });
    let grows = last - first >= first.sqrt().max(NEIGHBOURS.1 as f64) && third > first;
    let until = cut_at.or(completions.max()).filter(|until| *until > from)?;
    // A short random draw can be far from the rate that was asked for.
    let rates = [(due(ended) - 1.0) / span.max(1.0), (done(f64::MAX) - done(from)) / (until - from)];
    let (rates, ages_ms) = (rates.map(|rate| rate * SECOND as f64), ages_ms(windows, arrivals.count));
    let typical = ages_ms.chunks_exact(neighbours(&ages_ms)).filter_map(median).collect_vec();
    let (latency_ms, requests) = ([*typical.first()?, most(typical.get(2..)?)?], due(ended) - done(ended));
    let hurts = rates[1] < KEEPING_UP * rates[0] && latency_ms[1] >= CLEAR * latency_ms[0];
    let backlog = Backlog { rates, latency_ms, requests, by_first_tokens: false };
    (grows && last > second.max(third) && hurts).then_some(backlog)
}

fn neighbours(all: &[f64]) -> usize {
    (all.len() / NEIGHBOURS.0).max(NEIGHBOURS.1)
}

/// The arrivals from the last one that found nobody waiting to the one that waited longest.
fn spike<'a, 'b>(sent: &'b [&'a Record]) -> Option<&'b [&'a Record]> {
    let peak = sent.iter().position_max_by_key(|one| begun_at(one).saturating_sub(one.planned_us))?;
    let (mut start, mut waiting_until) = (0, 0);
    for (place, request) in sent[..peak].iter().enumerate() {
        start = if waiting_until <= request.planned_us { place } else { start };
        waiting_until = waiting_until.max(begun_at(request));
    }
    Some(&sent[start..=peak])
}

/// Whether the wait for a first token grew as fast as it does at a server that is not keeping up.
fn queue_grows(windows: &[Window], span: f64) -> bool {
    let waits = windows.iter().filter_map(|window| window.ttft.mean()).collect_vec();
    let [early, late] = [waits.chunks(neighbours(&waits)).next(), waits.rchunks(neighbours(&waits)).next()];
    early.and_then(median).zip(late.and_then(median)).is_some_and(|(a, b)| b - a >= (1.0 - KEEPING_UP) * span)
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
