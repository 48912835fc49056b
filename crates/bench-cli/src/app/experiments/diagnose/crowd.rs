//! The experiments that disturb a running batch, or compare two.

use super::diagnosis::{Diagnosis, Stop};
use super::steps::{FEW_TOKENS, arrival, burst, script, span};
use crate::analysis::findings::effects::GROSS;
use crate::analysis::findings::rules::abandoned_work::{self, HangUpProbes, NOTICED_AFTER};
use crate::analysis::findings::rules::{buffered_stream, frontend_blocked, prefill_stall, streaming_penalty};
use crate::analysis::findings::signals::injection::Injection;
use crate::analysis::penalty::streaming_penalties;
use crate::data::experiment::Experiment;
use crate::data::plan::{Arrival, Mode, StepPlan};
use crate::data::units::to_seconds;

/// Which mode goes first alternates, so that a server that tires favours neither.
pub async fn modes(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    /// Beyond this, any frontend of one process is at its own limit.
    const MOST_USERS: u32 = 128;
    let (short, limits) = (diagnosis.short_prompt, diagnosis.limits);
    let is_given = !diagnosis.steps_of(Experiment::GivenLoad).is_empty();
    let crowd = limits.at_the_knee(if is_given { u32::MAX } else { MOST_USERS });
    let output = diagnosis.output_among(crowd, 1.2, 40, 768);
    let crowd = crowd.min(limits.fitting(short + output));
    for turn in 0..6 {
        let began = diagnosis.now_s();
        let order =
            if turn % 2 == 0 { [Mode::Stream, Mode::NonStream] } else { [Mode::NonStream, Mode::Stream] };
        for mode in order {
            diagnosis
                .measure(StepPlan { mode, repeat: turn, ..burst(Experiment::Modes, crowd, short, output) })
                .await?;
        }
        let penalty = streaming_penalties(&diagnosis.session.run).last().map_or(0.0, |point| point.penalty);
        // How noisy the machine is shows only later, so a slight loss is given more turns than it seems to need.
        let is_found = turn >= if GROSS * penalty > 1.0 { 1 } else { 3 }
            && diagnosis.has_found(&streaming_penalty::RULE);
        let is_decided = is_found || diagnosis.has_passed(&streaming_penalty::RULE);
        if is_decided || diagnosis.seconds_left() < diagnosis.now_s() - began {
            break;
        }
    }
    Ok(())
}

/// A long prompt among running streams; if they pause, the same again.
pub async fn injection(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    /// Behind four replicas, two of them share the prompt's.
    const MOST_STREAMS: u32 = 8;
    /// Well past the usual piece of 2,048 tokens.
    const TELLING_PROMPT: u32 = 6000;
    let (streams, short) = ((diagnosis.limits.streams - 1).min(MOST_STREAMS), diagnosis.short_prompt);
    if streams == 0 {
        return Ok(());
    }
    let lead_s = 1.5 * diagnosis.speed.seconds(streams, short, 8) + diagnosis.speed.longest_wait + 0.1;
    let lasting_s = 1.5 * lead_s + 0.5 + 24.0 * diagnosis.speed.tpot(streams);
    let mut output = diagnosis.output_among(streams, lasting_s, 40, 1024);
    let inject = |input, output| {
        let running = (0..streams).map(|place| arrival(f64::from(place) * 1e-3, short, output));
        script(Experiment::Injection, running.chain([arrival(lead_s, input, FEW_TOKENS)]).collect())
    };
    let wanted =
        diagnosis.input_for(2.0).max(diagnosis.input_for(5.0).min(TELLING_PROMPT)).clamp(1280, 24_000);
    let room = diagnosis.limits.kv_tokens.map_or(u32::MAX, |pool| pool / 4 * 3);
    let long = diagnosis.measure_fitting(wanted.min(room), |input| inject(input, output)).await?;
    let latest = |diagnosis: &Diagnosis| {
        let all = Injection::all(diagnosis.session.run.steps.last()?);
        let prompt = all.into_iter().find(|one| 2 * one.tokens > long)?;
        Some(prefill_stall::is_suspect(&prompt) || frontend_blocked::is_suspect(&prompt))
    };
    // A pause of the server may have kept the streams from starting in time.
    for _ in 0..2 {
        match latest(diagnosis) {
            Some(false) => return Ok(()),
            Some(true) => {}
            None if diagnosis.has_found(&buffered_stream::RULE) => return Ok(()),
            // Behind a blocked frontend the engine runs on, and short answers end before they are delivered.
            None => {
                let reading_s = diagnosis.speed.seconds(1, long, 0);
                output = diagnosis.output_among(streams, lasting_s + 2.5 * reading_s, 40, 2048);
                diagnosis.borrow_time(4.0 * reading_s);
            }
        }
        diagnosis.measure(inject(long, output)).await?;
        if diagnosis.has_found(&prefill_stall::RULE) || diagnosis.has_found(&frontend_blocked::RULE) {
            break;
        }
    }
    Ok(())
}

