//! Plans that cannot work are refused before any load, and those that would mislead are warned of.

use itertools::Itertools;

use super::fit;
use super::spec::Start;
use crate::app::terminal;
use crate::data::class::unknown_class;
use crate::data::exit::{Failure, Result};
use crate::data::metric::Figure;
use crate::data::plan::{Mode, StepPlan};
use crate::data::shard::Shard;
use crate::data::slo::Slo;
use crate::data::units::Lengths;
use crate::load::endpoint::Endpoint;
use crate::load::protocol::ModelField;

/// Every user's conversation is written before the step begins.
const MOST_TOKENS_HELD: f64 = 2e9;

/// Refuses an objective that no step measures.
pub fn check_slos(slos: &[Slo], steps: &[StepPlan]) -> Result<()> {
    let classes: Vec<_> =
        steps.iter().flat_map(|step| step.workload.class_names()).unique().cloned().collect();
    for slo in slos.iter().filter(|_| !steps.is_empty()) {
        if let Some(class) = slo.class.as_ref().filter(|class| !classes.contains(class)) {
            return Err(Failure::usage(format!("--slo {slo}: {}", unknown_class(class, &classes))));
        }
    }
    let is_checked = |slo: &Slo| {
        steps.iter().any(|step| step.workload.of_class(slo.class.as_deref()).extras().has_grammar)
    };
    if let Some(slo) = slos.iter().find(|slo| slo.figure == Figure::Valid && !is_checked(slo))
        && !steps.is_empty()
    {
        return Err(Failure::usage(format!("--slo {slo} needs --tools or --json-schema")));
    }
    match slos.iter().find(|slo| slo.needs_streaming()) {
        Some(slo) if !steps.is_empty() && steps.iter().all(|step| step.workload.task.takes_batches()) => {
            Err(Failure::usage(format!(
                "embeddings and rerank do not stream, so --slo {slo} has no figure; set an e2e objective"
            )))
        }
        Some(slo) if steps.iter().all(|step| step.mode == Mode::NonStream) => Err(Failure::usage(format!(
            "--slo {slo} needs streaming; measure with --mode stream or both, or set an e2e objective"
        ))),
        _ => Ok(()),
    }
}

pub fn check_steps(steps: &[StepPlan], shard: Shard, start: Option<Start>) -> Result<()> {
    for step @ StepPlan { workload, load, .. } in steps {
        step.by_class().try_for_each(|own| fit::check_settings(&own))?;
        if let Some(cap) = load.max_concurrency.filter(|cap| *cap < shard.count) {
            return Err(Failure::usage(format!(
                "--max-concurrency {cap} cannot be split over {} shards; raise it, or use fewer shards",
                shard.count
            )));
        }
        let users = shard.part_of(load.pattern.concurrency().unwrap_or(32).into());
        // A trace's prompts are written one by one.
        let is_written_late = workload.dataset.as_ref().is_some_and(|file| file.sample.holds.lengths);
        let held = (users * u64::from(workload.turns.filter(|_| !is_written_late).unwrap_or(1)))
            .min(load.requests.unwrap_or(u64::MAX));
        if held as f64 * workload.mean_lengths().0 > MOST_TOKENS_HELD {
            return Err(Failure::usage(
                "the users' conversations hold more than the limit of 2 billion tokens at once; lower \
                     --concurrency, --turns or --input-tokens, or split the load with --shard",
            ));
        }
    }
    let is_timed = |step: &StepPlan| {
        step.load.requests.is_none() && step.load.duration.is_some() && step.load.warmup == 0
    };
    if start.is_some_and(|start| start.step_time.is_some()) && steps.iter().all(is_timed) {
        return Err(Failure::usage(
            "--step-time is for steps that end by count, and these end by --duration; leave it out",
        ));
    }
    if shard.count > 1 && start.is_none() {
        terminal::say(
            "note: without --start-at, shards neither wait for each other nor share their prefixes.",
        );
    }
    Ok(())
}

/// The checks that need the preflight's results. In an `open_ended` plan the counts are not final.
pub fn check_fit(steps: &[StepPlan], endpoints: &[Endpoint], open_ended: bool) -> Result<()> {
    let mut warnings = Vec::new();
    let workloads = steps.iter().flat_map(|step| step.workload.parts().map(move |(_, own)| (step, own)));
    for (step, workload) in workloads {
        let Some(endpoint) = endpoints.get(step.target) else { continue };
        let target = &endpoint.plan;
        if workload.mix.len() > 1 && target.api.protocol().model_field() == ModelField::Absent {
            return Err(Failure::usage(format!(
                "--api {} names no model, so --mix would do nothing; use --api openai-chat",
                target.api
            )));
        }
        warnings.extend(fit::check_api(workload, endpoint)?);
        warnings.extend(target.context_tokens.and_then(|context| fit::outgrown_context(workload, context)));
        let turns = step.workload.mean_turns();
        if let Some((users, requests)) = step.load.pattern.concurrency().zip(step.load.requests)
            && (requests as f64 / turns).ceil() < users.into()
            && !open_ended
        {
            warnings.push(format!(
                "{requests} requests are too few to keep {users} users busy; raise --requests"
            ));
        }
        let Some(input) = workload.input_tokens else { continue };
        if let (Lengths::Fixed(shortest) | Lengths::Uniform(shortest, _), Some(context)) =
            (input, target.context_tokens)
            && shortest >= context
        {
            return Err(Failure::usage(format!(
                "--input-tokens {input} does not fit the server's context of {context} tokens; lower it, or raise \
                     the server's context"
            )));
        }
        if input.mean() <= target.calibration.overhead {
            warnings.push(format!(
                    "the chat template alone is {:.0} tokens, so prompts will be longer than --input-tokens {input}; \
                     --api openai-completions has no template",
                    target.calibration.overhead
                ));
        }
    }
    let mut said = std::collections::HashSet::new();
    for warning in warnings.iter().filter(|warning| said.insert(*warning)) {
        terminal::say(&format!("warning: {warning}."));
    }
    Ok(())
}
