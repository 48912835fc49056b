//! Finds what the rounds cannot show: how requests reach the scheduler. It decides which step each one catches, and
//! so, among users who move in lockstep, much of their TTFT.

use itertools::Itertools;

use super::agreement::replay;
use super::server::{Pool, Prompts};
use super::stretch::{Request, Stretch};
use crate::analysis::stats::{mean, quantile};
use crate::data::costs::Term;
use crate::data::units::{MILLISECOND, to_ms};

/// So many requests must have queued at the frontend.
const FEWEST_QUEUED: usize = 6;
/// Another guess has to lower the replay's error by this share.
const CLEAR_GAIN: f64 = 0.1;
/// Users that start or end together send their requests within this time.
const LONGEST_WAKING_MS: f64 = 12.0;
/// No request that follows an answer is there in time for the very next step, however short the fitted way is.
const LEAST_ROUND_TRIP_MS: f64 = 0.1;
/// The guesses are tried on the first requests of a few steps, to bound the time.
const MOST_STEPS: usize = 8;
const MOST_REQUESTS: usize = 300;

fn has_early_header(record: &&Request) -> bool {
    record
        .first_byte_us
        .zip(record.chunks_us.first())
        .is_some_and(|(header, first)| header.saturating_add(MILLISECOND) < *first)
}

/// None, unless most are. SGLang's come with the first token, and seem early only where its frontend was held up.
fn with_early_headers<'a>(observed: &'a [Stretch]) -> Vec<&'a Request<'a>> {
    let answered = observed.iter().flat_map(|stretch| &stretch.requests).filter(|one| one.ttft().is_some());
    let (early, others): (Vec<_>, Vec<_>) = answered.partition(has_early_header);
    if early.len() > others.len() { early } else { Vec::new() }
}

/// How long a header takes that no burst holds up. A server that tokenizes first sends it as the request reaches
/// the scheduler, and then this is about the round trip.
pub fn header_ms(observed: &[Stretch]) -> Option<f64> {
    let early = with_early_headers(observed).into_iter();
    quantile(
        early.filter_map(|record| Some(to_ms(record.first_byte_us?.saturating_sub(record.start_us)))),
        0.25,
    )
}

/// The time for which each request keeps the frontend from the next. It shows in how the replies' headers follow
/// each other after a burst, where those are sent before the first token.
pub fn intake_ms(observed: &[Stretch]) -> f64 {
    let header = |record: &Request| record.first_byte_us.map_or(0.0, to_ms);
    let early = with_early_headers(observed).into_iter();
    let Some(alone_ms) = early.map(|record| header(record) - to_ms(record.start_us)).reduce(f64::min) else {
        return 0.0;
    };
    let mut gaps = Vec::new();
    for stretch in observed {
        for mut own in stretch.by_worker() {
            own.retain(has_early_header);
            own.sort_by_key(|record| record.first_byte_us);
            let queued = own
                .array_windows()
                .filter(|[earlier, later]| to_ms(later.start_us) + alone_ms < header(earlier));
            gaps.extend(queued.map(|[earlier, later]| header(later) - header(earlier)));
        }
    }
    mean(gaps.iter().copied())
        .filter(|_| gaps.len() >= FEWEST_QUEUED)
        .map_or(0.0, |gap| gap.min(alone_ms).max(0.0))
}

/// Whether requests that reach an idle engine together mostly share their first step, as in llama.cpp. Elsewhere the
/// first one starts alone, and stays a step ahead of the others for good.
fn gathers_bursts(observed: &[Stretch]) -> bool {
    let mut votes = [0, 0];
    for stretch in observed.iter().filter(|stretch| stretch.by_worker().count() == 1) {
        let mut busy_until = 0;
        for (place, first) in stretch.requests.iter().enumerate() {
            let is_together =
                |other: &&Request| to_ms(other.start_us.saturating_sub(first.start_us)) < LONGEST_WAKING_MS;
            let burst: Vec<&Request> = stretch.requests[place..]
                .iter()
                .take_while(|other| busy_until <= first.start_us && is_together(other))
                .collect();
            let first_tokens: Vec<f64> = burst
                .iter()
                .filter_map(|record| record.chunks_us.first().copied().map(to_ms))
                .sorted_by(f64::total_cmp)
                .collect();
            if let [earliest, next, ..] = first_tokens[..] {
                // Within a twentieth of the wait, which a step of its own would exceed.
                votes[usize::from((next - earliest) * 20.0 < earliest - to_ms(first.start_us))] += 1;
            }
            busy_until = busy_until.max(first.end_us);
        }
    }
    votes[1] > votes[0]
}