/// Probes on the idle server, and the same after a crowd has hung up. If that costs them anything, both again, twice at most.
pub async fn hang_ups(diagnosis: &mut Diagnosis<'_>) -> Result<(), Stop> {
    const SPACING_S: f64 = 0.001;
    /// Where they do not fill a limit, so many are enough to slow a step.
    const MOST_HANG_UPS: u32 = 192;
    /// A gauge shows far fewer. A busy frontend takes so long to drop hundreds that it seems to keep them.
    const COUNTED_HANG_UPS: u32 = 32;
    /// How long the abandoned answers would go on.
    const ABANDONED_S: f64 = 8.0;
    let most = if has_telling_gauge(diagnosis) { COUNTED_HANG_UPS } else { MOST_HANG_UPS };
    let (speed, limits, short) = (diagnosis.speed, diagnosis.limits, diagnosis.short_prompt);
    let crowd = limits.admitted.unwrap_or(limits.streams).min(most);
    let hang_up_s = (1.5 * speed.seconds(crowd, short, 3) + f64::from(crowd) * SPACING_S).min(5.0);
    let probe_tokens = diagnosis.probe_tokens.unwrap_or(24);
    let output = diagnosis.output_among(crowd, hang_up_s + ABANDONED_S, 2 * probe_tokens, 4000);
    let probes = |from_s: f64| {
        let spacing_s = speed.seconds(1, short, probe_tokens).min(0.4);
        (0..3).map(move |place| arrival(from_s + f64::from(place) * spacing_s, short, probe_tokens))
    };
    let leaving = (0..crowd).map(|place| f64::from(place) * SPACING_S).map(|at_s| Arrival {
        hang_up_after: Some(span((hang_up_s - at_s).max(SPACING_S))),
        ..arrival(at_s, short, output)
    });
    let trial: Vec<Arrival> = leaving.chain(probes(hang_up_s + to_seconds(NOTICED_AFTER))).collect();
    for _ in 0..3 {
        let control = script(Experiment::HangUps, probes(0.0).collect());
        diagnosis.measure(control).await?;
        diagnosis.measure(script(Experiment::HangUps, trial.clone())).await?;
        let [.., control, trial] = &diagnosis.session.run.steps[..] else { break };
        if !HangUpProbes::of(trial)
            .zip(HangUpProbes::of(control))
            .is_some_and(|(trial, control)| trial.is_worse_than(&control))
        {
            break;
        }
        diagnosis.take_time(2.0 * ABANDONED_S);
        await_idle(diagnosis, probe_tokens).await?;
        if diagnosis.has_found(&abandoned_work::RULE) {
            break;
        }
    }
    Ok(())
}

/// Whether the server's gauge counted nearly all of some burst, which that of one replica among several would not.
fn has_telling_gauge(diagnosis: &Diagnosis) -> bool {
    const FEWEST_STREAMS: u64 = 16;
    const LEAST_SHARE: f64 = 0.9;
    diagnosis.steps_of(Experiment::Ladder).iter().any(|step| {
        let (ours, mut counts) = (step.summary.peak_in_flight, step.server_samples.iter());
        ours >= FEWEST_STREAMS && counts.any(|sample| sample.running >= Some(LEAST_SHARE * ours as f64))
    })
}

/// Probes until they are as quick as they were before the hang-ups.
async fn await_idle(diagnosis: &mut Diagnosis<'_>, probe_tokens: u32) -> Result<(), Stop> {
    const MOST_WAITS: usize = 5;
    let control = diagnosis.session.run.steps.len() - 2;
    for _ in 0..MOST_WAITS {
        let probe = burst(Experiment::Sizing, 1, diagnosis.short_prompt, probe_tokens);
        diagnosis.measure(StepPlan { pause: span(1.5), ..probe }).await?;
        let steps = &diagnosis.session.run.steps;
        let trials = HangUpProbes::of(&steps[steps.len() - 1]).zip(HangUpProbes::of(&steps[control]));
        if trials.is_some_and(|(latest, control)| !latest.is_worse_than(&control)) {
            break;
        }
    }
    Ok(())
}
