//! Finds what the rounds cannot show: how requests reach the scheduler. It decides which step each one catches, and
//! so, among users who move in lockstep, much of their TTFT.

use super::agreement::replay;
use super::observed::Observed;
use super::server::Server;
use crate::analysis::stats::mean;
use crate::data::costs::Term;
use crate::data::record::Record;
use crate::data::units::to_ms;

/// So many requests must have queued at the frontend.
const FEWEST_QUEUED: usize = 6;
/// Another guess has to lower the replay's error by this share.
const CLEAR_GAIN: f64 = 0.03;
/// The guesses are tried on the first requests of a few steps, to bound the time.
const MOST_STEPS: usize = 8;
const MOST_REQUESTS: usize = 300;

/// The time for which each request keeps the frontend from the next. It shows in how the replies' headers follow
/// each other after a burst, where those are sent before the first token.
pub fn intake_ms(observed: &[Observed]) -> f64 {
    let has_early_header = |record: &&Record| {
        record
            .first_byte_us
            .zip(record.chunks_us.first())
            .is_some_and(|(header, first)| header + 1000 < *first)
    };
    let header = |record: &Record| record.first_byte_us.map_or(0.0, to_ms);
    let early = || observed.iter().flat_map(|stretch| stretch.records).filter(has_early_header);
    let Some(alone_ms) = early().map(|record| header(record) - to_ms(record.start_us)).reduce(f64::min)
    else {
        return 0.0;
    };
    let mut gaps = Vec::new();
    for stretch in observed {
        for replica in stretch.replicas() {
            let mut own: Vec<&Record> = stretch
                .records
                .iter()
                .filter(has_early_header)
                .filter(|record| record.replica.as_deref() == replica)
                .collect();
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

/// What is still open about a server, each with the values to try.
#[derive(Default)]
pub struct Open {
    pub plans_ahead: Vec<bool>,
    pub round_trip_ms: Vec<f64>,
    pub token_budget: Vec<u32>,
}

/// `server` with the values under which the measured requests get their own TTFTs most nearly.
pub fn settle(server: Server, open: &Open, observed: &[Observed]) -> Server {
    let some = observed.iter().step_by(observed.len().div_ceil(MOST_STEPS).max(1));
    let some: Vec<Observed> = some.map(|stretch| stretch.first(MOST_REQUESTS)).collect();
    let error = |server: &Server| {
        mean(
            some.iter()
                .filter_map(|stretch| replay(server, stretch))
                .map(|misses| misses.ttft + misses.each_ttft),
        )
    };
    let mut best = (server, error(&server));
    let mut try_each = |change: &dyn Fn(&mut Server, usize), values: usize| {
        for value in 0..values {
            let mut other = best.0;
            change(&mut other, value);
            let own = (other != best.0).then(|| error(&other)).flatten();
            if own.zip(best.1).is_some_and(|(own, best)| own < best * (1.0 - CLEAR_GAIN)) {
                best = (other, own);
            }
        }
    };
    try_each(&|server, value| server.token_budget = open.token_budget[value], open.token_budget.len());
    try_each(&|server, value| server.plans_ahead = open.plans_ahead[value], open.plans_ahead.len());
    try_each(
        &|server, value| server.costs.each[Term::RoundTrip] = open.round_trip_ms[value],
        open.round_trip_ms.len(),
    );
    best.0
}
