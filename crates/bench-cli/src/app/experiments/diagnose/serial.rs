//! Rounds of equal probes, one at a time, with short prompts in between to clear the slots.
//!
//! Full slots make a sawtooth of that, drift a staircase, and a healthy server a flat line.

use super::diagnosis::{Diagnosis, FEW_TOKENS, Stop, one_by_one, quickest, span, users};
use crate::analysis::findings::rules::drift;
use crate::analysis::findings::signals::climb::Climb;
use crate::analysis::findings::signals::serial::{Part, Round};
use crate::analysis::findings::{Code, first_output_ms};
use crate::analysis::stats::quantile;
use crate::data::experiment::Experiment;
use crate::data::plan::StepPlan;

const OUTPUT_TOKENS: u32 = 12;
const FIRST_BATCH: u32 = 10;
const MOST_PROBES: usize = 200;
const MOST_ROUNDS: usize = 10;
const IDLE_S: f64 = 1.5;
/// The most that a server under suspicion is given, even if later experiments must then be left out.
const BUDGET_S: f64 = 200.0;
const ROUND_BUDGET_S: f64 = 35.0;

pub async fn rounds(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    // Attention's share of the work grows with the prompt. Below the least, llama.cpp takes the chat template
    // for a match and reuses one slot.
    let least = (11 * diagnosis.short_prompt.saturating_sub(12)).clamp(256, 512);
    let mut length = diagnosis.input_for(0.3).max(diagnosis.input_for(2.4).min(1536)).clamp(least, 4096);
    let began = diagnosis.now_s();
    for round in 0..MOST_ROUNDS {
        if round > 0 {
            fill(diagnosis).await?;
        }
        length = probe(diagnosis, length).await?;
        let spent_s = diagnosis.now_s() - began;
        let is_settled = diagnosis.has_found(Code::SlotPollution) || diagnosis.has_found(Code::Drift);
        // A third round is a luxury that a slow server gets only for a reason.
        let is_called_for = (round == 1 && spent_s < 30.0)
            || (round < 3 && spent_s < 80.0 && is_unsteady(diagnosis))
            || is_suspect(diagnosis);
        if round > 0 && (is_settled || spent_s > budget_s(diagnosis) || !is_called_for) {
            break;
        }
    }
    if let Some(probe_s) = diagnosis.session.run.steps.last().and_then(|step| quickest(step, first_output_ms))
    {
        diagnosis.speed.per_input_token = (probe_s - diagnosis.speed.first_token) / f64::from(length);
    }
    diagnosis.speed_is_stale = true;
    Ok(())
}

/// Up to twice as many as 128 slots: a cache is compact only once the first fills have been replaced in turn.
async fn fill(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    let requests = (diagnosis.input_for(4.0) / diagnosis.short_prompt).clamp(32, 272);
    let mut step = users(Experiment::ShortFills, 32, requests, diagnosis.short_prompt, FEW_TOKENS);
    step.load.duration = Some(span(15.0));
    diagnosis.measure(step).await.map(drop)
}

/// Probes until the times have levelled off. Gives the prompt length that the server took.
async fn probe(diagnosis: &mut Diagnosis<'_>, length: u32) -> Result<u32, Stop> {
    const OPENING: u32 = 4;
    let batch = |requests, length| one_by_one(Experiment::Serial, requests, length, OUTPUT_TOKENS);
    let began = diagnosis.now_s();
    let length = diagnosis.measure_fitting(length, |length| batch(OPENING, length)).await?;
    if has_not_recovered(diagnosis) {
        // No slots are filling, so only time and use can tell more.
        let pause = span((6.0 - (diagnosis.now_s() - began)).max(IDLE_S));
        return diagnosis.measure(StepPlan { pause, ..batch(1, length) }).await.map(|_| length);
    }
    let is_slow = diagnosis.now_s() - began > 6.0;
    if is_slow && diagnosis.has_found(Code::SlotPollution) {
        return Ok(length);
    }
    let mut sent = if is_slow { FIRST_BATCH - 3 } else { FIRST_BATCH };
    diagnosis.measure(batch(sent - OPENING, length)).await?;
    while climbs(diagnosis).iter().any(|climb| climb.levels_off_at().is_none())
        && (sent as usize) < MOST_PROBES
    {
        let spent_s = diagnosis.now_s() - began;
        let more = (sent / 2).min(((ROUND_BUDGET_S - spent_s) / (1.3 * spent_s / f64::from(sent))) as u32);
        if more < 2 {
            break;
        }
        diagnosis.measure(batch(more, length)).await?;
        sent += more;
    }
    if !climbs(diagnosis).is_empty() {
        diagnosis.measure(StepPlan { pause: span(IDLE_S), ..batch(1, length) }).await?;
    }
    Ok(length)
}

fn all_rounds<'a>(diagnosis: &'a Diagnosis) -> Vec<Round<'a>> {
    diagnosis.scope().map(|scope| Round::all(&scope)).unwrap_or_default()
}

/// Whether the latest round began no faster than the one before it ended, and slower than that one began.
fn has_not_recovered(diagnosis: &Diagnosis) -> bool {
    let [.., before, latest] = &all_rounds(diagnosis)[..] else { return false };
    let least = |times: &[f64]| times.iter().copied().fold(f64::MAX, f64::min);
    let (before, start) = (before.series(Part::Prefill), least(&latest.series(Part::Prefill)));
    start >= 0.97 * least(&before[before.len().saturating_sub(3)..]) && start >= 1.05 * least(&before)
}

/// The parts of the latest round that rise.
fn climbs(diagnosis: &Diagnosis) -> Vec<Climb> {
    let Some(latest) = all_rounds(diagnosis).pop() else { return Vec::new() };
    Part::BOTH.into_iter().filter_map(|part| Climb::fit(&latest.series(part))).filter(rises).collect()
}

fn rises(climb: &Climb) -> bool {
    climb.rises(1.07, 3.0)
}

/// A faint suspicion must leave time for the other experiments.
fn budget_s(diagnosis: &Diagnosis) -> f64 {
    let rounds = all_rounds(diagnosis);
    let is_strong = |part| {
        let floors = drift::floors(&rounds, part);
        Round::pooled(&rounds, part).is_some_and(|climb| climb.rises(1.25, 3.0))
            || floors.first().zip(floors.last()).is_some_and(|(first, last)| *last >= 1.3 * first)
    };
    if Part::BOTH.into_iter().any(is_strong) { BUDGET_S } else { 0.6 * BUDGET_S }
}

/// Whether the probes vary enough to hide a climb.
fn is_unsteady(diagnosis: &Diagnosis) -> bool {
    let times: Vec<f64> =
        all_rounds(diagnosis).iter().flat_map(|round| round.series(Part::Prefill)).collect();
    let at = |share| quantile(times.iter().copied(), share).unwrap_or(0.0);
    at(0.8) > 1.25 * at(0.1)
}

fn is_suspect(diagnosis: &Diagnosis) -> bool {
    let rounds = all_rounds(diagnosis);
    let keeps_losing = |part| match drift::floors(&rounds, part)[..] {
        [ref earlier @ .., last] => {
            let best = earlier.iter().zip((1..=earlier.len() as i32).rev()).min_by(|a, b| a.0.total_cmp(b.0));
            best.is_some_and(|(least, since)| {
                last >= least * drift::LEAST_GAIN.powi(since) && last - least >= 1.0
            })
        }
        _ => false,
    };
    let climbs = |part| Round::pooled(&rounds, part).as_ref().is_some_and(rises);
    Part::BOTH.into_iter().any(|part| keeps_losing(part) || climbs(part))
}
