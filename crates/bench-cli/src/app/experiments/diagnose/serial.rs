//! Rounds of equal probes, one at a time, with short prompts in between to clear the slots.
//!
//! Full slots make a sawtooth of that, drift a staircase, and a healthy server a flat line.

use itertools::Itertools;

use super::course::checkpoint;
use super::diagnosis::{Diagnosis, Stop};
use super::steps::{FEW_TOKENS, one_by_one, span, users};
use crate::analysis::findings::effects::{NOTABLE, Size, Trend};
use crate::analysis::findings::rules::{drift, other_traffic, slot_pollution};
use crate::analysis::findings::signals::serial::Rounds;
use crate::analysis::findings::signals::speed::Checkpoint;
use crate::data::experiment::Experiment;
use crate::data::plan::StepPlan;

const OUTPUT_TOKENS: u32 = 12;
const FIRST_BATCH: u32 = 8;
const MOST_PROBES: usize = 200;
const MOST_ROUNDS: usize = 10;
const IDLE_S: f64 = 1.5;
/// What a faint suspicion is given. A strong one gets all the time that there is, and this much of the later
/// experiments' too.
const FAINT_SUSPICION_S: f64 = 35.0;
const BORROWED_S: f64 = 50.0;
const ROUND_BUDGET_S: f64 = 25.0;
const OPENING: u32 = 4;
const LONGEST_FILL_S: f64 = 15.0;
/// A rise by less than a finding takes is still worth more probes.
const SUSPECT: Size = Size::factor(1.03);

pub async fn rounds(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    let mut length = probe_length(diagnosis);
    let began = diagnosis.now_s();
    let mut has_borrowed = false;
    for round in 0..MOST_ROUNDS {
        let round_began = diagnosis.now_s();
        if round > 0 {
            fill(diagnosis).await?;
            // Without the other experiments, these are the stages in which drift shows.
            if diagnosis.has_few_checks() && diagnosis.wants(&drift::RULE) {
                checkpoint(diagnosis).await?;
            }
        }
        length = probe(diagnosis, length, &mut has_borrowed).await?;
        let trends = Vec::from_iter(series(diagnosis).iter().filter_map(|rounds| Trend::fit(rounds)));
        let is_strong = trends.iter().any(|trend| trend.effect.exceeds(Size::factor(NOTABLE)))
            && !diagnosis.has_found(&other_traffic::RULE);
        if is_strong {
            borrow_once(diagnosis, &mut has_borrowed);
        }
        let is_clear = diagnosis.has_passed(&slot_pollution::RULE)
            && !trends.iter().any(|own| own.effect.exceeds(SUSPECT));
        let is_decided = diagnosis.has_found(&slot_pollution::RULE) || (is_clear && !keeps_losing(diagnosis));
        let spent_s = diagnosis.now_s() - began;
        let has_time = diagnosis.seconds_left() > diagnosis.now_s() - round_began
            && (is_strong || spent_s < FAINT_SUSPICION_S || diagnosis.has_few_checks());
        if round > 0
            && (is_decided
                || !has_time
                || (round > 2 && trends.iter().all(|own| own.effect.ratio() < NOTABLE)))
        {
            break;
        }
    }
    Ok(())
}

/// Attention's share of the work grows with the prompt, so probes are as long as the time allows.
fn probe_length(diagnosis: &Diagnosis) -> u32 {
    const LONGEST_PROBE_S: f64 = 2.4;
    /// A slow server's first round, and the opening of the next, which confirms it.
    const PROBES: f64 = 12.0;
    /// With its four slots full, llama.cpp adds the time that a short prompt foretells for each so many tokens.
    const TOKENS_A_SLOWDOWN: f64 = 400.0;
    let when_full_s = |tokens: u32| {
        f64::from(tokens) * diagnosis.speed.per_input_token() * (1.0 + f64::from(tokens) / TOKENS_A_SLOWDOWN)
    };
    let affordable_s = (diagnosis.seconds_left() + BORROWED_S - LONGEST_FILL_S) / PROBES;
    // Below this, llama.cpp takes the chat template for a match and reuses one slot.
    let least = (11 * diagnosis.short_prompt.saturating_sub(12)).clamp(256, 512);
    let wanted = diagnosis.input_for(LONGEST_PROBE_S).min(1536);
    let long = (0..=wanted).rfind(|tokens| when_full_s(*tokens) <= affordable_s).unwrap_or(0);
    diagnosis.input_for(0.3).max(long).clamp(least, 4096)
}

