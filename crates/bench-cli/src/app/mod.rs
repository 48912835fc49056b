//! The commands: arguments, planning, measuring sessions and the terminal. Only this layer prints.

pub mod cli;
pub mod commands;
mod commit;
pub mod engine;
pub mod experiments;
pub mod hub;
mod live;
mod open_files;
mod otlp;
mod output;
mod panel;
pub mod planner;
mod runtime;
pub mod servers;
pub mod session;
pub mod terminal;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

/// Runs the command line that this process was started with, and gives its exit code.
pub fn main() -> ExitCode {
    terminal::show_notes();
    terminal::choose_format(std::env::args_os());
    ExitCode::from(terminal::finish(commands::parse().and_then(commands::execute)) as u8)
}
