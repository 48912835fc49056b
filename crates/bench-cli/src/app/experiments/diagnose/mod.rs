//! The experiments of `llmbench diagnose`. They only choose steps: `findings` judges what the steps recorded.

mod alone;
mod crowd;
mod diagnosis;
mod serial;
#[cfg(test)]
mod simulation;

use crate::analysis::findings::{DIAGNOSED, Experiment};
use crate::app::session::Session;
use crate::data::exit::Result;
use diagnosis::{Diagnosis, Stop};

/// The preflight's longer probe. It is kept short, since it stays behind in a slot.
pub const CALIBRATION_TOKENS: u32 = 128;
pub const MOST_CONNECTIONS: u32 = crowd::MOST_HANG_UPS + 1;

/// In order: fresh slots are needed first, and what may leave work behind comes last.
const EXPERIMENTS: [(Experiment, &[&str]); 9] = [
    (Experiment::Serial, &["slot-pollution", "drift", "prefix-cache-hit"]),
    (Experiment::OutputLengths, &["buffered-stream", "short-output"]),
    (Experiment::Connections, &["delayed-ack"]),
    (Experiment::Prefixes, &["prefix-cache-miss"]),
    (Experiment::Ladder, &["queueing"]),
    (Experiment::Modes, &["streaming-penalty"]),
    (Experiment::Injection, &["prefill-stall"]),
    (Experiment::HangUps, &["abandoned-work"]),
    (Experiment::PromptLengths, &["truncated-prompt"]),
];

pub fn codes() -> impl Iterator<Item = &'static str> {
    DIAGNOSED.iter().map(|(code, _)| *code)
}

/// Runs the experiments for the plan's `checks` against its first target.
pub async fn diagnose(session: &mut Session) -> Result<()> {
    let checks = session.run.plan().checks.clone();
    let is_wanted = |codes: &[&str]| checks.iter().any(|check| codes.contains(&check.as_str()));
    // These are sized by how many requests the server admits.
    let needs_ladder = is_wanted(&["streaming-penalty", "prefill-stall", "abandoned-work"]);
    let mut experiments = EXPERIMENTS.to_vec();
    experiments.retain(|(experiment, codes)| {
        is_wanted(codes) || (*experiment == Experiment::Ladder && needs_ladder)
    });
    let mut diagnosis = Diagnosis::new(session);
    for (experiment, codes) in experiments {
        match run(&mut diagnosis, experiment).await {
            Ok(()) => {}
            Err(Stop::OutOfTime) => diagnosis
                .session
                .run
                .header
                .plan
                .out_of_time
                .extend(codes.iter().map(|code| code.to_string())),
            Err(Stop::NoAnswer) => break,
            Err(Stop::Failed(failure)) => return Err(failure),
        }
    }
    Ok(())
}

async fn run(diagnosis: &mut Diagnosis<'_>, experiment: Experiment) -> Result<(), Stop> {
    diagnosis.size().await?;
    match experiment {
        Experiment::Serial => serial::rounds(diagnosis).await,
        Experiment::OutputLengths => alone::output_lengths(diagnosis).await,
        Experiment::Connections => alone::connections(diagnosis).await,
        Experiment::Prefixes => alone::prefixes(diagnosis).await,
        Experiment::Ladder => crowd::ladder(diagnosis).await,
        Experiment::Modes => crowd::modes(diagnosis).await,
        Experiment::Injection => crowd::injection(diagnosis).await,
        Experiment::HangUps => crowd::hang_ups(diagnosis).await,
        Experiment::PromptLengths => alone::prompt_lengths(diagnosis).await,
        Experiment::Sizing | Experiment::ShortFills => Ok(()),
    }
}
