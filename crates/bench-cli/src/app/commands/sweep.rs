//! `llmbench sweep`: measures each step of a plan.

use std::path::PathBuf;

use super::in_turn;
use super::measure::with_context;
use crate::analysis::run::Run;
use crate::app::cli::{self, Flags, Settings};
use crate::app::planner::{self, DraftPlan};
use crate::app::terminal;
use crate::data::exit::{Exit, Result};
use crate::data::folder::Folder;
use crate::data::plan::Plan;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench sweep --concurrency 60,120
  llmbench sweep --url localhost:8000 --concurrency 1,8,64 --input-tokens 2000 --output-tokens 128 --mode both
  llmbench sweep --url localhost:8000 --rate 2/s,4/s --duration 2min --slo 'ttft.p99<500ms'
  llmbench sweep --serve 'llama-server -m model.gguf --port {port}' --concurrency 4
  llmbench sweep --url node1:8000 --url node2:8000 --rate 50/s
  srun -n 3 llmbench sweep --url node1:8000 -c 3000 --duration 1min --shard auto --start-at $T --out runs/job")]
pub struct Sweep {
    #[command(flatten)]
    flags: Flags,
}

impl Sweep {
    pub fn execute(self) -> Result<Exit> {
        sweep(&[self.flags.settings()?], None)
    }
}

pub fn sweep(steps: &[Settings], scenario: Option<String>) -> Result<Exit> {
    let draft = DraftPlan::new(cli::run_spec(steps)?)?;
    if steps.iter().any(|step| step.dry_run) {
        return dry_run(draft);
    }
    measure(draft, scenario).map(|(run, _)| exit_code(&run))
}

pub fn dry_run(mut draft: DraftPlan) -> Result<Exit> {
    Folder::check(draft.out.as_deref())?;
    draft.fill_defaults(&[]);
    terminal::print(&planner::describe(&draft)).map(|()| Exit::Success)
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
