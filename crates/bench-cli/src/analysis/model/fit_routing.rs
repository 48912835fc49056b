//! Finds the routing that best foretells which worker each measured request went to.

use itertools::Itertools;

use super::fit_cache::Shadow;
use super::given::Given;
use super::router::{POLL, Router, Routing, Ticket, is_overloaded};
use super::server::CacheSettings;
use super::stretch::{Moment, Stretch};
use crate::data::units::Micros;

/// The plainer ones first. The shares are the defaults of SMG and of SGLang's earlier router, and the weights are
/// Dynamo's for workers that do everything, only prefill, and only decode.
const CANDIDATES: [Routing; 10] = [
    Routing::Random,
    Routing::RoundRobin,
    Routing::SessionsInTurn,
    Routing::FewestRequests,
    Routing::FewestTokens { to_compute: 0.0, held: 1.0 },
    Routing::FewestTokens { to_compute: 1.0, held: 0.0 },
    Routing::FewestTokens { to_compute: 1.0, held: 1.0 },
    Routing::LongestPrefix { least_share: 0.3, weighs_requests: false },
    Routing::LongestPrefix { least_share: 0.3, weighs_requests: true },
    Routing::LongestPrefix { least_share: 0.5, weighs_requests: true },
];
/// A client sees a router's state a little late, so even the right rule misses some choices. The best of these counts.
const MISS_RATES: [f64; 3] = [0.03, 0.2, 0.5];
/// A later candidate has to make the choices so many times e as likely.
const CLEAR_GAIN: f64 = 3.0;
/// Requests that are sent this close together may reach the router in another order.
const BURST: Micros = 10_000;
/// Fewer requests show no rule.
const FEWEST_CHOICES: usize = 12;

/// No rule that is only seen a little late passes over a worker so many times in a row, mostly against itself.
const LONGEST_RUN: usize = 16;
/// Choices are added up over so many for each worker, to see whether the router favours one for a while.
const CHOICES_TOGETHER: usize = 8;
/// Such sums vary at most so many times as much as those of a die, unless a rule is at work that is not known here.
/// By chance they exceed it once in a hundred, where there are at least so many.
const MOST_DISPERSION: (f64, usize) = (2.2, 12);

pub struct FittedRouting {
    pub routing: Routing,
    /// The router sends runs of requests where that rule would not.
    pub is_erratic: bool,
}

#[derive(Clone)]
struct Choice {
    /// The workers that a rule allowed a request, and the one that it went to.
    best: Vec<usize>,
    taken: usize,
    follows_overload: bool,
    is_in_a_burst: bool,
}

/// Absent if the requests are too few. Unless the workers `are_told` by the replies, bursts are needed: timing tells
/// workers apart only while they are busy.
pub fn fit_routing(stretches: &[Stretch], given: Given, cache: CacheSettings) -> Option<FittedRouting> {
    let Given { workers, are_told, stated, .. } = given;
    let answered =
        stretches.iter().flat_map(|stretch| &stretch.requests).filter(|it| it.ttft().is_some()).count();
    if workers < 2 || answered < FEWEST_CHOICES {
        return None;
    }
    let orders = stretches.iter().map(Order::of).collect_vec();
    let choices = |routing| orders.iter().flat_map(|own| choices(own, routing, given, cache)).collect_vec();
    let likelihood = |all: &[Choice]| {
        let apart = all.iter().filter(|own| !own.is_in_a_burst).collect_vec();
        let choices = if are_told && apart.len() >= FEWEST_CHOICES { apart } else { all.iter().collect() };
        let chance =
            |Choice { best, taken, .. }: &Choice| f64::from(best.contains(taken)) / best.len() as f64;
        let with = |missed: f64| {
            choices.iter().map(|own| ((1.0 - missed) * chance(own) + missed / workers as f64).ln()).sum()
        };
        MISS_RATES.into_iter().map(with).fold(f64::MIN, f64::max)
    };
    let scored = CANDIDATES.into_iter().map(|routing| (routing, likelihood(&choices(routing))));
    let (routing, _) = scored.reduce(|best, own| if own.1 > best.1 + CLEAR_GAIN { own } else { best })?;
    let mut choices = choices(routing);
    choices.retain(|choice| !(stated.shuns_overload && choice.follows_overload));
    Some(FittedRouting { routing, is_erratic: is_erratic(&choices, workers) })
}

fn is_erratic(choices: &[Choice], workers: usize) -> bool {
    let passes_over = |choices: &[Choice], worker: usize| {
        let defied =
            choices.iter().filter(|own| own.best.contains(&worker) && !own.best.contains(&own.taken));
        choices.iter().all(|own| own.taken != worker) && defied.count() * 4 >= choices.len() * 3
    };
    if choices.windows(LONGEST_RUN).any(|run| (0..workers).any(|worker| passes_over(run, worker))) {
        return true;
    }
    let squared_surplus = |choices: &[Choice]| {
        let mut surplus = vec![0.0_f64; workers];
        for Choice { best, taken, .. } in choices {
            surplus[*taken] += 1.0;
            best.iter().for_each(|worker| surplus[*worker] -= 1.0 / best.len() as f64);
        }
        surplus.iter().map(|own| own * own).sum::<f64>()
    };
    // Only where the rule leaves the choice to chance is it known how much the sums should vary.
    let free: Vec<Choice> = choices.iter().filter(|own| own.best.len() == workers).cloned().collect();
    let sums = free.chunks_exact(CHOICES_TOGETHER * workers);
    let freedom = sums.len() * (workers - 1);
    freedom >= MOST_DISPERSION.1
        && sums.map(squared_surplus).sum::<f64>() > MOST_DISPERSION.0 * (freedom * CHOICES_TOGETHER) as f64
}

