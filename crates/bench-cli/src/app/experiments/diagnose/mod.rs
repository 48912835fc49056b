//! The experiments of `llmbench diagnose`. They only choose steps: `findings` judges what the steps recorded.

mod alone;
mod crowd;
mod diagnosis;
mod serial;
#[cfg(test)]
mod simulation;

use crate::analysis::findings::Code;
use crate::app::session::Session;
use crate::data::exit::Result;
use crate::data::experiment::Experiment;
use diagnosis::{Diagnosis, Stop};

/// The preflight's longer probe. It is kept short, since it stays behind in a slot.
pub const CALIBRATION_TOKENS: u32 = 128;
pub const MOST_CONNECTIONS: u32 = crowd::MOST_HANG_UPS + 1;

/// In order: fresh slots are needed first, and what may leave work behind comes last.
const ORDER: [Experiment; 9] = {
    use Experiment::*;
    [Serial, OutputLengths, Connections, Prefixes, Ladder, Modes, Injection, HangUps, PromptLengths]
};

/// The findings that have an experiment.
pub fn codes() -> impl Iterator<Item = &'static str> {
    Code::ALL.iter().filter(|code| code.experiment().is_some()).map(|code| code.name())
}

/// Runs the experiments for the plan's `checks` against its first target.
pub async fn diagnose(session: &mut Session) -> Result<()> {
    let checks = session.run.plan().checks.clone();
    let codes_of = |experiment| Code::ALL.iter().filter(move |code| code.experiment() == Some(experiment));
    let is_wanted = |experiment| codes_of(experiment).any(|code| code.is_among(&checks));
    // These are sized by how many requests the server admits.
    let needs_ladder =
        [Experiment::Modes, Experiment::Injection, Experiment::HangUps].into_iter().any(is_wanted);
    let is_needed = |experiment: &Experiment| {
        is_wanted(*experiment) || (*experiment == Experiment::Ladder && needs_ladder)
    };
    let mut diagnosis = Diagnosis::new(session);
    for experiment in ORDER.into_iter().filter(is_needed) {
        match run(&mut diagnosis, experiment).await {
            Ok(()) => {}
            Err(Stop::OutOfTime) => diagnosis
                .session
                .run
                .header
                .plan
                .out_of_time
                .extend(codes_of(experiment).map(|code| code.to_string())),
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
