//! Fits the model to streams whose every chunk is known: finds the layout, fits each pool, and checks the whole.

use std::collections::BTreeMap;

use super::agreement::{Misses, agreement, replay};
use super::breakdown::Parts;
use super::fit_pool::{FittedPool, fit_pool};
use super::fitted::{Model, bend};
use super::given::Given;
use super::hidden_workers::{assign_workers, count_workers};
use super::observed::Observed;
use super::reach::Reach;
use super::router::Routing;
use super::server::{LENGTH_FACTORS, LengthFactors, Server};
use super::stretch::{Names, Stretch, prefilled_by};
use crate::analysis::stats::{deviation, mean, median, quantile};
use crate::data::costs::Term;
use crate::data::deployment::Deployment;
use crate::data::model::ModelFigures;
use crate::data::record::Record;

/// Where one worker leaves this share of the time unexplained, more are tried, and must leave this part of it.
const WORTH_SPLITTING: (f64, f64) = (0.05, 0.6);
const MOST_STRAY_GROUPS: usize = 2;
/// No server repeats its speed better than this.
const LEAST_SPEED_ERROR: f64 = 0.003;
/// The costs take up most of a real wander, since each load decides some of them. The next run differs by about so
/// many times what is left, as measured on shared CPUs.
const WANDER_FACTOR: f64 = 3.0;
/// What the model misses of TTFT and TPOT on a new load even if it gives its own run back exactly.
const LEAST_ERRORS: [f64; 2] = [0.02, 0.003];
/// Probes go past the limits, and usual loads are missed by this share of what they are.
const SHARE_OF_FIT_ERROR: f64 = 0.6;
/// A frontend's delay changes with the load by about this share of it, which the model does not follow.
const SHARE_OF_ROUND_TRIP: f64 = 0.5;

/// Where kernels take over from each other, batches between the measured ones are off by this share of the bend.
const SHARE_OF_BEND: f64 = 0.2;

/// The model, and the parts of the latencies in each of `observed`.
pub fn from_records(observed: &[Observed], stated: &Deployment) -> Option<(Model, Vec<Parts>)> {
    let names = [Record::served_by, prefilled_by].map(|name| Names::of(observed, name));
    let layout = [0, 1].map(|pool| stated.layout()[pool].max(names[pool].len()));
    let counts =
        || observed.iter().flat_map(|stretch| stretch.records).filter_map(|record| record.cached_tokens);
    let no_count_is_a_miss = counts().min() > Some(0);
    let stretches = || observed.iter().map(|own| Stretch::new(own, &names, layout, no_count_is_a_miss));
    // URLs alone tell the workers only if there is one behind each.
    let names_workers =
        observed.iter().flat_map(|stretch| stretch.records).any(|record| record.worker.is_some());
    if names[0].len() > 0 && (names_workers || names[0].len() == layout[0]) {
        return fit(observed, stretches().collect(), stated, layout, true);
    }
    let by_timing = |workers: usize| {
        let mut stretches: Vec<Stretch> = stretches().collect();
        stretches.iter_mut().for_each(|stretch| assign_workers(stretch, workers));
        fit(observed, stretches, stated, [workers, layout[1]], false)
    };
    if layout[0] > 1 {
        return by_timing(layout[0]);
    }
    let as_one = fit(observed, stretches().collect(), stated, layout, true)?;
    let unexplained = |model: &Model| model.figures.fit.unexplained.unwrap_or(0.0);
    let may_hide_workers = stated.workers.is_none() && unexplained(&as_one.0) > WORTH_SPLITTING.0;
    let workers = may_hide_workers.then(|| count_workers(&stretches().collect::<Vec<_>>())).flatten();
    // Strays make groups of their own, so the count is the most that there may be. The fewest are tried first.
    let counts = workers.into_iter().flat_map(|most| most.saturating_sub(MOST_STRAY_GROUPS).max(2)..=most);
    let is_better = |own: &Model, best: &Model| unexplained(own) < unexplained(best) * WORTH_SPLITTING.1;
    Some(
        counts
            .filter_map(by_timing)
            .fold(as_one, |best, own| if is_better(&own.0, &best.0) { own } else { best }),
    )
}

