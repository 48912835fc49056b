//! Fits the model to streams whose every chunk is known.

use super::agreement::{Misses, agreement, replay};
use super::breakdown::Parts;
use super::fit_costs::{FittedCosts, Span, spans};
use super::fit_frontend::{header_ms, intake_ms, settle};
use super::fit_limits::{Limits, Occupancy, limits, occupancy, pool_by_metrics, pool_sizes};
use super::fit_scheduler::{Scheduling, least_budget, place, scheduling};
use super::fitted::{Model, cost_figures, rounded};
use super::hidden_replicas::by_engine;
use super::observed::Observed;
use super::placement::{Guess, Placement};
use super::reach::Reach;
use super::server::{LENGTH_FACTORS, Server};
use super::timeline::Stint;
use crate::analysis::stats::{deviation, median, quantile};
use crate::data::costs::{Costs, Term};
use crate::data::model::ModelFigures;
use crate::data::record::Record;

/// Where one engine leaves this share of the time unexplained, several are tried, and must leave this part of it.
const WORTH_SPLITTING: (f64, f64) = (0.05, 0.5);
/// A gauge this high says that the KV cache is what is full.
const FULL_CACHE: f64 = 0.9;
/// A run is cut into so many stretches to see how much the server's speed wanders.
const STRETCHES: usize = 8;
/// No server repeats its speed better than this.
const LEAST_SPEED_ERROR: f64 = 0.003;
/// What the model misses on a new load even if it gives its own run back exactly.
const LEAST_TTFT_ERROR: f64 = 0.03;
const LEAST_TPOT_ERROR: f64 = 0.005;

/// The model, and the parts of the latencies in each of `observed`.
pub fn from_records(observed: &[Observed]) -> Option<(Model, Vec<Parts>)> {
    let as_recorded = fit(observed)?;
    let unexplained = |model: &Model| model.figures.fit.unexplained.unwrap_or(0.0);
    let may_hide_replicas =
        as_recorded.0.server.replicas == 1 && unexplained(&as_recorded.0) > WORTH_SPLITTING.0;
    let split = may_hide_replicas.then(|| fit_by_engine(observed)).flatten();
    let is_better = |(model, _): &(Model, _)| {
        model.server.replicas > 1 && unexplained(model) < unexplained(&as_recorded.0) * WORTH_SPLITTING.1
    };
    Some(split.filter(is_better).unwrap_or(as_recorded))
}

fn fit_by_engine(observed: &[Observed]) -> Option<(Model, Vec<Parts>)> {
    let records = observed.iter().map(|stretch| by_engine(stretch.records)).collect::<Option<Vec<_>>>()?;
    fit(&observed
        .iter()
        .zip(&records)
        .map(|(stretch, records)| Observed { records, ..stretch.clone() })
        .collect::<Vec<_>>())
}

fn fit(observed: &[Observed]) -> Option<(Model, Vec<Parts>)> {
    let (mut owners, mut timelines) = (Vec::new(), Vec::new());
    for (owner, stretch) in observed.iter().enumerate() {
        timelines.extend(stretch.timelines());
        owners.resize(timelines.len(), owner);
    }
    let Scheduling { guess, prefix_reuse, mut open } = scheduling(&timelines, header_ms(observed))?;
    let placements = place(&timelines, guess);
    let mut fitted = FittedCosts::with_all_terms(&placements)?;
    fitted.set_round_trip(guess.round_trip_ms);
    let spans = spans(&placements, fitted.costs.bend);
    let pace = Pace::of(&spans, &fitted.costs);

    let stints = || timelines.iter().flat_map(|timeline| &timeline.stints).filter(|stint| !stint.is_resumed);
    let Room { limits, pool_by_metrics, running, kv_tokens } = Room::of(&placements, &owners, observed);
    let longest_prompt = stints().map(|stint| stint.prompt_tokens).fold(0.0, f64::max);
    let reach =
        Reach { running, kv_tokens, prompt_tokens: longest_prompt, shares_prefixes: prefix_reuse.is_some() };
    let token_budget = guess.budget.is_finite().then_some(guess.budget as u32);
    let tokens_per_chunk = median(timelines.iter().map(|timeline| timeline.tokens_per_chunk))?;
    let unshared = stints()
        .filter(|stint| stint.record.shared_tokens == 0)
        .map(|stint: &Stint| stint.cached_tokens(0.0));
    let server = Server {
        slowdown: pace.slowdown,
        length_factors: length_factors(observed),
        intake_ms: intake_ms(observed),
        token_budget: token_budget.unwrap_or_else(|| least_budget(&placements)),
        is_prompt_budget: guess.is_prompt_budget,
        max_running: limits.max_running,
        kv_tokens: limits.kv_tokens.or(pool_by_metrics),
        reserves_output: limits.reserves_output,
        plans_ahead: guess.plans_ahead,
        prefix_reuse: prefix_reuse.unwrap_or(1.0),
        template_tokens: median(unshared).unwrap_or(0.0) as u32,
        tokens_per_chunk: tokens_per_chunk.round() as u32,
        replicas: observed.iter().map(|stretch| stretch.replicas().len()).max()?,
        ..Server::new(fitted.costs)
    };
    if token_budget.is_none() {
        // Where a chunk spans several steps, what looked like one step may have been two or more.
        let factors: &[f64] = if server.tokens_per_chunk > 1 { &[1.0, 0.5, 0.25, 2.0] } else { &[1.0, 4.0] };
        open.token_budget =
            factors.iter().map(|factor| (f64::from(server.token_budget) * factor) as u32).collect();
    }
    let server = settle(server, &open, observed);
    let round_trip_ms = server.costs.each[Term::RoundTrip];
    fitted.set_round_trip(round_trip_ms);
    let budget = if server.tokens_per_chunk > 1 { server.token_budget.into() } else { guess.budget };
    let Server { plans_ahead, is_prompt_budget, .. } = server;
    let placements =
        place(&timelines, Guess { plans_ahead, round_trip_ms, budget, is_prompt_budget, ..guess });

    let misses: Vec<Misses> = observed.iter().filter_map(|stretch| replay(&server, stretch)).collect();
    let records = || observed.iter().flat_map(|stretch| stretch.records);
    let failed =
        records().filter(|record| Record::is_failed(record)).count() as f64 / records().count() as f64;
    let figures = ModelFigures {
        token_budget,
        budget_is_for_prompts: token_budget.map(|_| is_prompt_budget),
        max_running: limits.max_running,
        kv_tokens: limits.kv_tokens,
        kv_tokens_by_metrics: pool_by_metrics,
        prefix_reuse: prefix_reuse.map(rounded),
        tokens_per_chunk: Some(rounded(tokens_per_chunk)),
        replicas: server.replicas,
        fit: agreement(&misses, pace.unexplained, failed),
        ..cost_figures(&fitted, &reach, median(stints().map(|stint| stint.prompt_tokens))?)
    };
    let mut parts = vec![Parts::default(); observed.len()];
    placements
        .iter()
        .zip(owners)
        .for_each(|(placement, owner)| parts[owner].add_placed(placement, &fitted.costs));
    let model = Model {
        ttft_error: figures.fit.ttft_error.unwrap_or(1.0).hypot(LEAST_TTFT_ERROR),
        tpot_error: figures.fit.tpot_error.unwrap_or(1.0).hypot(LEAST_TPOT_ERROR),
        speed_error: pace.wander.hypot(LEAST_SPEED_ERROR),
        server,
        figures,
        reach,
        requests_per_user: None,
        costs: fitted,
    };
    Some((model, parts))
}

