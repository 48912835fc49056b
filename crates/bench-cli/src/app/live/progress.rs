//! Follows a running step, and decides when to show it.

use indicatif::ProgressBar;

use super::status::Status;
use crate::analysis::recent::Recent;
use crate::app::{panel, terminal};
use crate::data::event::{Entry, Event, Observer};
use crate::data::exit::Result;
use crate::data::plan::{Load, Mode, StepPlan};
use crate::data::record::Phase;
use crate::data::slo::Slo;
use crate::data::text::roughly;
use crate::data::units::{MILLISECOND, Micros, SECOND, to_seconds};
use crate::load::in_flight::Board;

const BAR_LENGTH: f64 = 1000.0;
const REDRAW_EVERY: Micros = 500 * MILLISECOND;
const LINE_EVERY: Micros = 10 * SECOND;
/// What the log of a CI job shows without scrolling.
const LOG_WIDTH: usize = 120;

pub struct StepProgress {
    /// Absent in a log.
    bar: Option<ProgressBar>,
    status: Status,
    board: Board,
    phase: Phase,
    load: Load,
    later_steps: usize,
    began: Micros,
    next_redraw: Micros,
    next_second: Micros,
    next_line: Micros,
}

impl StepProgress {
    /// `place` is the step's index and, unless each step is chosen from the last, how many there are.
    pub fn new(
        (index, steps): (usize, Option<usize>),
        plan: &StepPlan,
        slos: &[Slo],
        phase: Phase,
        board: Board,
        now: Micros,
    ) -> Self {
        let warming = if phase == Phase::WarmUp { ", warm-up" } else { "" };
        // The reports number the steps from 0 too.
        let of = steps.map(|steps| format!(" ({} of {steps})", index + 1)).unwrap_or_default();
        terminal::say(&format!("#{index} {}{warming}{of}", plan.title()));
        let streams = plan.mode == Mode::Stream;
        let slos = if phase == Phase::Measured { slos.to_vec() } else { Vec::new() };
        let mut status = Status::new(Recent::new(&slos, streams, now), plan.load.requests, slos, streams);
        plan.workload.class_names().for_each(|name| status.follow_class(name, now));
        Self {
            bar: terminal::draws_progress()
                .then(|| panel::bar(BAR_LENGTH as u64, "  [{bar:32}] {prefix}\n{msg}")),
            status,
            board,
            phase,
            load: plan.load.clone(),
            later_steps: steps.map_or(0, |steps| steps.saturating_sub(index + 1)),
            began: now,
            next_redraw: now + REDRAW_EVERY,
            next_second: now + SECOND,
            next_line: now + LINE_EVERY,
        }
    }

    /// The share of the step that is done, by whichever of its limits is nearer.
    fn done(&self, now: Micros) -> f64 {
        let part =
            |done: u64, whole: Option<u64>| whole.map_or(0.0, |whole| done as f64 / whole.max(1) as f64);
        let length = self.load.duration.or(self.load.pattern.shape().map(|shape| shape.length()));
        let by_time = part(now.saturating_sub(self.began), length.map(|length| length.0));
        part(self.status.recent.ended, self.load.requests).max(by_time).min(1.0)
    }

    fn time_left(&self, now: Micros) -> String {
        let (done, elapsed) = (self.done(now), to_seconds(now.saturating_sub(self.began)));
        let left = match done {
            0.0 => String::new(),
            1.0 => ", finishing".into(),
            _ => format!(", about {} left", roughly(elapsed * (1.0 - done) / done)),
        };
        let then = match self.later_steps {
            0 => String::new(),
            1 => ", then 1 step".into(),
            steps => format!(", then {steps} steps"),
        };
        format!("{}{left}{then}", roughly(elapsed))
    }
}

impl Observer for StepProgress {
    fn observe(&mut self, entries: &[Entry], now: Micros) -> Result<()> {
        let status = &mut self.status;
        for entry in entries {
            match &entry.event {
                Event::Request(record) if record.phase == self.phase => {
                    status.add(record);
                    if let Some(fault) = &record.error {
                        status.last_error = Some(fault.kind.to_string());
                    }
                }
                Event::Server(sample) => status.server = Some(*sample),
                Event::Gpu(sample) => status.gpu = Some(*sample),
                _ => {}
            }
        }
        if now < self.next_redraw {
            return Ok(());
        }
        self.next_redraw = now + REDRAW_EVERY - REDRAW_EVERY / 10;
        status.advance(self.board.read(), now);
        if now >= self.next_second {
            self.next_second = (self.next_second + SECOND).max(now);
            status.extend_trends();
        }
        if let Some(bar) = &self.bar {
            bar.set_position((self.done(now) * BAR_LENGTH) as u64);
            bar.set_prefix(self.time_left(now));
            bar.set_message(self.status.panel().join("\n"));
        } else if now >= self.next_line {
            self.next_line += LINE_EVERY.max(now - self.next_line);
            let line = format!("  {}: {}", self.time_left(now), self.status.line());
            terminal::say(&textwrap::fill(
                &line,
                textwrap::Options::new(LOG_WIDTH).subsequent_indent("      "),
            ));
        }
        Ok(())
    }
}