fn fit(
    observed: &[Observed],
    mut stretches: Vec<Stretch>,
    stated: &Deployment,
    [decoding, prefilling]: [usize; 2],
    are_told: bool,
) -> Option<(Model, Vec<Parts>)> {
    let given = Given { stated: *stated, workers: decoding, are_told, only_decodes: prefilling > 0 };
    let (prefill, decode) = if prefilling == 0 {
        (None, fit_pool(&mut stretches, given)?)
    } else {
        let (mut front, mut back): (Vec<_>, Vec<_>) = stretches.iter().map(|own| own.split().into()).unzip();
        let prefill = fit_pool(&mut front, Given { workers: prefilling, only_decodes: false, ..given })?;
        (Some(prefill), fit_pool(&mut back, given)?)
    };
    let server = Server {
        prefill: prefill.as_ref().map(|prefill| prefill.pool),
        length_factors: length_factors(observed, false),
        grammar_length_factors: length_factors(observed, true),
        ..decode.pool.into()
    };
    let records = || observed.iter().flat_map(|stretch| stretch.records);
    let failed = records().filter(|record| record.is_failed()).count() as f64 / records().count() as f64;
    let mut fit = agreement(&misses(&server, observed, &stretches), decode.pace.unexplained, failed);
    if prefill.iter().chain([&decode]).any(|pool| pool.routes_erratically) {
        fit.doubt.get_or_insert(
            "the router favours one worker and then another, by no rule that the model knows".into(),
        );
        fit.explains_run = false;
    }
    let (figures, reach, parts) = match &prefill {
        Some(prefill) => joined(prefill, &decode),
        None => (decode.figures, decode.reach, decode.parts),
    };
    let [least_ttft, least_tpot] = LEAST_ERRORS;
    let between_batches = SHARE_OF_BEND * figures.batch_curve_ms.as_deref().map_or(0.0, bend);
    let model = Model {
        ttft_error: (fit.ttft_error.unwrap_or(1.0) * SHARE_OF_FIT_ERROR)
            .hypot(least_ttft)
            .hypot(between_batches),
        tpot_error: (fit.tpot_error.unwrap_or(1.0) * SHARE_OF_FIT_ERROR)
            .hypot(least_tpot)
            .hypot(between_batches),
        ttft_error_ms: SHARE_OF_ROUND_TRIP * server.front().costs.each[Term::RoundTrip],
        speed_error: (WANDER_FACTOR * decode.pace.wander).hypot(LEAST_SPEED_ERROR),
        server,
        figures: ModelFigures { fit, ..figures },
        reach,
        requests_per_user: None,
        media_tokens: media_tokens(observed),
        costs: decode.costs,
        prefill_costs: prefill.map(|prefill| prefill.costs),
    };
    Some((model, parts))
}

/// What concerns prompts is that of the pool which computes them.
fn joined(prefill: &FittedPool, decode: &FittedPool) -> (ModelFigures, Reach, Vec<Parts>) {
    let front = &prefill.figures;
    let figures = ModelFigures {
        prefill_workers: front.replicas,
        prefill_ms_per_token: front.prefill_ms_per_token,
        token_budget: front.token_budget,
        budget_is_for_prompts: front.budget_is_for_prompts,
        prefix_reuse: front.prefix_reuse,
        round_trip_ms: front.round_trip_ms,
        routing: front.routing.or(decode.figures.routing),
        ..decode.figures.clone()
    };
    let reach = Reach { running: decode.reach.running, kv_tokens: decode.reach.kv_tokens, ..prefill.reach };
    (
        figures,
        reach,
        decode.parts.iter().zip(&prefill.parts).map(|(own, before)| own.clone().after(before)).collect(),
    )
}

/// One for each stretch. Those of a long step also have to give the TPOT of all of it.
fn misses(server: &Server, observed: &[Observed], stretches: &[Stretch]) -> Vec<Misses> {
    let mut pools = server.prefill.iter().chain([&server.decode]).filter(|pool| pool.workers > 1);
    let keeps_workers = pools.any(|pool| {
        pool.shuns_overload
            || matches!(
                pool.routing,
                Routing::Random
                    | Routing::SessionsInTurn
                    | Routing::LongestPrefix { weighs_requests: false, .. }
            )
    });
    let mut all: Vec<(Misses, Option<(usize, f64)>)> = (stretches.iter().zip(observed))
        .filter_map(|(stretch, observed)| Some((replay(server, stretch, keeps_workers)?, observed.part_of)))
        .collect();
    let mut of_steps = BTreeMap::<usize, Vec<f64>>::new();
    for (misses, (step, _)) in all.iter().filter_map(|(misses, part_of)| Some((misses, (*part_of)?))) {
        of_steps.entry(step).or_default().extend(misses.own_tpot_ms);
    }
    for (misses, part_of) in &mut all {
        if let Some(((step, tpot), own)) = part_of.zip(misses.tpot.as_mut()) {
            // A few stretches differ from the whole by chance, which is no fault of the model.
            let parts = &of_steps[&step];
            let chance = deviation(parts) / (parts.len() as f64).sqrt();
            *own = own.max(((mean(parts.iter().copied()).unwrap_or(tpot) - tpot).abs() - chance) / tpot);
        }
    }
    all.into_iter().map(|(misses, _)| misses).collect()
}

/// Those of the other answers stand in where there is none of this kind.
fn length_factors(observed: &[Observed], has_grammar: bool) -> LengthFactors {
    let has_any = observed.iter().any(|stretch| stretch.extras.has_grammar == has_grammar);
    let own = observed.iter().filter(|stretch| !has_any || stretch.extras.has_grammar == has_grammar);
    let shares: Vec<f64> = own
        .flat_map(|stretch| stretch.records)
        .filter(|record| record.is_ok() && record.asked_output_tokens > 0)
        .filter_map(|record| Some(f64::from(record.output_tokens?) / f64::from(record.asked_output_tokens)))
        .collect();
    std::array::from_fn(|place| {
        let middle = (place as f64 + 0.5) / LENGTH_FACTORS as f64;
        quantile(shares.iter().copied(), middle).map_or(1.0, |share| share.min(1.0))
    })
}

fn media_tokens(observed: &[Observed]) -> u32 {
    let with_media =
        observed.iter().filter(|stretch| stretch.extras.has_media).flat_map(|stretch| stretch.records);
    let added =
        |record: &Record| Some(f64::from(record.input_tokens?.saturating_sub(record.asked_input_tokens?)));
    median(with_media.filter(|record| record.prompt_bytes.is_none()).filter_map(added)).unwrap_or(0.0) as u32
}
