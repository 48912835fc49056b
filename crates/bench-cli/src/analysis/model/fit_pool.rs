//! Fits one pool of workers to the requests that it served.

use super::breakdown::Parts;
use super::fit_cache::{expect_hits, fit_cache};
use super::fit_costs::{FittedCosts, Span, spans};
use super::fit_drafts::fit_drafts;
use super::fit_frontend::{header_ms, intake_ms, settle};
use super::fit_limits::{
    RoundState, WorkerLimits, drop_waits_outside, limits, occupancy, pool_by_metrics, pool_sizes,
};
use super::fit_routing::fit_routing;
use super::fit_scheduler::{Scheduling, evenly_filled_budget, least_budget, place, scheduling};
use super::fitted::{cost_figures, rounded};
use super::given::Given;
use super::placement::{Guess, Placement};
use super::reach::Reach;
use super::router::Routing;
use super::server::{CacheSettings, Pool, Prompts};
use super::stretch::Stretch;
use crate::analysis::stats::{deviation, median};
use crate::data::costs::{Costs, Term};
use crate::data::model::ModelFigures;

/// A gauge this high says that the KV cache is what is full.
const FULL_CACHE: f64 = 0.9;
/// A run is cut into so many stretches to see how much the server's speed wanders.
const STRETCHES: usize = 8;
/// Even where no header shows it, a frontend passes requests on one at a time.
const LEAST_INTAKE_MS: f64 = 0.05;
/// Where no load was seen, bringing a token back from the host is taken to cost this share of computing it.
const LOADING_SHARE: f64 = 0.1;

pub struct FittedPool {
    pub pool: Pool,
    pub costs: FittedCosts,
    pub figures: ModelFigures,
    pub reach: Reach,
    pub pace: Pace,
    pub routes_erratically: bool,
    /// For each stretch.
    pub parts: Vec<Parts>,
}

