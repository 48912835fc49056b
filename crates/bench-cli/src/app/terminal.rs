//! All that llmbench prints: results on standard output, and notes and progress on standard error.

use std::io::{ErrorKind, IsTerminal, Write};

use indicatif::ProgressBar;

use super::panel;
use crate::data::exit::{Failure, Result};
use crate::data::{secrets, text};
use crate::report::Colour;

/// The one way out for notes and errors, so that no secret or escape sequence can take another.
pub fn say(line: &str) {
    if cfg!(not(test)) {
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
    if !panel::is_possible() {
        say(&format!("Downloading {file}"));
    }
    let template = "{prefix} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec}, {eta} left";
    panel::bar(bytes.unwrap_or(0), template).with_prefix(file.to_owned())
}
