//! The experiments of `llmbench diagnose`. They only choose steps: `findings` judges what the steps recorded.

mod alone;
mod crowd;
mod lab;
mod serial;
#[cfg(test)]
mod simulation;

use crate::bench::Bench;
use crate::exit::Result;
use crate::findings::{DIAGNOSED, Experiment};
use lab::{Lab, Stop};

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
pub async fn diagnose(bench: &mut Bench) -> Result<()> {
    let checks = bench.run.plan().checks.clone();
    let is_wanted = |codes: &[&str]| checks.iter().any(|check| codes.contains(&check.as_str()));
    // These are sized by how many requests the server admits.
    let needs_ladder = is_wanted(&["streaming-penalty", "prefill-stall", "abandoned-work"]);
    let mut experiments = EXPERIMENTS.to_vec();
    experiments.retain(|(experiment, codes)| {
        is_wanted(codes) || (*experiment == Experiment::Ladder && needs_ladder)
    });
    let mut lab = Lab::new(bench);
    for (experiment, codes) in experiments {
        match run(&mut lab, experiment).await {
            Ok(()) => {}
            Err(Stop::OutOfTime) => {
                lab.bench.run.header.plan.out_of_time.extend(codes.iter().map(|code| code.to_string()))
            }
            Err(Stop::NoAnswer) => break,
            Err(Stop::Failed(failure)) => return Err(failure),
        }
    }
    Ok(())
}

async fn run(lab: &mut Lab<'_>, experiment: Experiment) -> Result<(), Stop> {
    lab.size().await?;
    match experiment {
        Experiment::Serial => serial::rounds(lab).await,
        Experiment::OutputLengths => alone::output_lengths(lab).await,
        Experiment::Connections => alone::connections(lab).await,
        Experiment::Prefixes => alone::prefixes(lab).await,
        Experiment::Ladder => crowd::ladder(lab).await,
        Experiment::Modes => crowd::modes(lab).await,
        Experiment::Injection => crowd::injection(lab).await,
        Experiment::HangUps => crowd::hang_ups(lab).await,
        Experiment::PromptLengths => alone::prompt_lengths(lab).await,
        Experiment::Sizing | Experiment::ShortFills => Ok(()),
    }
}
