//! The commands, one a file.

mod ab;
mod ab_test;
mod bisect;
mod compare;
mod diagnose;
mod manual;
mod measure;
mod merge;
mod report;
mod run;
mod search;
mod selftest;
pub mod serve;
mod sweep;

use crate::data::exit::{Exit, Result};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Measure a server at each load
    Sweep(sweep::Sweep),
    /// Run a scenario file or a built-in scenario; flags override it
    Run(run::RunScenario),
    /// Find the highest load that meets the SLOs
    Search(search::SearchCommand),
    /// Run short experiments, and name what is wrong with a server
    Diagnose(Box<diagnose::Diagnose>),
    /// Show how two saved runs differ, with intervals
    Compare(compare::Compare),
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
    /// Print the completions for a shell
    Completions(manual::Completions),
    /// Print or install the man pages
    Man(manual::Man),
    /// Serve tokens on a fixed beat, and the truth about them at /truth
    #[command(hide = true)]
    Metronome(selftest::Metronome),
}

pub fn execute(command: Command) -> Result<Exit> {
    match command {
        Command::Sweep(sweep) => sweep.execute(),
        Command::Run(run) => run.execute(),
        Command::Diagnose(diagnose) => diagnose.execute(),
        Command::Compare(compare) => compare.execute(),
        Command::Gate(gate) => gate.execute(),
        Command::Ab(ab) => ab.execute(),
        Command::Bisect(bisect) => bisect.execute(),
        Command::Report(report) => report.execute(),
        Command::Merge(merge) => merge.execute(),
        Command::Completions(completions) => completions.execute(),
        Command::Man(man) => man.execute(),
        Command::Serve(serve) => serve.execute(),
        Command::Search(search) => search.execute(),
        Command::Selftest(selftest) => selftest.execute(),
        Command::Metronome(metronome) => metronome.execute(),
    }
}
