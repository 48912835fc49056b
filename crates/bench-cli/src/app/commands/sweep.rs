//! `llmbench sweep`: measures each step of a plan.

use super::measure::with_context;
use crate::app::cli::{Flags, Settings};
use crate::app::planner::DraftPlan;
use crate::app::terminal;
use crate::data::exit::{Exit, Result};
use crate::data::folder::Folder;
use crate::data::plan::{Plan, StepPlan};
use crate::load::location::Location;
use crate::report::Grid;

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

pub fn sweep(arms: &[Settings], scenario: Option<String>) -> Result<Exit> {
    let mut draft = DraftPlan::new(arms)?;
    Folder::check(draft.out.as_deref())?;
    if arms.iter().any(|arm| arm.dry_run) {
        draft.fill_defaults(&[]);
        return terminal::print(&describe(&draft)).map(|()| Exit::Success);
    }
    with_context(async |context| {
        let endpoints = context.connect(&mut draft).await?;
        terminal::say(&draft.duration_in_words(&endpoints));
        let plan = Plan { scenario, ..draft.plan() };
        let mut session = context.session(plan, endpoints, draft.out.as_deref())?;
        let measured = session.measure_planned().await;
        let run = context.conclude(session, measured).await?;
        Ok(run.slo_verdict().map_or(Exit::Success, |verdict| verdict.exit()))
    })
}

pub fn describe(draft: &DraftPlan) -> String {
    let mut text = String::new();
    for target in &draft.targets {
        let place = match &target.location {
            Location::Url(address) => [address]
                .into_iter()
                .chain(&target.replicas)
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(", "),
            started => started.command().unwrap_or_default(),
        };
        text += &format!("Target: {}\n", crate::data::text::printable(&place));
    }
    let plan = draft.plan();
    if let Some(shard) = draft.shard {
        text += &format!("Shard {} of {}, with this share of each step:\n", shard.index, shard.count);
    }
    let mut grid = Grid::new(&["#", "step"], &["tokens in", "out", "warm-up", "requests", "duration"]);
    for (index, step) in plan.steps.iter().map(|step| plan.share_of(step)).enumerate() {
        let StepPlan { workload, load, .. } = &step;
        let or_dash = |value: Option<String>| value.unwrap_or_else(|| "-".into());
        grid.row([
            index.to_string(),
            step.title(),
            or_dash(workload.input_tokens.map(|lengths| lengths.to_string())),
            or_dash(workload.output_tokens.map(|lengths| lengths.to_string())),
            load.warmup.to_string(),
            or_dash(load.requests.map(|requests| requests.to_string())),
            or_dash(load.duration.map(|duration| duration.to_string())),
        ]);
    }
    format!("{text}\n{}\n{}\n", grid.render(), draft.duration_in_words(&[]))
}
