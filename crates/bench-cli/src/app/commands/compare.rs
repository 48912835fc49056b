//! `llmbench compare` and `llmbench gate`: saved runs against each other.

use std::path::{Path, PathBuf};

use crate::analysis::compare::{Comparison, Named, Terms};
use crate::analysis::findings::Code;
use crate::analysis::run::Run;
use crate::app::cli::GateFlags;
use crate::app::terminal;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::SavedRun;
use crate::data::plan::Plan;
use crate::data::slo::Slo;
use crate::report::{self, ComparisonFormat};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench compare runs/before runs/after
  llmbench compare runs/before runs/after --format html > comparison.html")]
pub struct Compare {
    /// The run folder to compare with
    baseline: PathBuf,
    /// The run folder whose changes are shown
    candidate: PathBuf,
    /// The standard deviation between whole runs of one server [default: 1%]
    #[arg(long, value_name = "SHARE", value_parser = crate::data::units::share)]
    noise: Option<f64>,
    #[command(flatten)]
    common: Common,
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
    run: PathBuf,
    /// Runs of the accepted build; from three on, their spread is the noise
    #[arg(long, value_name = "RUN", num_args = 1..)]
    baseline: Vec<PathBuf>,
    #[command(flatten)]
    limits: GateFlags,
    /// An objective for every step, such as 'ttft.p99<500ms' [default: those the run was measured with]
    #[arg(long, value_delimiter = ',')]
    slo: Vec<Slo>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
struct Common {
    /// A setting of the workload or the sampling in which the runs may differ, such as temperature; or short-output or implausible-counts
    #[arg(long, value_name = "SETTING", value_delimiter = ',')]
    allow: Vec<String>,
    #[arg(long, default_value = "table", ignore_case = true)]
    format: ComparisonFormat,
}

struct Saved {
    name: String,
    run: Run,
}

impl Saved {
    /// `ask` may change the plan's SLOs and gate, which decide what is computed from the records.
    fn open(path: &Path, ask: impl FnOnce(&mut Plan)) -> Result<Self> {
        let saved = SavedRun::open(path)?;
        let mut header = saved.header.clone();
        ask(&mut header.plan);
        Ok(Self { name: path.display().to_string(), run: Run::replay(header, saved.events()?)? })
    }

    /// As one side of a comparison.
    fn side(&self) -> Result<Named<'_>> {
        if self.run.plan().gate.turns.is_some() {
            return Err(Failure::usage(format!(
                "{0} holds both sides of a comparison already; judge it alone with: llmbench gate {0}",
                self.name
            )));
        }
        Ok(Named { name: &self.name, run: &self.run })
    }
}

impl Compare {
    pub fn execute(self) -> Result<Exit> {
        let (baseline, candidate) =
            (Saved::open(&self.baseline, |_| ())?, Saved::open(&self.candidate, |_| ())?);
        let mut terms = Terms { is_gate: false, allowed: self.common.allow, ..Terms::of(&candidate.run) };
        terms.plan.noise = self.noise.or(terms.plan.noise);
        conclude(&Comparison::of_runs(vec![baseline.side()?], candidate.side()?, &terms)?, self.common.format)
    }
}

impl Gate {
    pub fn execute(self) -> Result<Exit> {
        let candidate = Saved::open(&self.run, |plan| {
            plan.gate = self.limits.over(plan.gate.clone());
            plan.gate.allow.extend(self.common.allow.iter().cloned());
            if !self.slo.is_empty() {
                plan.slos.clone_from(&self.slo);
            }
        })?;
        let plan = candidate.run.plan();
        let open = |path: &PathBuf| {
            Saved::open(path, |own| own.gate.max_regression.clone_from(&plan.gate.max_regression))
        };
        let baselines: Vec<Saved> = self.baseline.iter().map(open).collect::<Result<_>>()?;
        let terms = Terms::of(&candidate.run);
        crate::app::planner::check_slos(&plan.slos, &plan.steps)?;
        if baselines.is_empty() {
            if let Some(comparison) = Comparison::within(&candidate.run, &terms) {
                return conclude(&comparison, self.common.format);
            }
            if !self.limits.max_regression.is_empty()
                || self.limits.noise.is_some()
                || !terms.allowed.iter().all(|name| Code::ALL.iter().any(|code| code.name() == name))
            {
                return Err(Failure::usage(
                    "each of --noise, --allow and --max-regression needs a --baseline",
                ));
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
        let comparison = Comparison::of_runs(distinct.collect::<Result<_>>()?, candidate.side()?, &terms)?;
        conclude(&comparison, self.common.format)
    }
}

fn conclude(comparison: &Comparison, format: ComparisonFormat) -> Result<Exit> {
    terminal::print(&report::render_comparison(comparison, format, terminal::colour()))?;
    Ok(comparison.verdict.map_or(Exit::Success, |verdict| verdict.exit()))
}
