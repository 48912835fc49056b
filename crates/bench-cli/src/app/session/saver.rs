//! Writes `run.json` on a thread of its own, since judging a long run takes longer than a pause between steps may.

use std::thread::JoinHandle;
use std::time::Instant;

use crate::analysis::run::Run;
use crate::analysis::stats::StepSummary;
use crate::data::exit::{Failure, Result};
use crate::data::folder::Documents;
use crate::report::RunFile;

/// After a save the saver rests this many times as long, so that it takes a twentieth of a core at most.
const REST: u32 = 19;

#[derive(Default)]
pub struct Saver {
    /// Gives the time from which the next save may begin.
    saving: Option<JoinHandle<Result<Instant>>>,
    rests_until: Option<Instant>,
}

impl Saver {
    /// Also gives the error of the last save.
    pub fn is_ready(&mut self) -> Result<bool> {
        if self.saving.as_ref().is_some_and(JoinHandle::is_finished) {
            self.wait()?;
        }
        Ok(self.saving.is_none() && self.rests_until.is_none_or(|until| Instant::now() >= until))
    }

    /// Call when it is ready. `running` are the figures so far of a step that has not ended.
    pub fn start(&mut self, documents: Documents, run: Run, running: Option<StepSummary>) -> Result<()> {
        let save = move || {
            let began = Instant::now();
            documents.save_run(&RunFile::so_far(&run, running.as_ref()))?;
            Ok(Instant::now() + began.elapsed() * REST)
        };
        let thread = std::thread::Builder::new().spawn(save);
        self.saving =
            Some(thread.map_err(|error| Failure::cannot_measure(format!("cannot save the run: {error}")))?);
        Ok(())
    }

    pub fn wait(&mut self) -> Result<()> {
        if let Some(saving) = self.saving.take() {
            self.rests_until =
                Some(saving.join().map_err(|_| Failure::cannot_measure("saving the run failed"))??);
        }
        Ok(())
    }
}
