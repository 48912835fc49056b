//! All that llmbench prints: results on standard output, and notes and progress on standard error.

use std::io::{ErrorKind, IsTerminal, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::data::exit::{Failure, Result};
use crate::data::plan::StepPlan;
use crate::data::record::{Outcome, Phase, Record};
use crate::data::units::{Micros, SECOND, to_seconds};
use crate::data::{secrets, text};
use crate::report::Colour;

/// The one way out for notes and errors, so that no secret or escape sequence can take another.
pub fn say(line: &str) {
    if cfg!(not(test)) {
        let _ = writeln!(std::io::stderr(), "{}", text::printable(&secrets::redact(line)));
    }
}

/// Writes results to standard output. A reader that has left, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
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

fn bar(length: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(length).with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear)
}

pub fn download_bar(file: &str, bytes: Option<u64>) -> ProgressBar {
    if !std::io::stderr().is_terminal() {
        say(&format!("Downloading {file}"));
    }
    let template = "{prefix} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec}, {eta} left";
    bar(bytes.unwrap_or(0), template).with_prefix(file.to_owned())
}

/// A live bar on a terminal; in a log, a line now and then.
pub struct StepProgress {
    bar: Option<ProgressBar>,
    phase: Phase,
    requests: Option<u64>,
    duration: Option<Micros>,
    began: Micros,
    next_line: Micros,
    ended: u64,
    failed: u64,
    tokens: u64,
}

impl StepProgress {
    const BAR_LENGTH: f64 = 1000.0;
    const LINE_EVERY: Micros = 15 * SECOND;

    /// `of` is absent where each step is chosen from the last.
    pub fn new(place: usize, of: Option<usize>, plan: &StepPlan, phase: Phase, now: Micros) -> Self {
        let warming = if phase == Phase::WarmUp { ", warm-up" } else { "" };
        let of = of.map(|steps| format!("/{steps}")).unwrap_or_default();
        say(&format!("[{}{of}] {}{warming}", place + 1, plan.title()));
        let on_terminal = cfg!(not(test)) && std::io::stderr().is_terminal();
        Self {
            bar: on_terminal.then(|| bar(Self::BAR_LENGTH as u64, "  [{wide_bar}] {elapsed:>3} {msg}")),
            phase,
            requests: plan.load.requests,
            duration: plan.load.duration.map(|duration| duration.0),
            began: now,
            next_line: now + Self::LINE_EVERY,
            ended: 0,
            failed: 0,
            tokens: 0,
        }
    }

    pub fn update(&mut self, records: &[Record], now: Micros) {
        for record in records.iter().filter(|record| record.phase == self.phase) {
            self.ended += 1;
            self.failed += u64::from(record.outcome == Outcome::Failed);
            self.tokens += u64::from(record.output_tokens.unwrap_or(0));
        }
        if let Some(bar) = &self.bar {
            let part = |done: u64, whole: Option<u64>| whole.map_or(0.0, |whole| done as f64 / whole as f64);
            let done = part(self.ended, self.requests).max(part(now - self.began, self.duration));
            bar.set_position((done * Self::BAR_LENGTH) as u64);
            bar.set_message(self.status(now));
        } else if now >= self.next_line {
            self.next_line = now + Self::LINE_EVERY;
            say(&format!("  {}", self.status(now)));
        }
    }

    fn status(&self, now: Micros) -> String {
        let of = self.requests.map(|requests| format!("/{requests}")).unwrap_or_default();
        let speed = self.tokens as f64 / to_seconds((now - self.began).max(1));
        format!("{}{of} requests, {} failed, {speed:.0} tok/s", self.ended, self.failed)
    }
}
