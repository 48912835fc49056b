//! What the user sees while waiting. It all goes to standard error; standard output is for results.

use std::io::{IsTerminal, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::plan::StepPlan;
use crate::record::{Outcome, Phase, Record};
use crate::units::{Micros, SECOND, to_seconds};
use crate::{secrets, text};

/// The one way out for notes and errors, so that no secret or escape sequence can take another.
pub fn say(line: &str) {
    if cfg!(not(test)) {
        let _ = writeln!(std::io::stderr(), "{}", text::printable(&secrets::redact(line)));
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
