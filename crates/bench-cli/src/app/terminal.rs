//! All that llmbench prints: results on standard output, and notes and progress on standard error.

use std::io::{ErrorKind, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::json;

use super::panel;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::{secrets, text};
use crate::report::{self, Colour};

static IS_QUIET: AtomicBool = AtomicBool::new(false);
static WANTS_JSON: AtomicBool = AtomicBool::new(false);
/// Held until the command has ended, since a failure takes its place.
static JSON_ANSWER: Mutex<String> = Mutex::new(String::new());

pub fn set_quiet(is_quiet: bool) {
    IS_QUIET.store(is_quiet, Ordering::Relaxed);
}

/// Call before the line is parsed, so that a mistake in it is JSON too.
pub fn choose_format(words: impl Iterator<Item = std::ffi::OsString>) {
    let words: Vec<_> = words.map(|word| word.to_ascii_lowercase()).collect();
    let is_apart = words.array_windows().any(|[flag, value]| flag == "--format" && value == "json");
    WANTS_JSON.store(is_apart || words.iter().any(|word| word == "--format=json"), Ordering::Relaxed);
}

pub fn wants_json() -> bool {
    WANTS_JSON.load(Ordering::Relaxed)
}

/// Whether progress is drawn, and not written a line at a time.
pub fn draws_progress() -> bool {
    panel::is_possible() && !IS_QUIET.load(Ordering::Relaxed)
}

/// Gives the command's answer in the format that was asked for. As JSON, a later answer replaces it.
pub fn answer<Json: Serialize>(text: impl FnOnce() -> String, json: impl FnOnce() -> Json) -> Result<()> {
    if !wants_json() {
        return print(&text());
    }
    *JSON_ANSWER.lock().unwrap_or_else(PoisonError::into_inner) = report::json(&json());
    Ok(())
}

/// Prints what only a person needs of an answer.
pub fn print_unless_json(text: &str) -> Result<()> {
    if wants_json() { Ok(()) } else { print(text) }
}

/// Prints the answer that was held, or else the failure.
pub fn finish(outcome: Result<Exit>) -> Exit {
    let held = JSON_ANSWER.lock().unwrap_or_else(PoisonError::into_inner);
    outcome.and_then(|exit| print(&held).map(|()| exit)).unwrap_or_else(|Failure { exit, message }| {
        let message = text::printable(&secrets::redact(&message));
        let json = json!({"error": {"exit_code": exit as u8, "message": message}});
        if !wants_json() || print(&report::json(&json)).is_err() {
            panel::write_line(&format!("error: {message}"));
        }
        exit
    })
}

/// The one way out for notes, so that no secret or escape sequence can take another.
pub fn say(line: &str) {
    let is_wanted = !IS_QUIET.load(Ordering::Relaxed) || line.trim_start().starts_with("warning:");
    if is_wanted && cfg!(not(test)) {
        panel::write_line(&text::printable(&secrets::redact(line)));
    }
}

/// Writes results to standard output. A reader that has left, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    print_with(|stdout| stdout.write_all(text.as_bytes()))
}

/// The same for results that are too large to hold.
pub fn print_with(write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<()> {
    let mut stdout = std::io::BufWriter::new(std::io::stdout().lock());
    match write(&mut stdout).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::cannot_measure(format!("cannot write the report: {error}")))
        }
        _ => Ok(()),
    }
}

/// Whether what goes to standard output may be coloured.
pub fn colour() -> Colour {
    let is_wanted = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let is_shown = std::io::stdout().is_terminal() && console::colors_enabled();
    if is_wanted && is_shown { Colour::On } else { Colour::Off }
}

/// Shows the notes that the lower layers log. Those of other crates stay hidden.
pub fn show_notes() {
    struct Notes;
    impl log::Log for Notes {
        fn enabled(&self, metadata: &log::Metadata) -> bool {
            metadata.target().starts_with(env!("CARGO_CRATE_NAME"))
        }

        fn log(&self, note: &log::Record) {
            if self.enabled(note.metadata()) {
                say(&note.args().to_string());
            }
        }

        fn flush(&self) {}
    }
    if log::set_logger(&Notes).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
}

pub fn download_bar(file: &str, bytes: Option<u64>) -> ProgressBar {
    if !draws_progress() {
        say(&format!("Downloading {file}"));
        return ProgressBar::hidden();
    }
    let template = "{prefix} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec}, {eta} left";
    panel::bar(bytes.unwrap_or(0), template).with_prefix(file.to_owned())
}
