//! The experiments of one user.

use super::diagnosis::{Diagnosis, FEW_TOKENS, Stop, is_refused, one_by_one, span};
use crate::analysis::findings::rules::delayed_ack::FLOOR_MS;
use crate::analysis::findings::{Code, first_output_ms};
use crate::data::experiment::Experiment;
use crate::data::plan::SharedPrefix;

pub async fn output_lengths(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    let longest = diagnosis.output_for(1.5, 48, 256);
    for tokens in [4, (longest / 4).max(20), longest] {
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
            step.pause = span(if turn > 1 && !diagnosis.has_found(Code::DelayedAck) { 2.0 } else { 0.0 });
            let times = diagnosis.measure(step).await?.sample.iter().skip(1).filter_map(first_output_ms);
            reused_ms = times.reduce(f64::min).filter(|_| !is_new).unwrap_or(reused_ms);
        }
        let is_suspect =
            (FLOOR_MS..1.3 * FLOOR_MS).contains(&reused_ms) || diagnosis.has_found(Code::DelayedAck);
        if !is_suspect && (turn > 0 || diagnosis.speed.first_token > 0.15) {
            break;
        }
    }
    Ok(())
}

/// Each step has a prefix of its own: its first prompt is new, and the rest repeat it.
pub async fn prefixes(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    const OWN_TOKENS: u32 = 24;
    let repeating = |length: u32, own: u32, repeat: u32| {
        let mut step = one_by_one(Experiment::Prefixes, 3, length, FEW_TOKENS);
        step.workload.shared_prefix =
            Some(SharedPrefix { tokens: length.saturating_sub(own), share: 1.0, groups: 1 });
        step.repeat = repeat;
        step
    };
    let (mut length, began) = (diagnosis.input_for(0.6).clamp(384, 4096), diagnosis.now_s());
    for turn in 0..3 {
        diagnosis.measure(one_by_one(Experiment::Prefixes, 2, diagnosis.short_prompt, FEW_TOKENS)).await?;
        length = diagnosis.measure_fitting(length, |length| repeating(length, OWN_TOKENS, turn)).await?;
        if (turn == 2 || diagnosis.now_s() - began > 12.0) && !diagnosis.has_found(Code::PrefixCacheMiss) {
            return Ok(());
        }
    }
    diagnosis.measure(repeating(length, 0, 0)).await.map(drop)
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
    let mut sent = diagnosis.input_for(8.0).clamp(PAST_SMALL_CONTEXTS, 24_000).min(past_the_context);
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
