//! Load tests for streaming LLM servers. The command line is the interface; `docs/architecture.md` maps the code.

mod bench;
mod cli;
mod commands;
mod compare;
mod diagnose;
mod driver;
mod exit;
mod findings;
mod folder;
mod hub;
mod plan;
mod planner;
mod progress;
mod protocol;
mod record;
mod report;
mod run;
mod schedule;
mod search;
mod secrets;
mod selftest;
mod server_metrics;
mod shard;
mod slo;
mod stats;
mod target;
mod text;
mod timeline;
mod tokenizer;
mod transport;
mod units;
mod workload;

use std::process::ExitCode;

/// Runs the command line that this process was started with, and gives its exit code.
pub fn main() -> ExitCode {
    let exit = cli::parse().and_then(commands::execute).unwrap_or_else(|failure| {
        progress::say(&format!("error: {}", failure.message));
        failure.exit
    });
    ExitCode::from(exit as u8)
}
