//! `llmbench run`: a sweep from a scenario.

use serde_json::json;

use crate::app::cli::{MeasurementFlags, Scenario};
use crate::app::terminal;
use crate::data::exit::{Exit, Failure, Result};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench run                                   list the built-in scenarios
  llmbench run smoke --url localhost:8000
  llmbench run nightly.toml --concurrency 32")]
pub struct RunScenario {
    /// Short for --scenario
    #[arg(value_name = "SCENARIO", conflicts_with = "scenario")]
    named: Option<String>,
    #[command(flatten)]
    measurement: MeasurementFlags,
}

impl RunScenario {
    pub fn execute(self) -> Result<Exit> {
        let measurement = self.measurement.load(self.named)?;
        match measurement.scenario {
            Some(_) => super::sweep::sweep(&measurement),
            None if measurement.flags.is_empty() => list(),
            None => Err(Failure::usage(
                "name a scenario to run; `llmbench run` alone lists them, and `llmbench sweep` needs none",
            )),
        }
    }
}

fn list() -> Result<Exit> {
    let options = textwrap::Options::new(80).initial_indent("    ").subsequent_indent("    ");
    let entry = |scenario: &Scenario| {
        format!("{}\n{}\n", scenario.name, textwrap::fill(&scenario.description, &options))
    };
    let all = Scenario::built_in()?;
    let as_json = |scenario: &Scenario| json!({"name": scenario.name, "description": scenario.description});
    let json = || json!({"scenarios": all.iter().map(as_json).collect::<Vec<_>>()});
    terminal::answer(|| all.iter().map(entry).collect(), json).map(|()| Exit::Success)
}
