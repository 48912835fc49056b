//! `llmbench search`: the highest load that meets the SLOs.

use super::measure::{make_room_for, with_context};
use crate::app::cli::{self, Flags, ShardFlags};
use crate::app::experiments::search::{Axis, Search};
use crate::app::planner::DraftPlan;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::Folder;
use crate::data::plan::Plan;
use crate::data::units::{self, Rate};

const MOST_USERS: f64 = 4096.0;
const HIGHEST_RATE: f64 = 10_000.0;

#[derive(clap::Args)]
#[command(after_help = "\
--concurrency or --rate gives the load to start from, and --requests the fewest in a step. Exits 0 with a confirmed capacity, 1 if no load meets the SLOs, \
and 4 if the boundary could not be confirmed.

Examples:
  llmbench search --url localhost:8000 --slo 'ttft.p99<500ms' --slo 'tpot.p90<50ms'
  llmbench search --url localhost:8000 --by rate --slo 'e2e.p95<5s' --input-tokens 2000")]
#[command(mut_args(ShardFlags::hidden))]
pub struct SearchCommand {
    /// What to raise [default: concurrency, or rate with --rate]
    #[arg(long, ignore_case = true)]
    by: Option<By>,
    /// The highest load to try: users, or a rate with its unit [default: 4096, or 10000/s]
    #[arg(long, value_name = "LOAD")]
    max: Option<String>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum By {
    Concurrency,
    Rate,
}

impl SearchCommand {
    pub fn execute(mut self) -> Result<Exit> {
        let axis = match self.by {
            Some(By::Rate) => Axis::Rate,
            None if self.flags.has("rate") => Axis::Rate,
            Some(By::Concurrency) | None => Axis::Concurrency,
        };
        let (own, other) = if axis == Axis::Rate { ("rate", "concurrency") } else { ("concurrency", "rate") };
        if let Some(flag) =
            [other, "trace", "shape", "repeats", "dry-run"].into_iter().find(|flag| self.flags.has(flag))
        {
            return Err(Failure::usage(format!(
                "a search by {own} chooses its own steps, so it takes no --{flag}"
            )));
        }
        let has_start = self.flags.has(own);
        if !has_start {
            self.flags.set(own, [if axis == Axis::Rate { "1/s" } else { "1" }]);
        }
        let settings = self.flags.settings()?;
        settings.sharding.refuse("search")?;
        let mut draft = DraftPlan::open_ended(cli::run_spec(std::slice::from_ref(&settings))?)?;
        if draft.slos.is_empty() {
            return Err(Failure::usage("search needs an objective, such as --slo 'ttft.p99<500ms'"));
        }
        if draft.steps.len() > 1 {
            return Err(Failure::usage(
                "search takes one mode, one input and output length, and one load to start from",
            ));
        }
        let highest = self.highest(axis)?;
        let load = draft.steps[0].load.clone();
        Folder::check(settings.out.as_deref())?;
        with_context(async |context| {
            make_room_for(0)?;
            let endpoints = context.connect(&mut draft).await?;
            let template = draft.steps.remove(0);
            let (input, output) = template.workload.mean_lengths();
            let pattern = &template.load.pattern;
            let start = pattern.rate_per_s().or(pattern.concurrency().map(f64::from)).filter(|_| has_start);
            let search = Search {
                axis,
                start,
                highest,
                load,
                ramp: settings.load.ramp,
                burst: settings.load.burst,
                request_s: endpoints[0].pace.seconds(input, output),
                template,
            };
            let mut session = context.session(
                Plan { slos: draft.slos, gate: draft.gate, ..Plan::default() },
                endpoints,
                settings.out.as_deref(),
            )?;
            let found =
                search.run(&mut session).await.map(|capacity| session.run.header.capacity = Some(capacity));
            let run = context.conclude(session, found).await?;
            Ok(run.header.capacity.map_or(Exit::Inconclusive, |capacity| capacity.verdict.exit()))
        })
    }

    fn highest(&self, axis: Axis) -> Result<f64> {
        let highest = match (axis, &self.max) {
            (Axis::Concurrency, None) => Ok(MOST_USERS),
            (Axis::Rate, None) => Ok(HIGHEST_RATE),
            (Axis::Concurrency, Some(users)) => {
                units::positive_number(users).map(|users| users.clamp(1.0, 1e6).floor())
            }
            (Axis::Rate, Some(rate)) => rate.parse().map(Rate::per_second),
        };
        highest.map_err(|cause| Failure::usage(format!("--max: {cause}")))
    }
}
