//! `llmbench sweep`: measures each step of a plan.

use super::measure::with_context;
use crate::cli::{Flags, Settings};
use crate::exit::{Exit, Result};
use crate::folder::Folder;
use crate::plan::{Plan, StepPlan};
use crate::planner::Blueprint;
use crate::progress;
use crate::report::{self, Grid};
use crate::target::Location;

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
    let mut blueprint = Blueprint::new(arms)?;
    Folder::check(blueprint.out.as_deref())?;
    if arms.iter().any(|arm| arm.dry_run) {
        blueprint.fill_defaults(&[]);
        return report::print(&describe(&blueprint)).map(|()| Exit::Success);
    }
    with_context(async |context| {
        let endpoints = context.connect(&mut blueprint).await?;
        progress::say(&blueprint.duration_in_words(&endpoints));
        let plan = Plan { scenario, ..blueprint.plan() };
        let mut bench = context.bench(plan, endpoints, blueprint.out.as_deref())?;
        let measured = bench.measure_planned().await;
        let run = context.conclude(bench, measured).await?;
        Ok(run.slo_verdict().map_or(Exit::Success, |verdict| verdict.exit()))
    })
}

pub fn describe(blueprint: &Blueprint) -> String {
    let mut text = String::new();
    for target in &blueprint.targets {
        let place = match &target.location {
            Location::Url(address) => [address]
                .into_iter()
                .chain(&target.replicas)
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(", "),
            started => started.command().unwrap_or_default(),
        };
        text += &format!("Target: {}\n", crate::text::printable(&place));
    }
    let plan = blueprint.plan();
    if let Some(shard) = blueprint.shard {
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
    format!("{text}\n{}\n{}\n", grid.render(), blueprint.duration_in_words(&[]))
}
