//! The commands: arguments, planning, measuring sessions and the terminal. Only this layer prints.

pub mod cli;
pub mod commands;
mod commit;
pub mod engine;
pub mod experiments;
pub mod hub;
mod live;
mod otlp;
mod output;
mod panel;
pub mod planner;
mod saver;
pub mod servers;
pub mod session;
pub mod terminal;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

/// Runs the command line that this process was started with, and gives its exit code.
pub fn main() -> ExitCode {
    terminal::show_notes();
    let exit = commands::parse().and_then(commands::execute).unwrap_or_else(|failure| {
        terminal::say(&format!("error: {}", failure.message));
        failure.exit
    });
    ExitCode::from(exit as u8)
}
