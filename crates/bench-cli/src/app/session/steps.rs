//! Measures a plan's steps in turn, and says how each went.

use super::state::Session;
use crate::analysis::stats::Step;
use crate::app::live::result_line;
use crate::app::terminal;
use crate::data::event::{Entry, Event, Observer};
use crate::data::exit::{Exit, Failure, Result};
use crate::data::plan::StepPlan;
use crate::data::timeline::StepEnd;

impl Session {
    /// Adds a step to the plan and measures it, for commands that choose each step from the last.
    pub async fn measure(&mut self, step: StepPlan) -> Result<&Step> {
        let planned = Event::Planned { at_us: self.clock.now(), plan: Box::new(step.clone()) };
        if let Some(folder) = &mut self.folder {
            folder
                .observe(&[Entry { step: self.run.plan().steps.len(), event: planned }], self.clock.now())?;
        }
        self.run.header.plan.steps.push(step);
        self.measure_planned().await?;
        Ok(&self.run.steps[self.run.steps.len() - 1])
    }

    /// Measures the plan's remaining steps. After an error, `run` still holds what was measured.
    pub async fn measure_planned(&mut self) -> Result<()> {
        self.measure_up_to(self.run.plan().steps.len()).await
    }

    /// The same for the first `steps` of the plan.
    pub async fn measure_up_to(&mut self, steps: usize) -> Result<()> {
        // Records cannot be read without their target.
        if self.saved_targets != Some(self.endpoints.len()) {
            self.save()?;
        }
        while self.run.steps.len() < steps {
            let mut figures = self.run.next_step();
            let outcome = self.warm_up_and_measure(self.run.steps.len(), &mut figures).await;
            if figures.has_begun() {
                self.run.push(figures);
                self.saved_at = None;
                self.tell_of_last_step();
            }
            outcome.and_then(|()| self.save_in_background(None))?;
            if self.interrupt.is_cancelled() {
                return Err(Failure {
                    exit: Exit::Interrupted,
                    message: "interrupted; what was measured is saved".into(),
                });
            }
        }
        Ok(())
    }

    /// Says at once how a step went, and what went wrong with its start or end.
    fn tell_of_last_step(&self) {
        let Some((step, earlier)) = self.run.steps.split_last() else { return };
        // An experiment's figures mean something only to its check.
        if step.plan.experiment.is_none() {
            terminal::say(&result_line(&step.summary));
        }
        if let Some(late) = step.ends.iter().find_map(StepEnd::lateness) {
            let was_punctual = |last: &&Step| last.ends.iter().all(|end| end.lateness().is_none());
            let remedy = match earlier.last().filter(was_punctual) {
                _ if step.plan.load.warmup > 0 => {
                    "Set --start-at further ahead, or raise --step-time if the warm-up overran"
                }
                None => "Set --start-at further ahead",
                Some(last) if last.plan.load.requests.is_some() => {
                    "The last step overran its time; raise --step-time"
                }
                Some(_) => "The last step ended late; add --pause",
            };
            terminal::say(&format!("warning: {late}. {remedy}."));
        }
        if let Some(reason) = &step.summary.stopped {
            terminal::say(&format!("Stopped early: {reason}"));
        }
    }
}
