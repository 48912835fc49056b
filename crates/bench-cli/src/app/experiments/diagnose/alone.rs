//! The experiments of one user.

use super::diagnosis::{Diagnosis, Stop};
use super::gentle;
use super::steps::{FEW_TOKENS, is_refused, one_by_one, span};
use crate::analysis::findings::records::first_output_ms;
use crate::analysis::findings::rules::{cache_blind_routing, delayed_ack, prefix_cache_miss, short_output};
use crate::analysis::findings::signals::repeats::Repeats;
use crate::data::experiment::Experiment;
use crate::data::plan::{SharedPrefix, StepPlan};

pub async fn output_lengths(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    let longest = diagnosis.output_for(1.0, 48, short_output::LONGEST_USUAL_ANSWER);
    for tokens in [4, longest] {
        diagnosis.measure(one_by_one(Experiment::OutputLengths, 2, diagnosis.short_prompt, tokens)).await?;
    }
    Ok(())
}

/// Reused and new connections in turns. More turns confirm a finding, or outlast a load that could hide one.
pub async fn connections(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    for turn in 0..4 {
        let mut reused_ms = 0.0;
        for is_new in [turn % 2 == 1, turn % 2 == 0] {
            let mut step = one_by_one(Experiment::Connections, 7, diagnosis.short_prompt, FEW_TOKENS);
            (step.load.new_connections, step.repeat) = (is_new, turn);
            step.pause = span(if turn > 1 && !diagnosis.has_found(&delayed_ack::RULE) { 2.0 } else { 0.0 });
            let times = diagnosis.measure(step).await?.sample.iter().skip(1).filter_map(first_output_ms);
            reused_ms = times.reduce(f64::min).filter(|_| !is_new).unwrap_or(reused_ms);
        }
        let is_suspect = (delayed_ack::FLOOR_MS..1.3 * delayed_ack::FLOOR_MS).contains(&reused_ms)
            || diagnosis.has_found(&delayed_ack::RULE);
        if !is_suspect && (turn > 0 || diagnosis.speed.first_token() > 0.15) {
            break;
        }
    }
    Ok(())
}

/// Each step has a prefix of its own: its first prompt is new, and the rest repeat it. Every request has a new
/// connection, so that a router that deals out connections deals out these too.
pub async fn prefixes(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    const OWN_TOKENS: u32 = 40;
    /// Enough for hits to begin behind eight replicas.
    const MOST_REPEATS: f64 = 12.0;
    const SECONDS_A_PREFIX: f64 = 7.0;
    /// Until one has missed, so few show that a router is not blind.
    const FEW_REPEATS: u32 = 5;
    const PREFIXES: u32 = 5;
    // Long enough to show garbage on a cache hit.
    let output = diagnosis.output_for(0.15, 5, 12);
    let alone = |requests, length| {
        let mut step = one_by_one(Experiment::Prefixes, requests, length, output);
        step.load.new_connections = true;
        step
    };
    let repeating = |requests: u32, length: u32, own: u32, repeat: u32| {
        let mut step = StepPlan { repeat, ..alone(requests, length) };
        step.workload.shared_prefix =
            Some(SharedPrefix { tokens: length.saturating_sub(own), share: 1.0, groups: 1 });
        step
    };
    let longest = diagnosis.budget.as_ref().map_or(3072, |_| gentle::LONGEST_PROMPT);
    let mut length = diagnosis.input_for(0.4).clamp(384, longest);
    let most =
        (SECONDS_A_PREFIX / diagnosis.speed.seconds(1, length, output)).clamp(4.0, MOST_REPEATS) as u32;
    let mut requests = most.min(FEW_REPEATS);
    for turn in 0..PREFIXES {
        let began = diagnosis.now_s();
        diagnosis.measure(alone(2, diagnosis.short_prompt)).await?;
        length =
            diagnosis.measure_fitting(length, |length| repeating(requests, length, OWN_TOKENS, turn)).await?;
        let all = diagnosis.scope().map(|scope| Repeats::all(&scope)).unwrap_or_default();
        // Without a single hit there may be more replicas than repeats, and the cache would get the router's blame.
        let never_hit = all.iter().all(|one| one.misses() == one.hits.len());
        let wanted = if never_hit { MOST_REPEATS as u32 } else { most };
        let was_short = requests < wanted && all.iter().any(|one| one.misses() > 0);
        let is_mixed = all.iter().any(|one| (1..one.hits.len()).contains(&one.misses()));
        if was_short {
            diagnosis.take_time(2.0 * f64::from(wanted - most) * diagnosis.speed.seconds(1, length, output));
            requests = wanted;
        }
        let is_settled =
            turn > 0 && !was_short && (!is_mixed || diagnosis.has_found(&cache_blind_routing::RULE));
        if is_settled || diagnosis.seconds_left() < 1.5 * (diagnosis.now_s() - began) {
            break;
        }
    }
    if diagnosis.has_found(&prefix_cache_miss::RULE)
        && diagnosis.seconds_left() > 4.0 * diagnosis.speed.seconds(1, length, 2)
    {
        diagnosis.measure(repeating(3, length, 0, 0)).await?;
    }
    Ok(())
}

/// Goes straight to a prompt beyond the usual contexts: a server that cuts it also makes it cheap.
pub async fn prompt_lengths(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    const PAST_SMALL_CONTEXTS: u32 = 5600;
    let prompt = |length| {
        let mut step = one_by_one(Experiment::PromptLengths, 1, length, FEW_TOKENS);
        step.load.duration = Some(span(120.0));
        step
    };
    let shortest = diagnosis.short_prompt + 32;
    diagnosis.measure(prompt(shortest)).await?;
    let past_the_context = diagnosis.context.map_or(u32::MAX, |context| context.saturating_add(context / 2));
    let mut sent = diagnosis.input_for(3.0).clamp(PAST_SMALL_CONTEXTS, 24_000).min(past_the_context);
    let counted = loop {
        let step = diagnosis.measure(prompt(sent)).await?;
        if !is_refused(step, sent) || sent < 4 * shortest {
            break step.sample.first().and_then(|record| record.input_tokens);
        }
        sent = (sent / 2).min(diagnosis.input_for(8.0).max(4 * shortest - 1));
    };
    if let Some(counted) = counted.filter(|counted| *counted < sent - sent / 5) {
        let just_past = counted + counted / 3;
        diagnosis
            .measure(prompt(if just_past + just_past / 2 < sent { just_past } else { sent + sent / 2 }))
            .await?;
    }
    Ok(())
}
