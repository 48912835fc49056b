//! What reports say of the server's model: where the time goes, what a prediction is worth, and the cost.

use super::document::{Block, Section};
use super::grid::Grid;
use super::words;
use super::workloads::notable_hit_rate;
use crate::analysis::run::Run;
use crate::analysis::sizing::money;
use crate::analysis::stats::Step;
use crate::data::deployment::layout_in_words;
use crate::data::header::Capacity;
use crate::data::model::{Breakdown, ModelFigures, RoutingKind, Scheduler, TpotParts, TtftParts};
use crate::data::text::{figure, milliseconds};

/// Each part of a mean in milliseconds, by its name in a sentence.
pub fn ttft_parts(parts: TtftParts) -> [(&'static str, f64); 3] {
    [("waiting", parts.waiting), ("prefill", parts.prefill), ("overhead", parts.overhead)]
}

pub fn tpot_parts(parts: TpotParts) -> [(&'static str, f64); 4] {
    [
        ("base", parts.base),
        ("batch", parts.batch),
        ("others' prefill", parts.others_prefill),
        ("pauses", parts.pauses),
    ]
}

/// What stands above everything else in a predicted run.
pub fn lead(run: &Run) -> Vec<String> {
    let Some(prediction) = &run.header.prediction else { return Vec::new() };
    let origin = format!(
        "Predicted from {}. No figure here was measured, and none passes a gate.",
        prediction.sources.join(", ")
    );
    [origin]
        .into_iter()
        .chain(prediction.warnings.iter().map(|warning| format!("warning: {warning}")))
        .collect()
}

pub fn sections(run: &Run) -> [Section; 4] {
    let model_fit = run.model_fit();
    let figures = model_fit.figures.as_ref();
    let line = |(step, breakdown): (&Step, &Option<Breakdown>)| {
        time_line(step, (*breakdown)?, figures).map(Block::Text)
    };
    // Of a search's many steps, those on the two sides of the limit tell what sets it.
    let matters = |(step, _): &(&Step, _)| {
        let is_at_limit =
            |found: &Capacity| [found.passing_step, found.failing_step].contains(&Some(step.summary.step));
        run.header.capacity.as_ref().is_none_or(is_at_limit)
    };
    let steps = run.steps.iter().zip(&model_fit.breakdowns).filter(matters);
    [
        Section::new("Where the time goes", steps.filter_map(line)),
        Section::new(
            "Server model",
            [deployment_in_words, in_words].into_iter().filter_map(|words| words(figures?)).map(Block::Text),
        ),
        Section::new("80% ranges of the prediction", prediction(run)).titled(),
        Section::new("Cost", [costs(run)]),
    ]
}

/// The largest part of each mean.
fn time_line(step: &Step, breakdown: Breakdown, model: Option<&ModelFigures>) -> Option<String> {
    let largest = |metric: &str, parts: &[(&str, f64)]| {
        let total = Some(parts.iter().map(|(_, ms)| ms).sum::<f64>()).filter(|total| *total > 0.0)?;
        let (name, ms) = parts.iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
        let part = match *name {
            "waiting" => format!("waiting{}", waiting_for(step, model)),
            "overhead" => "is the way to the scheduler and back".into(),
            "base" => "is the cost of one request alone".into(),
            "batch" => "comes from the other requests in the batch".into(),
            "others' prefill" => "comes from other requests' prefill".into(),
            "pauses" => "is pauses that the model does not explain".into(),
            plain => plain.into(),
        };
        Some(format!("{metric} {}: {:.0}% {part}", milliseconds(total), ms / total * 100.0))
    };
    let ttft = breakdown.ttft.and_then(|parts| largest("TTFT", &ttft_parts(parts)));
    let tpot = breakdown.tpot.and_then(|parts| largest("TPOT", &tpot_parts(parts)));
    let both: Vec<String> = ttft.into_iter().chain(tpot).collect();
    (!both.is_empty())
        .then(|| format!("#{} {}: {}", step.summary.step, words::step(&step.plan), both.join("; ")))
}

fn waiting_for(step: &Step, model: Option<&ModelFigures>) -> &'static str {
    let summary = &step.summary;
    let Some(model) = model else { return "" };
    let at_once = summary.peak_in_flight as f64 / model.replicas.max(1) as f64;
    let context =
        summary.mean_lengths.input.unwrap_or(0.0) + summary.mean_lengths.output.unwrap_or(0.0) / 2.0;
    let slots = model.max_running.map_or(f64::INFINITY, f64::from);
    let room = model
        .kv_tokens
        .or(model.kv_tokens_by_metrics)
        .map_or(f64::INFINITY, |tokens| tokens as f64 / context.max(1.0));
    match summary.queued_ms.zip(summary.latencies.ttft_ms) {
        Some((queued, ttft)) if queued.mean > ttft.mean / 2.0 => " at --max-concurrency",
        _ if at_once > room && room < slots => " for KV cache",
        _ if at_once > slots => " for a slot",
        _ => " in the queue",
    }
}

/// Absent for one worker that does nothing unusual.
fn deployment_in_words(model: &ModelFigures) -> Option<String> {
    let routing = model.routing.map(|routing| match routing {
        RoutingKind::RoundRobin => "requests go to them in turn",
        RoutingKind::Random => "requests go to them at random",
        RoutingKind::LeastLoaded => "requests go to the least loaded",
        RoutingKind::CacheAware => "requests go where their prefixes are",
    });
    let parts = [
        layout_in_words([model.replicas, model.prefill_workers]),
        routing.map(str::to_owned),
        (model.scheduler == Some(Scheduler::PrefillFirst))
            .then(|| "prompts go first, while the streams wait".into()),
        model.tokens_per_step.map(|tokens| format!("drafts give {tokens:.2} tokens a step")),
        model.host_kv_tokens.map(|tokens| format!("the host keeps {tokens} KV tokens of each worker")),
    ];
    let parts: Vec<String> = parts.into_iter().flatten().collect();
    (!parts.is_empty()).then(|| format!("Deployment: {}.", parts.join("; ")))
}

fn in_words(model: &ModelFigures) -> Option<String> {
    let short = |value: f64| format!("{value:.2e}").parse::<f64>().unwrap_or(value);
    let costs = [
        (Some(model.step_ms?), "a step"),
        (model.ms_per_request, "a request"),
        (model.prefill_ms_per_token, "a prompt token"),
        (model.ms_per_kv_token.map(|ms| ms * 1e3), "for 1,000 KV tokens"),
    ];
    let costs: Vec<String> =
        costs.into_iter().filter_map(|(ms, what)| Some(format!("{} ms {what}", short(ms?)))).collect();
    let budget =
        if model.budget_is_for_prompts == Some(true) { "prompt tokens a step" } else { "tokens a step" };
    let limits = [
        (model.token_budget.map(u64::from), budget),
        (model.max_running.map(u64::from), "requests at once"),
        (model.kv_tokens, "KV tokens"),
    ];
    let limits: Vec<String> =
        limits.into_iter().filter_map(|(most, what)| Some(format!("{} {what}", most?))).collect();
    let limits =
        if limits.is_empty() { "no limit was seen".into() } else { format!("at most {}", limits.join(", ")) };
    let errors = [("TTFT", model.fit.ttft_error), ("TPOT", model.fit.tpot_error)];
    let errors: Vec<String> = errors
        .into_iter()
        .filter_map(|(name, error)| Some(format!("{name} within {:.0}%", (error? * 100.0).ceil())))
        .collect();
    Some(match &model.fit.doubt {
        Some(doubt) => format!(
            "The server model does not explain the measurements: {doubt}. That makes only its split of the time rough, and no measured figure."
        ),
        None => format!(
            "Server model: {}; {limits}. The model matches the measured {}.",
            costs.join(", "),
            errors.join(" and ")
        ),
    })
}

fn prediction(run: &Run) -> Vec<Block> {
    let Some(prediction) = &run.header.prediction else { return Vec::new() };
    let has_hits = run.steps.iter().any(|step| notable_hit_rate(step).is_some());
    let columns = ["mean TTFT ms", "mean TPOT ms", "tok/s", "cache hits"];
    let mut grid = Grid::new(&["#"], &columns[..columns.len() - usize::from(!has_hits)]);
    let mut notes = Vec::new();
    for (number, step) in prediction.steps.iter().enumerate() {
        let range = |range: Option<[f64; 2]>| {
            range.map_or("-".into(), |[low, high]| format!("{} to {}", figure(low), figure(high)))
        };
        let ranges = [step.range.ttft_ms, step.range.tpot_ms, step.range.output_tokens_per_s].map(range);
        let hits = step.range.cache_hit_rate.map(|ends| ends.map(|end| format!("{:.0}%", 100.0 * end)));
        let hits = has_hits.then(|| hits.map_or("-".into(), |ends| ends.join(" to ")));
        grid.row([number.to_string()].into_iter().chain(ranges).chain(hits));
        notes.extend(
            (!step.beyond.is_empty())
                .then(|| format!("#{number} is extrapolated: {}.", step.beyond.join("; "))),
        );
    }
    notes.extend(
        prediction
            .measure_next
            .iter()
            .map(|flags| format!("The measurement that would help most: llmbench sweep --url URL {flags}")),
    );
    [Block::Table(grid)].into_iter().chain(notes.into_iter().map(Block::Text)).collect()
}

fn costs(run: &Run) -> Block {
    let mut grid = Grid::new(&["#"], &["cost of a million output tokens"]);
    // A capacity has a cost of its own, which its steps' would only contradict.
    for step in run.steps.iter().filter(|_| run.header.capacity.is_none()) {
        if let Some(cost) = run.cost_per_million_output_tokens(step) {
            grid.row([step.summary.step.to_string(), money(cost)]);
        }
    }
    Block::Table(grid)
}