fn borrow_once(diagnosis: &mut Diagnosis, has_borrowed: &mut bool) {
    if !std::mem::replace(has_borrowed, true) {
        diagnosis.borrow_time(BORROWED_S);
    }
}

/// Up to twice as many as 128 slots: a cache is compact only once the first fills have been replaced in turn.
async fn fill(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    let requests = (diagnosis.input_for(4.0) / diagnosis.short_prompt).clamp(32, 272);
    // A limiter that has begun to refuse would only refuse more.
    let requests = if diagnosis.was_refused() { 32 } else { requests };
    let mut step = users(Experiment::ShortFills, 32, requests, diagnosis.short_prompt, FEW_TOKENS);
    step.load.duration = Some(span(LONGEST_FILL_S));
    diagnosis.measure(step).await.map(drop)
}

/// Probes until the times have levelled off. Gives the prompt length that the server took.
async fn probe(diagnosis: &mut Diagnosis<'_>, length: u32, has_borrowed: &mut bool) -> Result<u32, Stop> {
    let began = diagnosis.now_s();
    let length = diagnosis.measure_fitting(length, |length| batch(OPENING, length)).await?;
    // Waiting for the round's end would be too late: it is the slowdown that uses up the time.
    if slowed_to_s(diagnosis).is_some() {
        borrow_once(diagnosis, has_borrowed);
    }
    let is_slow = diagnosis.now_s() - began > 6.0;
    if is_slow && diagnosis.has_found(&slot_pollution::RULE) {
        return Ok(length);
    }
    let mut sent = if is_slow { FIRST_BATCH - 1 } else { FIRST_BATCH };
    diagnosis.measure(later_batch(diagnosis, sent - OPENING, length)).await?;
    while climbs(diagnosis).iter().any(|trend| trend.levels_off_at().is_none())
        && (sent as usize) < MOST_PROBES
    {
        let spent_s = diagnosis.now_s() - began;
        let more = (sent / 2).min(((ROUND_BUDGET_S - spent_s) / (1.3 * spent_s / f64::from(sent))) as u32);
        if more < 2 {
            break;
        }
        diagnosis.measure(later_batch(diagnosis, more, length)).await?;
        sent += more;
    }
    if !climbs(diagnosis).is_empty() {
        diagnosis.measure(StepPlan { pause: span(IDLE_S), ..later_batch(diagnosis, 1, length) }).await?;
    }
    Ok(length)
}

fn batch(requests: u32, length: u32) -> StepPlan {
    one_by_one(Experiment::Serial, requests, length, OUTPUT_TOKENS)
}

/// Its deadline follows the latest probe, where that is slower than the idle server that sized the others.
fn later_batch(diagnosis: &Diagnosis, requests: u32, length: u32) -> StepPlan {
    const MARGIN: f64 = 2.0;
    const SLACK_S: f64 = 6.0;
    let mut step = batch(requests, length);
    let deadline =
        |each_s| span(MARGIN * (f64::from(requests) * each_s + diagnosis.expected_s(&step)) + SLACK_S);
    step.load.duration = slowed_to_s(diagnosis).map(deadline);
    step
}

/// What the latest probe took, if its round has slowed down strongly.
fn slowed_to_s(diagnosis: &Diagnosis) -> Option<f64> {
    let times = series(diagnosis).first_mut()?.pop()?;
    let (first, latest) = times.first().zip(times.last())?;
    (*latest >= NOTABLE * first).then_some(latest / 1e3)
}

/// For the prefill and the decoding of the latest probe, the times of each round.
fn series(diagnosis: &Diagnosis) -> Vec<Vec<Vec<f64>>> {
    let all = diagnosis.scope().map(|scope| Rounds::all(&scope)).unwrap_or_default();
    all.iter().tail(2).map(Rounds::series).collect()
}

/// The parts of the latest round that rise.
fn climbs(diagnosis: &Diagnosis) -> Vec<Trend> {
    let latest = series(diagnosis).into_iter().filter_map(|mut rounds| Trend::fit(rounds.pop().as_slice()));
    latest.filter(|trend| trend.effect.exceeds(SUSPECT)).collect()
}

fn keeps_losing(diagnosis: &Diagnosis) -> bool {
    let all = diagnosis.scope().map(|scope| Checkpoint::all(&scope)).unwrap_or_default();
    matches!(all[..], [.., before, last] if last.pace_ms >= SUSPECT.factor * before.pace_ms)
}
