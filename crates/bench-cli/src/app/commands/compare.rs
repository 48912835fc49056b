//! `llmbench compare` and `llmbench gate`: saved runs against each other.

use super::saved::{RunArgument, Saved, shorten_names};
use crate::analysis::compare::{Comparison, Ranking, RankingTerms, Terms};
use crate::analysis::history;
use crate::app::cli::GateFlags;
use crate::app::terminal;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::gate::GatePlan;
use crate::data::metric::Figure;
use crate::data::plan::Plan;
use crate::data::slo::Slo;
use crate::report::{self, ComparisonFormat, OverviewFormat};

/// All are held at once, and a table of more is no help. `history` takes a long series.
const MOST_RUNS: usize = 200;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench compare runs/before runs/after
  llmbench compare vllm=runs/a sglang=runs/b llama.cpp=runs/c --by ttft.p99
  llmbench compare runs/before runs/after --format html > comparison.html")]
pub struct Compare {
    /// Run folders, or result files of `vllm bench serve`; NAME=RUN gives one a name. Of two, the first is the baseline; more are ranked
    #[arg(value_name = "RUN", required = true, num_args = 2..)]
    runs: Vec<RunArgument>,
    /// The figure to rank by, such as ttft.p99 [default: throughput, or at a set rate e2e.p50]
    #[arg(long, value_name = "FIGURE", conflicts_with = "side_by_side")]
    by: Option<Figure>,
    /// Only show the runs, whatever each measured
    #[arg(long)]
    side_by_side: bool,
    /// The standard deviation between whole runs of one server [default: 1%]
    #[arg(long, value_name = "SHARE", value_parser = crate::data::units::share)]
    noise: Option<f64>,
    /// A setting in which the runs may differ, such as temperature, or broken work to accept, such as short-output
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow: Vec<String>,
    /// The form of the answer
    #[arg(long, default_value = "table", ignore_case = true)]
    format: ComparisonFormat,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench gate runs/new --baseline runs/main
  llmbench gate runs/new --baseline runs/nightly-* --max-regression 5%,ttft.p99=20%
  llmbench gate runs/new --slo 'ttft.p99<500ms' --format junit > gate.xml

Exit codes: 0 passed, 1 failed, 2 the runs cannot be compared, 4 inconclusive.")]
pub struct Gate {
    /// The run folder to judge; one that `ab` wrote holds its own baseline
    run: RunArgument,
    /// Runs of the accepted build; the more there are, the smaller a regression that fails
    #[arg(long, value_name = "RUN", num_args = 1..)]
    baseline: Vec<RunArgument>,
    #[command(flatten)]
    limits: GateFlags,
    /// An objective for every step, such as 'ttft.p99<500ms' [default: those the run was measured with]
    #[arg(long, value_delimiter = ',')]
    slo: Vec<Slo>,
    /// The form of the answer
    #[arg(long, default_value = "table", ignore_case = true)]
    format: ComparisonFormat,
}

impl Compare {
    pub fn execute(mut self) -> Result<Exit> {
        if self.runs.len() > MOST_RUNS {
            return Err(Failure::usage(format!(
                "that is more than the limit of {MOST_RUNS} runs; `llmbench history` takes a long series"
            )));
        }
        if self.runs.len() > 2 || self.side_by_side || self.by.is_some() {
            shorten_names(&mut self.runs);
            return self.rank(&self.open()?);
        }
        let saved = self.open()?;
        // Searches measure different loads, and are compared by what they found.
        if saved.iter().all(|saved| saved.run.header.capacity.is_some()) {
            return self.rank(&saved);
        }
        let (baseline, candidate) = (&saved[0], &saved[1]);
        let mut terms = Terms { is_gate: false, ..Terms::of(&candidate.run) };
        terms.plan.noise = self.noise.or(terms.plan.noise);
        conclude(&Comparison::of_runs(vec![baseline.side()?], candidate.side()?, &terms)?, self.format)
    }

