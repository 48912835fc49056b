//! The experiments with several requests in flight.

use super::diagnosis::{Diagnosis, FEW_TOKENS, Stop, one_by_one, quickest, script, span, users};
use crate::analysis::findings::rules::{prefill_stall, queueing};
use crate::analysis::findings::{Code, first_output_ms};
use crate::analysis::penalty::streaming_penalties;
use crate::data::experiment::Experiment;
use crate::data::plan::{Arrival, Mode, StepPlan};

const MOST_USERS: u32 = 32;
/// A little over the usual slot counts, so that hang-ups can fill a server whose limit the ladder did not reach.
const HANG_UPS: [u32; 3] = [48, 144, MOST_HANG_UPS];
pub const MOST_HANG_UPS: u32 = 288;

/// Bursts of short prompts. Where some wait, the same burst with longer answers tells a cap from a want of compute.
pub async fn ladder(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    let output = diagnosis.output_for((3.0 * diagnosis.speed.first_token).clamp(0.5, 2.0), 24, 256);
    for crowd in [4, 16, MOST_USERS] {
        let short = diagnosis.short_prompt;
        let burst = |output| users(Experiment::Ladder, crowd, crowd, short, output);
        let step = diagnosis.measure(burst(output)).await?;
        let (is_limited, tpot_s) =
            (queueing::limit(step).is_some(), quickest(step, |record| Some(record.tpot()? / 1000.0)));
        let added_s = (tpot_s.unwrap_or(0.0) - diagnosis.speed.per_output_token) / f64::from(crowd);
        diagnosis.speed.per_stream = added_s.clamp(0.0, 2.0 * diagnosis.speed.per_input_token);
        if !is_limited {
            continue;
        }
        let longer = burst((5 * output / 2).min(diagnosis.room(short)));
        let limit = queueing::limit(diagnosis.measure(longer).await?).map(|limit| limit.admitted as u32);
        if diagnosis.has_found(Code::Queueing) {
            diagnosis.admitted = limit;
            break;
        }
    }
    Ok(())
}

/// Which mode goes first alternates, so that a server that tires favours neither.
pub async fn modes(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    const WORTH_ANOTHER_TURN: f64 = 0.08;
    let (crowd, output) = (diagnosis.admitted.unwrap_or(MOST_USERS), diagnosis.output_for(0.8, 28, 768));
    let began = diagnosis.now_s();
    for turn in 0..6 {
        let order =
            if turn % 2 == 0 { [Mode::Stream, Mode::NonStream] } else { [Mode::NonStream, Mode::Stream] };
        for mode in order {
            let step = users(Experiment::Modes, crowd, crowd, diagnosis.short_prompt, output);
            diagnosis.measure(StepPlan { mode, repeat: turn, ..step }).await?;
        }
        let penalty = streaming_penalties(&diagnosis.session.run).last().map_or(0.0, |point| point.penalty);
        let steps =
            diagnosis.session.run.steps.iter().filter(|step| step.plan.experiment == Some(Experiment::Modes));
        let rates: Vec<f64> = steps.filter_map(|step| step.summary.requests_per_s).collect();
        let is_even = rates.iter().all(|a| rates.iter().all(|b| *a >= (1.0 - WORTH_ANOTHER_TURN) * b));
        let spent_s = diagnosis.now_s() - began;
        let is_cleared =
            penalty < WORTH_ANOTHER_TURN && (spent_s > 20.0 || turn >= if is_even { 1 } else { 3 });
        let is_found =
            turn > 0 && (penalty > 0.6 || turn >= 4) && diagnosis.has_found(Code::StreamingPenalty);
        if is_cleared || is_found {
            break;
        }
    }
    Ok(())
}

