//! The progress of a running step.

use std::io::IsTerminal;

use indicatif::ProgressBar;

use super::terminal::{bar, say};
use crate::data::event::{Entry, Event, Observer};
use crate::data::exit::Result;
use crate::data::plan::StepPlan;
use crate::data::record::Phase;
use crate::data::units::{Micros, SECOND, to_seconds};

/// A live bar on a terminal; in a log, a line now and then.
pub struct StepProgress {
    bar: Option<ProgressBar>,
    phase: Phase,
    requests: Option<u64>,
    duration: Option<Micros>,
    began: Micros,
    next_line: Micros,
    sent: u64,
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
            sent: 0,
            ended: 0,
            failed: 0,
            tokens: 0,
        }
    }

    fn status(&self, now: Micros) -> String {
        let of = self.requests.map(|requests| format!("/{requests}")).unwrap_or_default();
        let speed = self.tokens as f64 / to_seconds((now - self.began).max(1));
        format!(
            "{}{of} requests, {} failed, {} in flight, {speed:.0} tok/s",
            self.ended,
            self.failed,
            self.sent.saturating_sub(self.ended)
        )
    }
}

impl Observer for StepProgress {
    fn observe(&mut self, entries: &[Entry], now: Micros) -> Result<()> {
        for entry in entries {
            match &entry.event {
                Event::Sent { phase, .. } if *phase == self.phase => self.sent += 1,
                Event::Request(record) if record.phase == self.phase => {
                    self.ended += 1;
                    self.failed += u64::from(record.is_failed());
                    self.tokens += u64::from(record.output_tokens.unwrap_or(0));
                }
                _ => {}
            }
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
        Ok(())
    }
}
