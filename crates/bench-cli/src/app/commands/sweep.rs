//! `llmbench sweep`: measures each step of a plan.

use std::path::PathBuf;

use super::measure::with_context;
use super::{in_turn, publish};
use crate::analysis::run::Run;
use crate::app::cli::{self, Measurement, MeasurementFlags};
use crate::app::planner::{self, DraftPlan};
use crate::app::terminal;
use crate::data::exit::{Exit, Result};
use crate::data::folder::Folder;
use crate::data::plan::Plan;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench sweep --concurrency 60,120
  llmbench sweep --url localhost:8000 -c 1,8,64 --input-tokens 2000 --mode both
  llmbench sweep --url localhost:8000 --rate 2/s,4/s --slo 'ttft.p90<500ms'
  llmbench sweep --serve 'llama-server -m m.gguf --port {port}' --scenario chat")]
pub struct Sweep {
    #[command(flatten)]
    measurement: MeasurementFlags,
}

impl Sweep {
    pub fn execute(self) -> Result<Exit> {
        sweep(&self.measurement.load(None)?)
    }
}

pub fn sweep(measurement: &Measurement) -> Result<Exit> {
    let steps = measurement.steps()?;
    let descriptions = measurement.scenario.iter().map(|scenario| &scenario.description);
    descriptions.filter(|text| !text.is_empty()).for_each(|text| terminal::say(text));
    let draft = DraftPlan::new(cli::run_spec(&steps)?)?;
    if steps.iter().any(|step| step.dry_run) {
        return dry_run(draft);
    }
    measure(draft, measurement.scenario_name()).map(|(run, _)| exit_code(&run))
}

pub fn dry_run(mut draft: DraftPlan) -> Result<Exit> {
    Folder::check(draft.out.as_deref())?;
    draft.fill_defaults(&[]);
    publish::dry_run(&planner::describe(&draft), &draft.steps)
}

/// Measures, saves and prints the run, and gives it with its folder.
pub fn measure(mut draft: DraftPlan, scenario: Option<String>) -> Result<(Run, PathBuf)> {
    Folder::check(draft.out.as_deref())?;
    with_context(async |context| {
        let is_in_turn = draft.has_servers_in_turn();
        let endpoints = if is_in_turn {
            vec![in_turn::start_first(context, &mut draft).await?]
        } else {
            let endpoints = context.connect(&mut draft).await?;
            terminal::say(&draft.duration_in_words(&endpoints));
            endpoints
        };
        let plan = Plan { scenario, ..draft.plan() };
        let mut session = context.session(plan, endpoints, draft.out.as_deref())?;
        let folder = session.folder.as_ref().map(|folder| folder.path().to_owned()).unwrap_or_default();
        let measured = if is_in_turn {
            in_turn::measure(context, &mut draft, &mut session).await
        } else {
            session.measure_planned().await
        };
        Ok((context.conclude(session, measured).await?, folder))
    })
}

pub fn exit_code(run: &Run) -> Exit {
    run.verdict().map_or(Exit::Success, |verdict| verdict.exit())
}