/// Leaves in each request the hit that it should have had.
pub fn fit_pool(stretches: &mut [Stretch], given: Given) -> Option<FittedPool> {
    let Given { stated, workers, are_told, only_decodes } = given;
    let learn_cache = |stretches: &[Stretch], known: CacheSettings| {
        if only_decodes { (known, Some(1.0)) } else { fit_cache(stretches, known, are_told) }
    };
    let (mut cache, mut counted_reuse) = learn_cache(stretches, CacheSettings::of(&stated));
    let prefix_distance = expect_hits(stretches, cache);
    let (stretches, drafts) = (&*stretches, fit_drafts(stretches));
    let (mut owners, mut timelines) = (Vec::new(), Vec::new());
    for (owner, stretch) in stretches.iter().enumerate() {
        timelines.extend(stretch.timelines(drafts.is_some()));
        owners.resize(timelines.len(), owner);
    }
    let stated_budget = if only_decodes { Some(f64::INFINITY) } else { stated.token_budget.map(f64::from) };
    let Scheduling { guess, prefix_reuse, scheduler, mut open, assumed_round_trip_ms } =
        scheduling(&timelines, header_ms(stretches), stated_budget, counted_reuse)?;
    let placements = place(&timelines, guess);
    let mut fitted = FittedCosts::with_all_terms(&placements)?;
    fitted.shorten_round_trip(guess.round_trip_ms);
    let pace = Pace::of(&spans(&placements, fitted.costs.bend), &fitted.costs, are_told);

    let Room { limits, stated_pool, pool_by_metrics, running, kv_tokens } =
        Room::of(&placements, &owners, stretches, given);
    let by_hits = cache.tokens.filter(|tokens| stated.kv_tokens.is_none() && *tokens as f64 >= kv_tokens);
    let size = stated_pool.or(limits.kv_tokens).or(pool_by_metrics).or(by_hits);
    if size != cache.tokens {
        (cache, counted_reuse) =
            learn_cache(stretches, CacheSettings { tokens: size, ..CacheSettings::of(&stated) });
        cache.tokens = size;
    }
    let prefix_reuse = counted_reuse.or(prefix_reuse);
    cache.reuse = prefix_reuse.unwrap_or(1.0);
    let loads_prefixes = fitted.has(Term::LoadedToken);
    if !loads_prefixes {
        fitted.costs.each[Term::LoadedToken] = fitted.costs.each[Term::PromptToken] * LOADING_SHARE;
    }

    let stints = || timelines.iter().flat_map(|timeline| &timeline.stints).filter(|stint| !stint.is_resumed);
    let prompt_tokens = stints().map(|stint| stint.prompt_tokens).fold(0.0, f64::max);
    let shares_prefixes = prefix_reuse.is_some();
    let reach = Reach {
        running,
        kv_tokens,
        prompt_tokens,
        shares_prefixes,
        prefix_distance,
        loads_prefixes,
        shunning: 0.0,
    };
    let token_budget = guess.budget.is_finite().then_some(guess.budget as u32);
    let tokens_per_chunk = median(timelines.iter().map(|timeline| timeline.tokens_per_chunk))?;
    let routing = fit_routing(stretches, given, cache);
    // Timing cannot tell which of several idle workers took a request.
    let routes_erratically = are_told && routing.as_ref().is_some_and(|fitted| fitted.is_erratic);
    let routing = routing.map(|fitted| fitted.routing);
    let pool = Pool {
        routing: routing.unwrap_or(Routing::SessionsInTurn),
        slowdown: pace.slowdown,
        intake_ms: intake_ms(stretches).max(if only_decodes { 0.0 } else { LEAST_INTAKE_MS }),
        scheduler: guess.scheduler,
        token_budget: token_budget.or(stated.token_budget).unwrap_or_else(|| least_budget(&placements)),
        is_prompt_budget: guess.is_prompt_budget,
        max_running: stated
            .max_running
            .filter(|most| given.bears_out(f64::from(*most), running))
            .or(limits.max_running),
        reserves_output: limits.reserves_output,
        plans_ahead: guess.plans_ahead,
        cache,
        tokens_per_chunk: tokens_per_chunk.round() as u32,
        drafts,
        ..Pool::as_stated(fitted.costs, &stated, workers)
    };
    let mut even_budget = None;
    if only_decodes {
        // A prompt that comes in steps looks like a scheduler that plans ahead.
        (open.prompts, open.plans_ahead) =
            (vec![Prompts::Received, Prompts::ReceivedInSteps], vec![false, true]);
    } else if token_budget.is_none() {
        // Where a chunk spans several steps, what looked like one step may have been two or more.
        let factors: &[f64] = if pool.tokens_per_chunk > 1 { &[1.0, 0.5, 0.25, 2.0] } else { &[1.0, 4.0] };
        open.token_budget = factors
            .iter()
            .map(|factor| ((f64::from(pool.token_budget) * factor) as u32, pool.is_prompt_budget))
            .collect();
        even_budget = evenly_filled_budget(&placements).filter(|_| pool.tokens_per_chunk == 1);
        open.token_budget.extend(even_budget.map(|tokens| (tokens, true)));
    }
    let pool = settle(pool, &open, stretches);
    let token_budget =
        token_budget.or(even_budget.filter(|tokens| *tokens == pool.token_budget && pool.is_prompt_budget));
    let round_trip_ms = pool.costs.each[Term::RoundTrip];
    fitted.set_round_trip(round_trip_ms);
    let budget = if pool.tokens_per_chunk > 1 { pool.token_budget.into() } else { guess.budget };
    let Pool { plans_ahead, is_prompt_budget, .. } = pool;
    let mut parts = vec![Parts::default(); stretches.len()];
    let placements =
        place(&timelines, Guess { plans_ahead, round_trip_ms, budget, is_prompt_budget, ..guess });
    for (placement, owner) in placements.iter().zip(owners) {
        parts[owner].add_placed(placement, &fitted.costs, pool.tokens_per_step());
    }
    let of_costs = cost_figures(&fitted, &reach, median(stints().map(|stint| stint.prompt_tokens))?);
    let figures = ModelFigures {
        round_trip_ms: of_costs.round_trip_ms.filter(|_| Some(round_trip_ms) != assumed_round_trip_ms),
        token_budget,
        budget_is_for_prompts: token_budget.map(|_| is_prompt_budget),
        max_running: pool.max_running,
        kv_tokens: stated_pool.or(limits.kv_tokens).or(by_hits),
        host_kv_tokens: cache.host_tokens,
        kv_tokens_by_metrics: pool_by_metrics,
        prefix_reuse: prefix_reuse.map(rounded),
        tokens_per_chunk: Some(rounded(tokens_per_chunk * pool.tokens_per_step())),
        tokens_per_step: drafts.map(|drafts| rounded(drafts.mean)),
        scheduler,
        replicas: workers,
        routing: routing.map(Routing::kind),
        ..of_costs
    };
    Some(FittedPool { pool, costs: fitted, figures, reach, pace, routes_erratically, parts })
}

/// The measured time against the fitted one.
pub struct Pace {
    slowdown: f64,
    /// How much the speed differs between the stretches of the run, as a share.
    pub wander: f64,
    pub unexplained: Option<f64>,
}