/// A long prompt among running streams; if they pause, a shorter one and the long one again.
pub async fn injection(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    let streams = diagnosis.admitted.map_or(2, |admitted| admitted.saturating_sub(1).min(2));
    if streams == 0 {
        return Ok(());
    }
    let lead_s = 2.5 * diagnosis.speed.first_token + 8.0 * diagnosis.speed.per_output_token + 0.05;
    let stream = Arrival {
        at: span(0.0),
        input_tokens: diagnosis.short_prompt,
        output_tokens: diagnosis.output_for(3.0 * lead_s + 40.0 * diagnosis.speed.per_output_token, 40, 1024),
        hang_up_after: None,
    };
    let inject = |input_tokens| {
        let prompt = Arrival { at: span(lead_s), input_tokens, output_tokens: FEW_TOKENS, ..stream };
        script(Experiment::Injection, (0..streams).map(|_| stream).chain([prompt]).collect())
    };
    let long = diagnosis.measure_fitting(diagnosis.input_for(2.0).clamp(1280, 12_000), inject).await?;
    // A pause of the server may have kept the streams from starting in time.
    if diagnosis.session.run.steps.last().is_some_and(|step| prefill_stall::injections(step).is_empty()) {
        diagnosis.measure(inject(long)).await?;
    }
    for length in [long / 4, long, long / 4] {
        let latest = diagnosis.session.run.steps.last().map(prefill_stall::injections).unwrap_or_default();
        if length < long && !latest.iter().any(|injection| injection.is_suspect()) {
            break;
        }
        diagnosis.measure(inject(length)).await?;
    }
    Ok(())
}

/// Fills the slots with requests that hang up, and times one more. If that waits, longer answers are abandoned.
pub async fn hang_ups(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    const NOTABLE_WAIT_S: f64 = 0.3;
    let idle =
        diagnosis.measure(one_by_one(Experiment::HangUps, 3, diagnosis.short_prompt, FEW_TOKENS)).await?;
    let idle_s = quickest(idle, first_output_ms).unwrap_or(0.0);
    let affordable = (diagnosis.input_for(10.0) / diagnosis.short_prompt).max(HANG_UPS[0]);
    let crowds = diagnosis
        .admitted
        .map_or(HANG_UPS.into_iter().filter(|crowd| *crowd <= affordable).collect(), |all| vec![all]);
    for crowd in crowds {
        let short_s = abandon(diagnosis, crowd, 1, 0.0).await?;
        if short_s - idle_s < NOTABLE_WAIT_S {
            continue;
        }
        let long_s = abandon(diagnosis, crowd, 3, 0.0).await?;
        if long_s - short_s >= NOTABLE_WAIT_S {
            // The pause lets the last of the long answers end.
            abandon(diagnosis, crowd, 1, long_s.min(6.0)).await?;
            abandon(diagnosis, crowd, 3, 0.0).await?;
            // Noise can make a wait grow too, and a larger crowd may yet fill the slots.
            if diagnosis.has_found(Code::AbandonedWork) {
                break;
            }
        }
    }
    Ok(())
}

/// Gives how long the request after the hang-ups waited, in seconds.
async fn abandon(
    diagnosis: &mut Diagnosis<'_>,
    crowd: u32,
    length_factor: u32,
    pause_s: f64,
) -> Result<f64, Stop> {
    const SPACING_S: f64 = 0.001;
    let (speed, input_tokens) = (diagnosis.speed, diagnosis.short_prompt);
    let reading_s = f64::from(crowd) * (f64::from(input_tokens) * speed.per_input_token).max(SPACING_S);
    let hang_up_s = 1.5 * speed.first_token + reading_s.min(1.0) + 3.0 * speed.per_output_token + 0.05;
    let crowding = 1.0 + f64::from(crowd) * speed.per_stream / speed.per_output_token;
    let output_tokens = diagnosis
        .output_for((hang_up_s + 1.5) / crowding, 12, 1300)
        .min(diagnosis.room(input_tokens) / 3)
        .max(1)
        * length_factor;
    let leaving = (0..crowd).map(|place| f64::from(place) * SPACING_S).map(|at| Arrival {
        at: span(at),
        input_tokens,
        output_tokens,
        hang_up_after: Some(span(hang_up_s - at)),
    });
    let probe =
        Arrival { at: span(hang_up_s + 0.1), input_tokens, output_tokens: FEW_TOKENS, hang_up_after: None };
    let step = script(Experiment::HangUps, leaving.chain([probe]).collect());
    let step = diagnosis.measure(StepPlan { pause: span(pause_s), ..step }).await?;
    Ok(step
        .sample
        .last()
        .map_or(0.0, |probe| crate::data::units::to_seconds(probe.end_us.saturating_sub(probe.start_us))))
}
