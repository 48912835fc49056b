//! Keeps `run.json` up to date while a run lasts, and ends it.

use super::state::Session;
use crate::analysis::stats::StepAccumulator;
use crate::data::exit::Result;
use crate::data::units::{Micros, SECOND};
use crate::report::{self, Colour, Format, RunFile};

/// How often `run.json` gets the figures of a step that is still running.
const REFRESH_EVERY: Micros = 5 * SECOND;

impl Session {
    /// Its last export, its `run.json` and its report.
    pub fn finish(&mut self, is_complete: bool) -> Result<()> {
        self.exporter = None;
        self.run.header.complete = is_complete;
        let Some(folder) = &self.folder else { return Ok(()) };
        let _ = self.saver.wait();
        folder.documents.save_run(&RunFile::of(&self.run))?;
        folder.documents.save_report(&report::render(&self.run, Format::Html, Colour::Off))
    }

    pub fn save(&mut self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        // What an earlier save failed to write, this one replaces.
        let _ = self.saver.wait();
        (self.saved_at, self.saved_targets) = (Some(self.clock.now()), Some(self.endpoints.len()));
        folder.documents.save_run(&RunFile::so_far(&self.run, None))
    }

    /// Does nothing while `run.json` is recent enough, or the saver is not ready.
    pub(super) fn save_in_background(&mut self, running: Option<&StepAccumulator>) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let running = running.filter(|step| step.has_begun());
        let is_due =
            self.saved_at.is_none_or(|at| running.is_some() && self.clock.now() - at >= REFRESH_EVERY);
        if self.saver.is_ready()? && is_due {
            self.saved_at = Some(self.clock.now());
            self.saver.start(
                folder.documents.clone(),
                self.run.clone(),
                running.map(StepAccumulator::so_far),
            )?;
        }
        Ok(())
    }
}