/// What is still open about a server, each with the values to try, the likeliest first.
pub struct Open {
    pub plans_ahead: Vec<bool>,
    pub round_trip_ms: Vec<f64>,
    pub prompts: Vec<Prompts>,
    /// Each with whether it is for prompts alone.
    pub token_budget: Vec<(u32, bool)>,
}

/// `server` with the values under which the measured requests get their own TTFTs most nearly.
pub fn settle(server: Pool, open: &Open, observed: &[Stretch]) -> Pool {
    let some = observed.iter().step_by(observed.len().div_ceil(MOST_STEPS).max(1));
    let some: Vec<Stretch> = some.map(|stretch| stretch.first(MOST_REQUESTS)).collect();
    let error = |server: &Pool| {
        mean(
            some.iter()
                .filter_map(|stretch| replay(&(*server).into(), stretch, true))
                .map(|misses| misses.ttft + misses.each_ttft),
        )
    };
    // `Pool { .., ..server }` within these closures crashes rustc 1.95.
    let with = |((prompts, plans_ahead), round_trip_ms): ((&Prompts, &bool), &f64)| {
        let mut other = server;
        (other.prompts, other.plans_ahead) = (*prompts, *plans_ahead);
        other.costs.each[Term::RoundTrip] = round_trip_ms.max(LEAST_ROUND_TRIP_MS);
        other
    };
    // `unchanged` stands where there is nothing to try.
    let best_of = |unchanged: Pool, servers: Vec<Pool>| {
        let tried = servers.into_iter().dedup().map(|server| (server, error(&server)));
        let best = tried.reduce(|best, own| {
            let is_better = own.1.zip(best.1).is_some_and(|(own, best)| own < best * (1.0 - CLEAR_GAIN));
            if is_better { own } else { best }
        });
        best.map_or(unchanged, |(server, _)| server)
    };
    let better_of = |likelier: Pool, other: Pool| best_of(likelier, vec![likelier, other]);
    // A longer round trip and a step that is chosen earlier both delay a request, so they are tried together.
    let arrivals = open
        .prompts
        .iter()
        .cartesian_product(&open.plans_ahead)
        .cartesian_product(&open.round_trip_ms)
        .map(with);
    let server = best_of(server, arrivals.collect());
    let budgets = open.token_budget.iter().map(|budget| {
        let mut other = server;
        (other.token_budget, other.is_prompt_budget) = *budget;
        other
    });
    let server = best_of(server, budgets.collect());
    // Prompts that are as long as the budget fill their steps alike under both kinds, but queue differently.
    let other_kind = Pool { is_prompt_budget: !server.is_prompt_budget, ..server };
    let server = better_of(server, other_kind);
    if !gathers_bursts(observed) {
        return server;
    }
    let waking_ms = server.costs.step_ms(1.0, 0.0).min(LONGEST_WAKING_MS);
    let mut gathering = Pool { waking_ms, plans_ahead: false, ..server };
    gathering.costs.each[Term::RoundTrip] =
        (server.costs.each[Term::RoundTrip] - waking_ms).max(LEAST_ROUND_TRIP_MS);
    // Both delay a request, so one may be taken for the other. But a busy frontend also bunches a burst.
    if server.plans_ahead { better_of(server, gathering) } else { gathering }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::record::Record;

    #[test]
    fn a_few_headers_that_seem_early_say_nothing_of_the_frontend() {
        let learnt = |early: u64| {
            let records = Vec::from_iter((0..30).map(|place| {
                let header_ms = 100 * (place + 1);
                let first_ms = header_ms + if place < early { 5 } else { 0 };
                Record { first_byte_us: Some(header_ms * MILLISECOND), ..Record::streamed_at(0, [first_ms]) }
            }));
            let observed = [Stretch::as_one_worker(&records)];
            (header_ms(&observed).is_some(), intake_ms(&observed))
        };
        assert_eq!([learnt(10), learnt(30)], [(false, 0.0), (true, 100.0)]);
    }
}
