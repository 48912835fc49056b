//! `llmbench history`: a series of builds, and where it changed.

use rayon::prelude::*;

use super::saved::{RunArgument, Saved};
use crate::analysis::history::{self, Build};
use crate::app::terminal;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::gate::GatePlan;
use crate::data::metric::Figure;
use crate::report::{self, OverviewFormat};

/// Nightly builds of several years. The search for changes grows with the square of it.
const MOST_BUILDS: usize = 2000;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench history runs/nightly-*
  llmbench history runs/nightly-* --figure ttft.p99 --format html > history.html")]
pub struct History {
    /// A run folder for each build, all measured alike; NAME=RUN gives one a name
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<RunArgument>,
    /// A figure to follow besides median TTFT and TPOT, throughput and errors, such as ttft.p99
    #[arg(long, value_delimiter = ',')]
    figure: Vec<Figure>,
    /// Take the runs in the order given, not in that in which they were measured
    #[arg(long)]
    keep_order: bool,
    /// A setting in which the builds may differ, such as requests or model, or broken work to accept, such as short-output
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow: Vec<String>,
    /// The form of the answer
    #[arg(long, default_value = "table", ignore_case = true)]
    format: OverviewFormat,
}

impl History {
    pub fn execute(self) -> Result<Exit> {
        if self.runs.len() > MOST_BUILDS {
            return Err(Failure::usage(format!(
                "that is more than the limit of {MOST_BUILDS} builds; name the latest"
            )));
        }
        let gate = GatePlan::following(&self.figure);
        let build = |run: &RunArgument| {
            let saved = Saved::open(run, |plan| {
                plan.gate.max_regression.clone_from(&gate.max_regression);
                plan.gate.allow.extend(self.allow.iter().cloned());
            })?;
            Ok(Build::of(&saved.name, saved.measured()?.run, &gate))
        };
        let mut builds = self
            .runs
            .par_iter()
            .map(build)
            .collect::<Vec<Result<_>>>()
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        if !self.keep_order && !builds.is_sorted_by_key(|build| build.origin_unix_us) {
            terminal::say(
                "note: the builds are put in the order in which they were measured; --keep-order keeps yours.",
            );
            builds.sort_by_key(|build| build.origin_unix_us);
        }
        let history = history::History::of(builds, &self.allow);
        terminal::print(&report::render_history(&history, self.format, terminal::colour()))
            .map(|()| Exit::Success)
    }
}