/// The order of a stretch's events, which is the same under every rule.
struct Order<'a> {
    stretch: &'a Stretch<'a>,
    moments: Vec<(Moment, usize)>,
    first_start: Micros,
    /// For each request.
    is_in_a_burst: Vec<bool>,
}

impl<'a> Order<'a> {
    fn of(stretch: &'a Stretch<'a>) -> Self {
        let starts = || stretch.requests.iter().map(|request| request.start_us);
        let sorted = starts().sorted().collect_vec();
        let sent_before = |at: Micros| sorted.partition_point(|start| *start < at);
        let near = |at: Micros| sent_before(at.saturating_add(BURST)) - sent_before(at.saturating_sub(BURST));
        Self {
            stretch,
            moments: stretch.moments(),
            first_start: sorted.first().copied().unwrap_or(0),
            is_in_a_burst: starts().map(|at| near(at) > 1).collect(),
        }
    }
}

fn choices(order: &Order, routing: Routing, given: Given, cache: CacheSettings) -> Vec<Choice> {
    let (stretch, workers) = (order.stretch, given.workers);
    let mut router = Router::new(routing, workers, given.stated.shuns_overload, cache.block_tokens);
    let mut shadow = Shadow::new(cache, workers);
    let mut tickets: Vec<Ticket> = stretch.requests.iter().map(|_| Ticket::default()).collect();
    let (mut choices, mut waiting) = (Vec::new(), vec![0_usize; workers]);
    // The router may still act on an overload from before this stretch.
    let mut overloaded_at = order.first_start;
    for &(moment, place) in &order.moments {
        let request = &stretch.requests[place];
        match moment {
            Moment::Sent => {
                let cached = |worker: usize| shadow.caches[worker].find(&request.path).in_any_tier;
                if waiting.iter().zip(&shadow.caches).any(|(waiting, cache)| is_overloaded(*waiting, cache)) {
                    overloaded_at = request.start_us;
                }
                // Without a reply, nothing shows where a request went.
                if request.is_traced && request.ttft().is_some() {
                    let follows_overload = request.start_us.saturating_sub(overloaded_at) <= POLL;
                    let best = router.best(request.index, &request.path, cached);
                    let is_in_a_burst = order.is_in_a_burst[place];
                    choices.push(Choice { best, taken: request.worker, follows_overload, is_in_a_burst });
                }
                waiting[request.worker] += 1;
                tickets[place] = router.send(request.worker, &request.path, cached(request.worker));
            }
            Moment::FirstToken => {
                waiting[request.worker] = waiting[request.worker].saturating_sub(1);
                router.first_token(&mut tickets[place]);
            }
            Moment::End => router.end(std::mem::take(&mut tickets[place])),
        }
        shadow.follow(moment, request);
    }
    choices
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::deployment::Deployment;
    use crate::data::record::Record;

    fn over_two_workers(
        requests: impl Iterator<Item = (Record, usize)>,
        stated: Deployment,
    ) -> FittedRouting {
        let (records, workers): (Vec<_>, Vec<_>) = requests.unzip();
        let mut stretch = Stretch::as_one_worker(&records);
        stretch.requests.iter_mut().zip(workers).for_each(|(request, worker)| request.worker = worker);
        let given = Given { stated, workers: 2, are_told: true, only_decodes: false };
        fit_routing(&[stretch], given, CacheSettings::of(&stated)).unwrap()
    }

    #[test]
    fn a_burst_does_not_outvote_the_requests_whose_order_is_known() {
        // One long answer keeps worker 0 busy, so lone requests go to the other. The burst seems to go in turn.
        let lone = (1..=30).map(|n| (Record::streamed_at(100 * n, [100 * n + 20]), 1));
        let burst = (0..300).map(|n| (Record::streamed_at(5000 + 2 * n, [5001 + 2 * n]), n as usize % 2));
        let long = (Record::streamed_at(0, [20, 9000]), 0);
        let fitted = over_two_workers([long].into_iter().chain(lone).chain(burst), Deployment::default());
        assert_eq!(fitted.routing, Routing::FewestRequests);
    }

    #[test]
    fn a_worker_may_still_be_shunned_for_the_step_before() {
        let is_erratic = |(shuns_overload, shunned): (bool, std::ops::Range<u64>)| {
            let worker = |n| if shunned.contains(&n) { 0 } else { n as usize % 2 };
            let requests = (0..300).map(|n| (Record::streamed_at(100 * n, [100 * n + 20]), worker(n)));
            over_two_workers(requests, Deployment { shuns_overload, ..Deployment::default() }).is_erratic
        };
        assert_eq!([(true, 0..50), (true, 200..250), (false, 0..50)].map(is_erratic), [false, true, true]);
    }
}