impl Pace {
    fn of(spans: &[Span], costs: &Costs, are_told: bool) -> Self {
        // A request to an idle engine may have met it cold.
        let busy: Vec<[f64; 2]> = spans
            .iter()
            .filter(|span| span.work[Term::RoundTrip] == 0.0)
            .map(|span| [span.ms, costs.ms(&span.work)])
            .collect();
        let ratio = |spans: &[[f64; 2]]| {
            let [measured, fitted] = [0, 1].map(|side| spans.iter().map(|span| span[side]).sum::<f64>());
            Some(measured / fitted).filter(|ratio| ratio.is_finite() && *ratio > 0.0)
        };
        let (slowdown, stretches) = (ratio(&busy), || busy.chunks(busy.len().div_ceil(STRETCHES).max(1)));
        let misplaced = |slowdown: f64| {
            busy.iter().map(|[measured, fitted]| (measured - fitted * slowdown).abs()).sum::<f64>()
                / busy.iter().map(|span| span[0]).sum::<f64>()
        };
        // Under a heavy load timing puts some streams on the wrong worker, and that stretch only seems slow.
        let usual = if are_told { slowdown } else { median(stretches().filter_map(ratio)) };
        // Misplaced work moves a few spans of a stretch, and a change of speed moves them all.
        let speeds: Vec<f64> =
            stretches().filter_map(|spans| median(spans.chunks(1).filter_map(ratio).map(f64::ln))).collect();
        Self {
            slowdown: usual.unwrap_or(1.0),
            wander: deviation(&speeds),
            unexplained: slowdown.map(misplaced),
        }
    }
}

/// How full the workers got, and what stopped them.
struct Room {
    limits: WorkerLimits,
    /// Absent unless the load bears it out.
    stated_pool: Option<u64>,
    pool_by_metrics: Option<u64>,
    running: f64,
    kv_tokens: f64,
}

impl Room {
    fn of(placements: &[Placement], owners: &[usize], observed: &[Stretch], given: Given) -> Self {
        let (mut known, mut pools, mut is_full) = (Vec::<RoundState>::new(), Vec::new(), false);
        for (placement, owner) in placements.iter().zip(owners) {
            let (mut rounds, samples) = (occupancy(placement), observed[*owner].server_samples);
            // The gauges of several workers are added up.
            if given.workers == 1 {
                drop_waits_outside(placement, &mut rounds, samples);
                pools.extend(pool_sizes(placement, &rounds, samples));
            }
            known.extend(&rounds[placement.timeline.known.clone()]);
            is_full |= samples
                .iter()
                .any(|sample| sample.kv_use >= Some(FULL_CACHE) || sample.preemptions > Some(0.0))
                || placement.timeline.stints.iter().filter(|stint| stint.is_resumed).count() > 1;
        }
        let most = |of: fn(&RoundState) -> f64| known.iter().map(of).fold(0.0, f64::max);
        let kv_tokens = most(|round| round.kv_tokens[0]);
        // A sliding window, or layers without attention, let a cache hold more than it states.
        let stated = given.stated.kv_tokens.filter(|tokens| given.bears_out(*tokens as f64, kv_tokens));
        Self {
            stated_pool: stated,
            limits: limits(&known, is_full, stated),
            pool_by_metrics: pool_by_metrics(&pools).map(|pool| pool.max(kv_tokens as u64)),
            running: most(|round| round.running),
            kv_tokens,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::costs::Work;

    fn pace(each_ms: impl Fn(usize) -> f64, are_told: bool) -> Pace {
        let costs = Costs { each: Work::of(&[(Term::Step, 10.0)]), bend: None };
        let span = |place| Span { ms: each_ms(place), work: Work::of(&[(Term::Step, 1.0)]) };
        Pace::of(&Vec::from_iter((0..5 * STRETCHES).map(span)), &costs, are_told)
    }

    #[test]
    fn a_slow_stretch_counts_only_where_the_workers_are_told() {
        let slowdown = |are_told| pace(|place| if place < 5 { 14.0 } else { 10.0 }, are_told).slowdown;
        assert_eq!([true, false].map(slowdown), [1.05, 1.0]);
    }

    #[test]
    fn the_speed_wanders_where_a_whole_stretch_is_slow_and_not_where_one_span_is() {
        assert_eq!(pace(|place| if place == 0 { 30.0 } else { 10.0 }, true).wander, 0.0);
        assert!(pace(|place| if place < 5 { 14.0 } else { 10.0 }, true).wander > 0.1);
    }
}
