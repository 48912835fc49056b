//! Drives one step's warm-up and its measured part, and hands their events to the observers.

use std::time::Duration;

use rand::{Rng, SeedableRng};

use super::state::Session;
use crate::analysis::stats::{Step, StepAccumulator};
use crate::app::live::StepProgress;
use crate::app::terminal;
use crate::data::event::Observer;
use crate::data::exit::{Failure, Result};
use crate::data::experiment::Experiment;
use crate::data::plan::StepPlan;
use crate::data::record::Phase;
use crate::data::units::{SECOND, to_seconds};
use crate::load::driver::{Drive, watched};
use crate::load::events::EventSink;
use crate::load::in_flight::Board;
use crate::load::markers;
use crate::load::workload::{self, PromptBuilder, SaltedRows, ShardCursor};

/// How often events are handed to their observers, and so the most that `kill -9` can lose.
const OBSERVE_EVERY: Duration = Duration::from_millis(100);

impl Session {
    pub(super) async fn warm_up_and_measure(
        &mut self,
        index: usize,
        figures: &mut StepAccumulator,
    ) -> Result<()> {
        let plan = self.run.plan().steps[index].clone();
        let timetable = self.run.plan().timetable.as_ref();
        // Shards that start together have no other secret in common, and it is new for every run.
        let mut salts = rand_chacha::ChaCha8Rng::seed_from_u64(
            timetable.map_or_else(rand::random, |table| table.start_unix_us),
        );
        salts.set_stream(index as u64);
        let salt = salts.random();
        if timetable.is_none() {
            self.interrupt.run_until_cancelled(tokio::time::sleep(Duration::from_micros(plan.pause.0))).await;
        }
        if plan.load.warmup > 0 {
            // It drains before the measured part begins, so that no token is counted in the wrong one.
            let warm_up = StepPlan { load: plan.load.warm_up(), ..plan.clone() };
            self.drive(index, warm_up, Phase::WarmUp, [salt, salts.random()], figures).await?;
        }
        self.drive(index, plan, Phase::Measured, [salt, salts.random()], figures).await
    }

    /// Sleeps until shortly before the phase's time in the timetable, and gives that time on the run's clock.
    async fn await_start(&self, step: usize, phase: Phase) -> Option<i64> {
        /// For building the first prompts and opening connections.
        const PREPARATION: i64 = 3 * SECOND as i64 / 2;
        let timetable = self.run.plan().timetable.as_ref()?;
        let times = timetable.steps.get(step)?;
        let offset = times.warm_up_us.filter(|_| phase == Phase::WarmUp).unwrap_or(times.measured_us);
        let due =
            (timetable.start_unix_us + offset).cast_signed() - self.run.header.origin_unix_us.cast_signed();
        let wait = due - self.clock.now().cast_signed();
        if wait > 2 * PREPARATION {
            let wait = crate::data::text::roughly(to_seconds(wait.cast_unsigned()));
            terminal::say(&format!("Waiting {wait} for the set time of step {}.", step + 1));
        }
        let wakes = self.clock.instant((due - PREPARATION).max(0).cast_unsigned());
        self.interrupt.run_until_cancelled(tokio::time::sleep_until(wakes)).await;
        Some(due)
    }

    /// The driver runs on the runtime's workers. This future stays on the calling thread, and does the counting,
    /// writing and drawing there.
    async fn drive(
        &mut self,
        step: usize,
        plan: StepPlan,
        phase: Phase,
        [salt, pass_seed]: [u64; 2],
        figures: &mut StepAccumulator,
    ) -> Result<()> {
        let due = self.await_start(step, phase).await;
        if self.interrupt.is_cancelled() {
            return Ok(());
        }
        let shard =
            self.run.plan().shards.as_ref().and_then(|shards| shards.each().next()).unwrap_or_default();
        let (endpoint, clock, events) =
            (self.endpoints[plan.target].clone(), self.clock, EventSink::default());
        let sent_the_file = |earlier: &Step| {
            earlier.plan.workload.any(|sent| plan.workload.any(|own| own.dataset == sent.dataset))
        };
        let file_was_sent = phase == Phase::WarmUp || self.run.steps.iter().any(sent_the_file);
        let builder = PromptBuilder {
            words: endpoint.words.clone(),
            tokenizer: endpoint.tokenizer.clone(),
            calibration: endpoint.plan.calibration,
            salt,
            pass_seed,
            salts_are_common: due.is_some(),
            datasets: self.datasets.clone(),
            salted_rows: if file_was_sent { SaltedRows::All } else { SaltedRows::Cacheable },
            cursor: ShardCursor::new(shard, plan.load.pattern.concurrency()),
        };
        let mut conversations = workload::conversations(&plan, builder);
        if plan.experiment.is_some_and(Experiment::has_markers) {
            conversations = markers::mark(conversations, step);
        }
        let own = self.run.plan().share_of(&plan);
        let (in_flight, place, slos) = (Board::default(), (step, self.planned_steps), &self.run.plan().slos);
        let mut progress = StepProgress::new(place, &own, slos, phase, in_flight.clone(), clock.now());
        let stop = self.interrupt.child_token();
        let _stop_on_error = stop.clone().drop_guard();
        let drive = Drive {
            step,
            phase,
            plan,
            shard,
            due,
            endpoint: endpoint.clone(),
            clock,
            events: events.clone(),
            in_flight,
            stop,
        };
        let mut driving = tokio::spawn(watched(drive, conversations));
        loop {
            let ended = tokio::time::timeout(OBSERVE_EVERY, &mut driving).await;
            let entries = events.take(step, &endpoint);
            let folder = self.folder.as_mut().map(|folder| folder as &mut dyn Observer);
            for observer in [&mut *figures as &mut dyn Observer, &mut progress].into_iter().chain(folder) {
                observer.observe(&entries, clock.now())?;
            }
            if let Some(exporter) = &mut self.exporter {
                exporter.observe(&entries, &self.run.header, clock.now());
            }
            if let Ok(ended) = ended {
                return ended
                    .map_err(|error| Failure::cannot_measure(format!("the load driver failed: {error}")));
            }
            self.save_in_background(Some(figures))?;
        }
    }
}
