//! `llmbench diagnose`: short experiments that name what is wrong with a server.

use std::path::PathBuf;

use clap::builder::PossibleValuesParser;

use super::measure::{make_room_for, with_context};
use crate::app::cli::TargetFlags;
use crate::app::experiments::diagnose;
use crate::app::planner::DraftPlan;
use crate::app::terminal;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::Folder;
use crate::data::plan::{Plan, StepPlan, Workload};
use crate::data::units::Lengths;

#[derive(clap::Args)]
#[command(after_help = "\
Nothing else should use the server meanwhile. Findings do not change the exit code.

Examples:
  llmbench diagnose --url localhost:8000
  llmbench diagnose --url localhost:11434 --only queueing,truncated-prompt
  llmbench diagnose --model builtin:simulated --engine '--kv unified --slots 8'")]
pub struct Diagnose {
    /// Run only the experiments for these findings
    #[arg(long, value_name = "CODE", value_delimiter = ',', value_parser = PossibleValuesParser::new(diagnose::codes()))]
    only: Vec<String>,
    /// The run folder [default: runs/DATE-TIME]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Target")]
    target: TargetFlags,
}

impl Diagnose {
    pub fn execute(self) -> Result<Exit> {
        let is_wanted = |code: &&str| self.only.is_empty() || self.only.iter().any(|only| only == code);
        let checks = diagnose::codes().filter(is_wanted).map(str::to_owned).collect();
        // The steps are chosen as the answers come; this one only sizes the preflight.
        let input_tokens = Some(Lengths::Fixed(diagnose::CALIBRATION_TOKENS));
        let sizing =
            StepPlan { workload: Workload { input_tokens, ..Workload::default() }, ..StepPlan::default() };
        let mut draft = DraftPlan::default();
        let target = self.target.spec()?;
        if !target.replicas.is_empty() {
            return Err(Failure::usage("diagnose examines one server; run it for each --url in turn"));
        }
        draft.targets.push(target);
        draft.steps.push(sizing);
        Folder::check(self.out.as_deref())?;
        make_room_for(diagnose::MOST_CONNECTIONS.into())?;
        with_context(async |context| {
            let endpoints = context.connect(&mut draft).await?;
            terminal::say("A whole diagnosis takes about a minute, and under five on a slow server.");
            let mut session =
                context.session(Plan { checks, ..Plan::default() }, endpoints, self.out.as_deref())?;
            let measured = diagnose::diagnose(&mut session).await;
            context.conclude(session, measured).await.map(|_| Exit::Success)
        })
    }
}