fn length_factors(observed: &[Observed]) -> [f64; LENGTH_FACTORS] {
    let records = observed.iter().flat_map(|stretch| stretch.records);
    let shares: Vec<f64> = records
        .filter(|record| record.is_ok() && record.asked_output_tokens > 0)
        .filter_map(|record| Some(f64::from(record.output_tokens?) / f64::from(record.asked_output_tokens)))
        .collect();
    std::array::from_fn(|place| {
        let middle = (place as f64 + 0.5) / LENGTH_FACTORS as f64;
        quantile(shares.iter().copied(), middle).map_or(1.0, |share| share.min(1.0))
    })
}

/// The measured time against the fitted one.
struct Pace {
    slowdown: f64,
    wander: f64,
    unexplained: Option<f64>,
}

impl Pace {
    fn of(spans: &[Span], costs: &Costs) -> Self {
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
        let (slowdown, mut stretches) = (ratio(&busy), Vec::new());
        stretches.extend(busy.chunks(busy.len().div_ceil(STRETCHES).max(1)).filter_map(ratio).map(f64::ln));
        let misplaced = |slowdown: f64| {
            busy.iter().map(|[measured, fitted]| (measured - fitted * slowdown).abs()).sum::<f64>()
                / busy.iter().map(|span| span[0]).sum::<f64>()
        };
        Self {
            slowdown: slowdown.unwrap_or(1.0),
            wander: deviation(&stretches),
            unexplained: slowdown.map(misplaced),
        }
    }
}

/// How full the engines got, and what stopped them.
struct Room {
    limits: Limits,
    pool_by_metrics: Option<u64>,
    running: f64,
    kv_tokens: f64,
}

impl Room {
    fn of(placements: &[Placement], owners: &[usize], observed: &[Observed]) -> Self {
        let (mut known, mut pools, mut is_full) = (Vec::<Occupancy>::new(), Vec::new(), false);
        for (placement, owner) in placements.iter().zip(owners) {
            let (rounds, samples) = (occupancy(placement), observed[*owner].server_samples);
            known.extend(&rounds[placement.timeline.known.clone()]);
            // The gauges of several replicas are added up.
            if observed[*owner].replicas().len() == 1 {
                pools.extend(pool_sizes(placement, &rounds, samples));
            }
            is_full |= samples
                .iter()
                .any(|sample| sample.kv_use >= Some(FULL_CACHE) || sample.preemptions > Some(0.0))
                || placement.timeline.stints.iter().filter(|stint| stint.is_resumed).count() > 1;
        }
        let most = |of: fn(&Occupancy) -> f64| known.iter().map(of).fold(0.0, f64::max);
        let kv_tokens = most(|round| round.kv_tokens[0]);
        Self {
            limits: limits(&known, is_full),
            pool_by_metrics: pool_by_metrics(&pools).map(|pool| pool.max(kv_tokens as u64)),
            running: most(|round| round.running),
            kv_tokens,
        }
    }
}
