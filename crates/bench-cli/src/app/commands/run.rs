//! `llmbench run`: a sweep from a scenario.

use crate::app::cli::{Flags, Scenario};
use crate::app::terminal;
use crate::data::exit::{Exit, Failure, Result};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench run                                   list the built-in scenarios
  llmbench run smoke --url localhost:8000
  llmbench run nightly.toml --concurrency 32")]
pub struct RunScenario {
    /// A TOML file, or the name of a built-in scenario
    scenario: Option<String>,
    #[command(flatten)]
    flags: Flags,
}

impl RunScenario {
    pub fn execute(self) -> Result<Exit> {
        let name = match self.scenario {
            Some(name) => name,
            None if self.flags.is_empty() => return list(),
            None => {
                return Err(Failure::usage(
                    "name a scenario to run; `llmbench run` alone lists them, and `llmbench sweep` needs none",
                ));
            }
        };
        let scenario = Scenario::load(&name)?;
        let steps = scenario.settings(&self.flags)?;
        if !scenario.description.is_empty() {
            terminal::say(&scenario.description);
        }
        super::sweep::sweep(&steps, Some(name))
    }
}

fn list() -> Result<Exit> {
    let options = textwrap::Options::new(80).initial_indent("    ").subsequent_indent("    ");
    let entry = |scenario: &Scenario| {
        format!("{}\n{}\n", scenario.name, textwrap::fill(&scenario.description, &options))
    };
    terminal::print(&Scenario::built_in()?.iter().map(entry).collect::<String>()).map(|()| Exit::Success)
}
