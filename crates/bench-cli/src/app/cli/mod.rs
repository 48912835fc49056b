//! The command line: its commands, and the settings that flags and scenario files share.

mod gate;
mod hints;
mod layer;
mod load;
mod scenario;
mod shard;
mod target;
mod vllm;
mod workload;

use std::path::PathBuf;

use clap::Parser;
use clap::error::{ContextKind, ContextValue};

use crate::app::commands::Command;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::slo::Slo;
pub use gate::GateFlags;
pub use layer::Flags;
pub use load::LoadFlags;
pub use scenario::Scenario;
pub use shard::ShardFlags;
pub use target::TargetFlags;
pub use workload::WorkloadFlags;

/// Load tests for streaming LLM servers: numbers you can trust, and the reason behind them.
#[derive(Parser)]
#[command(name = "llmbench", version, max_term_width = 110, after_help = AFTER_HELP)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

const AFTER_HELP: &str = "\
Examples:
  llmbench sweep --concurrency 60,120                       measure the bundled engine
  llmbench sweep --url localhost:8000 --rate 2/s,4/s        measure your own server

Exit codes: 0 measured or passed, 1 a gate or SLO failed, 2 wrong usage, 3 could not measure, 4 inconclusive, \
130 interrupted.";

/// Everything that describes a measurement. A scenario file's keys are these flags' names.
#[derive(Parser, Clone)]
#[command(no_binary_name = true, about = None, long_about = None)]
pub struct Settings {
    #[command(flatten, next_help_heading = "Target")]
    pub target: TargetFlags,
    #[command(flatten, next_help_heading = "Workload")]
    pub workload: WorkloadFlags,
    #[command(flatten, next_help_heading = "Load")]
    pub load: LoadFlags,
    #[command(flatten, next_help_heading = "Many machines")]
    pub sharding: ShardFlags,
    #[command(flatten, next_help_heading = "Gate")]
    pub gate: GateFlags,

    /// An objective for every step, such as 'ttft.p99<500ms' or 'errors<1%'; repeat for more
    #[arg(long, value_delimiter = ',', help_heading = "Results")]
    pub slo: Vec<Slo>,
    /// A name for the steps in reports
    #[arg(long, value_name = "TEXT", help_heading = "Results")]
    pub label: Option<String>,
    /// The run folder [default: runs/DATE-TIME]
    #[arg(long, value_name = "DIR", help_heading = "Results")]
    pub out: Option<PathBuf>,
    /// Show the plan and its estimated duration, and send nothing
    #[arg(long, help_heading = "Results")]
    pub dry_run: bool,
}

pub fn parse() -> Result<Command> {
    Cli::try_parse().map(|cli| cli.command).map_err(|mut error| {
        if !error.use_stderr() {
            let _ = error.print();
            std::process::exit(Exit::Success as i32);
        }
        if error.kind() == clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
            return Failure::usage(format!("name a command\n\n{error}"));
        }
        // clap quotes what it rejects, and that may be a key behind a mistyped flag.
        crate::data::secrets::register_in_arguments(&arguments());
        let command = arguments().into_iter().nth(1).unwrap_or_default();
        let unknown = error
            .get(ContextKind::InvalidArg)
            .filter(|_| error.kind() == clap::error::ErrorKind::UnknownArgument)
            .map(ToString::to_string);
        let meant = unknown.and_then(|unknown| match (command.as_str(), unknown.strip_prefix("--")) {
            ("gate", None) => Some("baseline"),
            ("sweep" | "run" | "search" | "ab" | "bisect", Some(name)) => hints::setting_for(name),
            _ => None,
        });
        if let Some(flag) = meant {
            error.remove(ContextKind::Suggested);
            error.remove(ContextKind::Usage);
            error.insert(ContextKind::SuggestedArg, ContextValue::String(format!("--{flag}")));
        }
        Failure::usage(complaint(&error))
    })
}

/// clap's message without the "error: " that `main` adds.
pub fn complaint(error: &clap::Error) -> String {
    error.to_string().trim_start_matches("error: ").trim_end().to_owned()
}

/// This process's command line, as text.
pub fn arguments() -> Vec<String> {
    let rest = std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned());
    ["llmbench".to_owned()].into_iter().chain(rest).collect()
}

#[cfg(test)]
impl Settings {
    pub fn from_line(flags: &str) -> Self {
        Self::try_parse_from(shlex::split(flags).unwrap()).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_commands_help_has_examples_that_parse() {
        for command in Cli::command().get_subcommands().filter(|command| !command.is_hide_set()) {
            let help =
                command.get_after_help().map(ToString::to_string).unwrap_or_default().replace("\\\n", "");
            let examples: Vec<&str> = help
                .lines()
                .filter_map(|line| line.strip_prefix("  "))
                .filter(|line| line.starts_with("llmbench "))
                .collect();
            assert!(!examples.is_empty(), "{} has no example", command.get_name());
            for example in examples {
                // After a wide gap comes a remark, or a continued line's flags.
                let parts = example
                    .split("    ")
                    .map(str::trim)
                    .filter(|part| part.starts_with('-') || part.starts_with("llmbench"));
                let words = parts.flat_map(|part| shlex::split(part).unwrap());
                let parsed = Cli::try_parse_from(words.take_while(|word| word != ">" && word != "|"));
                assert!(parsed.is_ok(), "{example}: {}", parsed.err().unwrap());
            }
        }
    }
}
