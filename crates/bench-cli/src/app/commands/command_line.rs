//! The command line as a whole: which commands there are, and which one was asked for.

use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, FromArgMatches, Parser};

use super::{
    ab, bench, bisect, compare, diagnose, explain, history, manual, merge, predict, report, run, search,
    selftest, serve, surface, sweep, tune,
};
use crate::app::cli::{self, arguments};
use crate::app::terminal;
use crate::data::exit::{Exit, Failure, Result};

/// Load tests for streaming LLM servers: numbers you can trust, and the reason behind them.
#[derive(Parser)]
#[command(name = "llmbench", version, max_term_width = 110, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const AFTER_HELP: &str = "\
Examples:
  llmbench sweep --concurrency 60,120                       measure the bundled engine
  llmbench sweep --url localhost:8000 --rate 2/s,4/s        measure your own server

Exit codes: 0 measured or passed, 1 a gate or SLO failed, 2 wrong usage, 3 could not measure, 4 inconclusive, \
130 interrupted.";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Measure a server at each load
    Sweep(sweep::Sweep),
    /// Run a scenario file or a built-in scenario; flags override it
    Run(run::RunScenario),
    /// Take the place of `vllm bench`
    Bench(Box<bench::Bench>),
    /// Find the highest load that meets the SLOs
    Search(search::SearchCommand),
    /// Say what a load that was never run would give
    Predict(predict::Predict),
    /// Run short experiments, and name what is wrong with a server
    Diagnose(Box<diagnose::Diagnose>),
    /// Say why production was slow, from its log or its metrics, without sending any load
    Explain(Box<explain::Explain>),
    /// Try a grid of server settings, and name the best
    Tune(Box<tune::Tune>),
    /// Show how saved runs differ, ranked and with intervals
    Compare(compare::Compare),
    /// Chart a series of builds, and find where it changed
    History(history::History),
    /// Pass or fail a saved run against baselines and SLOs
    Gate(compare::Gate),
    /// Measure two servers in turns, then gate the second against the first
    Ab(ab::Ab),
    /// Find the commit that made a server slower
    Bisect(bisect::Bisect),
    /// Write a report of a saved run
    Report(report::Report),
    /// Join the shards of a run into one
    Merge(merge::Merge),
    /// Run the reference engine
    Serve(Box<serve::Serve>),
    /// Measure llmbench's own error and highest load on this machine
    Selftest(selftest::Selftest),
    /// Print the JSON Schema of run.json and of the other JSON
    Schema(manual::Schema),
    /// Print the completions for a shell
    Completions(manual::Completions),
    /// Print or install the man pages
    Man(manual::Man),
    /// Serve tokens at fixed intervals, and their true timings at /truth
    #[command(hide = true)]
    Metronome(selftest::Metronome),
}

pub fn execute(command: Command) -> Result<Exit> {
    match command {
        Command::Sweep(sweep) => sweep.execute(),
        Command::Run(run) => run.execute(),
        Command::Bench(bench) => bench.execute(),
        Command::Diagnose(diagnose) => diagnose.execute(),
        Command::Explain(explain) => explain.execute(),
        Command::Compare(compare) => compare.execute(),
        Command::Tune(tune) => tune.execute(),
        Command::History(history) => history.execute(),
        Command::Gate(gate) => gate.execute(),
        Command::Ab(ab) => ab.execute(),
        Command::Bisect(bisect) => bisect.execute(),
        Command::Report(report) => report.execute(),
        Command::Merge(merge) => merge.execute(),
        Command::Completions(completions) => completions.execute(definition()),
        Command::Man(man) => man.execute(definition()),
        Command::Schema(schema) => schema.execute(),
        Command::Serve(serve) => serve.execute(),
        Command::Search(search) => search.execute(),
        Command::Predict(predict) => predict.execute(),
        Command::Selftest(selftest) => selftest.execute(),
        Command::Metronome(metronome) => metronome.execute(),
    }
}

fn definition() -> clap::Command {
    surface::shape(Cli::command())
}

pub fn parse() -> Result<Command> {
    let mut definition = definition();
    let mut matches = definition.try_get_matches_from_mut(cli::words()?).map_err(as_failure)?;
    surface::refuse_unused(&definition, &matches)?;
    let innermost = std::iter::successors(Some(&matches), |outer| Some(outer.subcommand()?.1)).last();
    terminal::set_quiet(innermost.is_some_and(|own| own.get_flag("quiet")));
    Cli::from_arg_matches_mut(&mut matches).map(|cli| cli.command).map_err(as_failure)
}

/// Help is no failure, and ends the process here.
fn as_failure(mut error: clap::Error) -> Failure {
    if !error.use_stderr() {
        let _ = error.print();
        std::process::exit(Exit::Success as i32);
    }
    if error.kind() == clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        return Failure::usage(format!("name a command\n\n{error}"));
    }
    // clap quotes what it rejects, and that may be a key behind a mistyped flag.
    crate::data::secrets::register_in_arguments(&arguments());
    if error.get(ContextKind::InvalidArg).is_some_and(|flag| flag.to_string().starts_with("--try ")) {
        let values = error.get(ContextKind::InvalidValue).map(ToString::to_string).unwrap_or_default();
        crate::data::secrets::register_in_command(&shlex::try_quote(&values).unwrap_or_default());
    }
    let command = arguments().into_iter().nth(1).unwrap_or_default();
    let unknown = error
        .get(ContextKind::InvalidArg)
        .filter(|_| error.kind() == clap::error::ErrorKind::UnknownArgument)
        .map(ToString::to_string);
    let name = unknown.as_ref().and_then(|unknown| unknown.strip_prefix("--"));
    let measures = ["sweep", "run", "search", "predict", "diagnose", "ab", "bisect", "tune"];
    let setting = name.filter(|_| measures.contains(&command.as_str()));
    let begins_one_of_ours = |name: &str| cli::Flags::names().iter().any(|own| own.starts_with(name));
    let is_vllms = setting.is_some_and(|name| cli::is_vllm_flag(name) && !begins_one_of_ours(name));
    let is_stray_run = command == "gate" && unknown.is_some() && name.is_none();
    let meant = if is_stray_run { Some("baseline") } else { setting.and_then(cli::setting_for) };
    if let Some(flag) = meant {
        error.remove(ContextKind::Suggested);
        error.remove(ContextKind::Usage);
        error.insert(ContextKind::SuggestedArg, ContextValue::String(format!("--{flag}")));
    }
    let message = cli::error_message(&error);
    if is_vllms && meant.is_none() {
        let first_line = message.lines().next().unwrap_or_default();
        return Failure::usage(format!("{first_line}\n\n{}.", cli::BENCH_SERVE_ADVICE));
    }
    Failure::usage(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_short_help_fits_a_screen_and_offers_json() {
        let mut main = definition().term_width(80).disable_help_subcommand(true);
        main.build();
        let nested = main.get_subcommands().flat_map(clap::Command::get_subcommands);
        for command in main.get_subcommands().chain(nested).filter(|command| !command.has_subcommands()) {
            let help = command.clone().render_help().to_string();
            assert!(help.lines().count() <= 50 && help.contains("--format"), "{help}");
        }
    }

    #[test]
    fn every_commands_help_has_examples_that_parse() {
        for command in definition().get_subcommands().filter(|command| !command.is_hide_set()) {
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
                let parsed =
                    definition().try_get_matches_from(words.take_while(|word| word != ">" && word != "|"));
                assert!(parsed.is_ok(), "{example}: {}", parsed.err().unwrap());
            }
        }
    }
}
