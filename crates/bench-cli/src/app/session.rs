//! A run in progress: measures steps one after another, and saves as it goes.

use std::sync::Arc;
use std::time::Duration;

use rand::{Rng, SeedableRng};
use tokio_util::sync::CancellationToken;

use super::live::{StepProgress, result_line};
use super::otlp::Exporter;
use super::saver::Saver;
use super::terminal;
use crate::analysis::document::RunDocument;
use crate::analysis::model::Server;
use crate::analysis::run::Run;
use crate::analysis::stats::{Step, StepAccumulator};
use crate::data::event::{Entry, Event, Observer};
use crate::data::exit::{Exit, Failure, Result};
use crate::data::experiment::Experiment;
use crate::data::folder::Folder;
use crate::data::header::{FORMAT, Header};
use crate::data::plan::{Plan, StepPlan};
use crate::data::record::Phase;
use crate::data::timeline::StepEnd;
use crate::data::units::{Micros, SECOND, to_seconds, unix_now};
use crate::load::clock::Clock;
use crate::load::driver::{Drive, watched};
use crate::load::endpoint::Endpoint;
use crate::load::events::EventSink;
use crate::load::in_flight::Board;
use crate::load::markers;
use crate::load::workload::{self, Datasets, PromptBuilder, SaltedRows, ShardCursor};

/// How often events are handed to their observers, and so the most that `kill -9` can lose.
const OBSERVE_EVERY: Duration = Duration::from_millis(100);
/// How often `run.json` gets the figures of a step that is still running.
const REFRESH_EVERY: Micros = 5 * SECOND;

pub struct Session {
    pub run: Run,
    /// Absent for a run that is only held in memory.
    pub folder: Option<Folder>,
    pub clock: Clock,
    pub datasets: Datasets,
    pub exporter: Option<Exporter>,
    interrupt: CancellationToken,
    endpoints: Vec<Arc<Endpoint>>,
    /// Absent where each step is chosen from the last.
    planned_steps: Option<usize>,
    saver: Saver,
    /// When `run.json` was last begun; absent if a step has ended since.
    saved_at: Option<Micros>,
    /// The targets that `run.json` lists; absent until there is one.
    saved_targets: Option<usize>,
}

impl Session {
    pub fn new(plan: Plan, folder: Option<Folder>, clock: Clock, interrupt: CancellationToken) -> Self {
        let planned_steps = Some(plan.steps.len()).filter(|steps| *steps > 0);
        let header = Header {
            format: FORMAT,
            llmbench: env!("CARGO_PKG_VERSION").into(),
            origin_unix_us: unix_now().saturating_sub(clock.now()),
            plan,
            ..Header::default()
        };
        Self {
            run: Run::new(header),
            saver: Saver::default(),
            saved_at: None,
            saved_targets: None,
            folder,
            clock,
            datasets: Datasets::default(),
            exporter: None,
            interrupt,
            endpoints: Vec::new(),
            planned_steps,
        }
    }

    /// Gives the number by which steps name the target.
    pub fn add_target(&mut self, endpoint: Endpoint) -> usize {
        let plan = &mut self.run.header.plan;
        let target = endpoint.plan.clone().without_secrets();
        plan.model.get_or_insert_with(|| target.model.clone());
        plan.targets.push(target);
        self.run.header.servers.push(endpoint.notes.clone());
        self.endpoints.push(Arc::new(endpoint));
        self.endpoints.len() - 1
    }

    /// Puts a restarted server in a target's place, or adds it as the next target.
    pub fn set_target(&mut self, target: usize, endpoint: Endpoint) {
        match self.endpoints.get_mut(target) {
            Some(known) => *known = Arc::new(endpoint),
            None => drop(self.add_target(endpoint)),
        }
    }

    /// The first target, as far as its preflight shows it.
    pub fn first_guess(&self) -> Server {
        let first = self.endpoints.first();
        Server::before_any_load(
            first.map(|first| first.costs).unwrap_or_default(),
            &first.map(|first| first.notes.deployment).unwrap_or_default(),
        )
    }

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

    pub fn save(&mut self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        // What an earlier save failed to write, this one replaces.
        let _ = self.saver.wait();
        (self.saved_at, self.saved_targets) = (Some(self.clock.now()), Some(self.endpoints.len()));
        folder.documents.save_run(&RunDocument::new(&self.run, None))
    }

    /// Does nothing while `run.json` is recent enough, or the saver is not ready.
    fn save_in_background(&mut self, running: Option<&StepAccumulator>) -> Result<()> {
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

    async fn warm_up_and_measure(&mut self, index: usize, figures: &mut StepAccumulator) -> Result<()> {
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

#[cfg(test)]
impl Session {
    /// Runs the sweep that `flags` describe against `transport`, on the simulated clock and without a preflight.
    pub async fn simulate(flags: &str, transport: impl crate::load::transport::Transport + 'static) -> Run {
        let mut session = Self::simulated(flags, transport);
        session.measure_planned().await.unwrap();
        session.run
    }

    /// The same, planned but not yet measured.
    pub fn simulated(flags: &str, transport: impl crate::load::transport::Transport + 'static) -> Self {
        let mut draft = crate::app::planner::DraftPlan::from_line(flags);
        draft.fill_defaults(&[]);
        let mut session = Self::new(draft.plan(), None, Clock::simulated(), CancellationToken::new());
        session.datasets = draft.datasets;
        session.add_target(crate::load::target::TargetSpec::draft_for_test(flags, transport));
        session
    }
}