    fn open(&self) -> Result<Vec<Saved>> {
        let ranked = GatePlan::following(self.by.as_slice()).max_regression;
        let ask = |plan: &mut Plan| {
            plan.gate.max_regression.extend(ranked.clone());
            plan.gate.allow.extend(self.allow.iter().cloned());
        };
        self.runs.iter().map(|run| Saved::open(run, ask)).collect()
    }

    fn rank(&self, saved: &[Saved]) -> Result<Exit> {
        let format = match self.format {
            ComparisonFormat::Table => OverviewFormat::Table,
            ComparisonFormat::Html => OverviewFormat::Html,
            ComparisonFormat::Markdown => OverviewFormat::Markdown,
            ComparisonFormat::Csv => OverviewFormat::Csv,
            ComparisonFormat::Json => OverviewFormat::Json,
            ComparisonFormat::Junit => {
                return Err(Failure::usage("a ranking has no checks for JUnit to list; `llmbench gate` has"));
            }
        };
        let (by, noise, side_by_side) = (self.by, self.noise, self.side_by_side);
        let terms = RankingTerms { by, noise, side_by_side, allowed: self.allow.clone() };
        let ranking = Ranking::of(saved.iter().map(Saved::side).collect::<Result<_>>()?, &terms);
        terminal::print(&report::render_ranking(&ranking, format, terminal::colour())).map(|()| Exit::Success)
    }
}

impl Gate {
    pub fn execute(self) -> Result<Exit> {
        let candidate = Saved::open(&self.run, |plan| {
            plan.gate = self.limits.over(plan.gate.clone());
            if !self.slo.is_empty() {
                plan.slos.clone_from(&self.slo);
            }
        })?;
        let plan = candidate.run.plan();
        let open = |path: &RunArgument| {
            Saved::open(path, |own| {
                own.gate.max_regression.clone_from(&plan.gate.max_regression);
                own.gate.allow.extend(plan.gate.allow.iter().cloned());
            })
        };
        let baselines: Vec<Saved> = self.baseline.iter().map(open).collect::<Result<_>>()?;
        let terms = Terms::of(&candidate.run);
        crate::app::planner::check_slos(&plan.slos, &plan.steps)?;
        if baselines.is_empty() {
            if let Some(comparison) = Comparison::within(&candidate.run, &terms) {
                return conclude(&comparison, self.format);
            }
            if !self.limits.max_regression.is_empty() || self.limits.noise.is_some() {
                return Err(Failure::usage("--noise and --max-regression each need a --baseline"));
            }
            if plan.slos.is_empty() {
                return Err(Failure::usage("there is nothing to gate on; give a --baseline or an --slo"));
            }
        }
        // The same run twice would pass for proof that runs do not vary.
        let origins: Vec<u64> = baselines.iter().map(|saved| saved.run.header.origin_unix_us).collect();
        if origins.contains(&candidate.run.header.origin_unix_us) {
            crate::app::terminal::say(
                "warning: a baseline is the very run that is judged, so no regression can show; check the paths.",
            );
        }
        let is_new = |(place, saved): &(usize, &Saved)| {
            saved.run.header.origin_unix_us == 0 || !origins[..*place].contains(&origins[*place])
        };
        let distinct = baselines.iter().enumerate().filter(is_new).map(|(_, saved)| saved.side());
        let mut current: Vec<_> = distinct.collect::<Result<_>>()?;
        let outdated_baselines = history::drop_outdated(&mut current, &terms.plan);
        let comparison =
            Comparison { outdated_baselines, ..Comparison::of_runs(current, candidate.side()?, &terms)? };
        conclude(&comparison, self.format)
    }
}

fn conclude(comparison: &Comparison, format: ComparisonFormat) -> Result<Exit> {
    terminal::print(&report::render_comparison(comparison, format, terminal::colour()))?;
    Ok(comparison.verdict.map_or(Exit::Success, |verdict| verdict.exit()))
}
