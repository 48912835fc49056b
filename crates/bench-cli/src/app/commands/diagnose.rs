//! `llmbench diagnose`: short experiments that name what is wrong with a server.

use clap::builder::PossibleValuesParser;

use super::measure::with_context;
use super::publish;
use crate::app::cli::{self, MeasurementFlags};
use crate::app::experiments::diagnose::{self, Options};
use crate::app::open_files::make_room_for;
use crate::app::planner::DraftPlan;
use crate::app::terminal;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::Folder;
use crate::data::plan::Plan;

/// More would leave each too little of the time.
const MOST_GIVEN_STEPS: usize = 4;

#[derive(clap::Args)]
#[command(after_help = "\
It climbs to the server's knee and tests there, or at the load that is given. Findings do not change the exit code.

Examples:
  llmbench diagnose --url localhost:8000
  llmbench diagnose --url localhost:8000 --concurrency 64 --input-tokens 2000 --output-tokens 200
  llmbench diagnose --url https://llm.example.com --gentle --dry-run
  llmbench diagnose --url localhost:11434 --only queueing,truncated-prompt")]
pub struct Diagnose {
    /// Run only the experiments for these findings
    #[arg(long, value_name = "CODE", value_delimiter = ',', value_parser = PossibleValuesParser::new(diagnose::codes()))]
    only: Vec<String>,
    /// For a server in use: two requests at a time, a small budget, and a stop when latency rises
    #[arg(long)]
    gentle: bool,
    #[command(flatten)]
    measurement: MeasurementFlags,
}

impl Diagnose {
    pub fn execute(self) -> Result<Exit> {
        let is_wanted = |code: &&str| self.only.is_empty() || self.only.iter().any(|only| only == code);
        let checks: Vec<String> = diagnose::codes().filter(is_wanted).map(str::to_owned).collect();
        let mut measurement = self.measurement.load(None)?;
        let has_load = measurement.flags.has_any_under("Load")
            || measurement.steps()?.iter().any(|step| step.load.is_given());
        let is_given =
            has_load || measurement.flags.has_any_under("Workload") || measurement.scenario.is_some();
        if self.gentle && is_given {
            return Err(Failure::usage(
                "--gentle sends only its own small requests, so it takes no workload or load",
            ));
        }
        if !is_given {
            // The steps are chosen as the answers come; this one only sizes the preflight.
            measurement.flags.set("input-tokens", diagnose::CALIBRATION_TOKENS.to_string())?;
            measurement.flags.set("output-tokens", "2")?;
        }
        let steps = measurement.steps()?;
        let settings = &steps[0];
        settings.sharding.refuse("diagnose")?;
        let mut draft = DraftPlan::new(cli::run_spec(&steps)?)?;
        if draft.targets.len() > 1 || draft.targets.iter().any(|target| !target.replicas.is_empty()) {
            return Err(Failure::usage("diagnose examines one server; run it for each --url in turn"));
        }
        if draft.steps.len() > MOST_GIVEN_STEPS {
            return Err(Failure::usage(format!(
                "diagnose takes at most {MOST_GIVEN_STEPS} steps of your own; use sweep for more"
            )));
        }
        if !is_given && !draft.slos.is_empty() {
            return Err(Failure::usage(
                "--slo is judged at a load of your own; give one, such as --concurrency 32",
            ));
        }
        Folder::check(settings.out.as_deref())?;
        let options = |draft: &DraftPlan| Options {
            is_gentle: self.gentle,
            given: if is_given { draft.steps.clone() } else { Vec::new() },
            finds_its_load: !has_load,
        };
        if settings.dry_run {
            return publish::dry_run(&diagnose::describe(&checks, &options(&draft)), &options(&draft).given);
        }
        make_room_for(if self.gentle { 0 } else { diagnose::MOST_CONNECTIONS.into() })?;
        with_context(async |context| {
            let endpoints = context.connect(&mut draft).await?;
            let (options, slos) = (options(&draft), draft.slos.clone());
            terminal::say(&diagnose::budget_in_words(&options));
            let plan = Plan { checks, slos, scenario: measurement.scenario_name(), ..Plan::default() };
            let mut session = context.session(plan, endpoints, settings.out.as_deref())?;
            let measured = diagnose::diagnose(&mut session, &options).await;
            context.conclude(session, measured).await.map(|_| Exit::Success)
        })
    }
}
