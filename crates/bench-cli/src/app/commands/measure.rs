//! What every command that sends load begins and ends with.

use std::path::Path;

use tokio_util::sync::CancellationToken;

use super::publish;
use crate::analysis::run::Run;
use crate::app::open_files::make_room_for;
use crate::app::otlp::Exporter;
use crate::app::planner::{DraftPlan, Recording};
use crate::app::runtime::{on_signals, start_workers};
use crate::app::servers::Servers;
use crate::app::session::Session;
use crate::app::{cli, commit, terminal};
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::Folder;
use crate::data::plan::Plan;
use crate::data::secrets;
use crate::load::clock::Clock;
use crate::load::endpoint::Endpoint;
use crate::load::workload::Datasets;

/// The surroundings of a measurement. Dropping it ends the servers that were started.
pub struct Context {
    pub clock: Clock,
    /// Cancelled by Ctrl-C, SIGTERM or SIGHUP.
    pub interrupt: CancellationToken,
    pub servers: Servers,
    /// Those of every draft that was connected.
    datasets: Datasets,
    /// That of the last one.
    recording: Recording,
}

/// Runs `work` on this thread, with a worker for each core behind it.
pub fn with_context<T>(work: impl AsyncFnOnce(&mut Context) -> Result<T>) -> Result<T> {
    let workers = start_workers()
        .map_err(|error| Failure::cannot_measure(format!("cannot start the runtime: {error}")))?;
    workers.block_on(async {
        let mut context = Context {
            clock: Clock::real(),
            interrupt: on_signals()?,
            servers: Servers::default(),
            datasets: Datasets::default(),
            recording: Recording::default(),
        };
        work(&mut context).await
    })
}

impl Context {
    /// Starts and probes every target of the draft, and settles the defaults that depend on them.
    pub async fn connect(&mut self, draft: &mut DraftPlan) -> Result<Vec<Endpoint>> {
        let mut endpoints = Vec::new();
        for target in 0..draft.targets.len() {
            endpoints.push(self.connect_to(draft, target).await?);
        }
        draft.fill_defaults(&endpoints);
        draft.check_fit(&endpoints)?;
        Ok(endpoints)
    }

    /// Starts and probes one target of the draft.
    pub async fn connect_to(&mut self, draft: &DraftPlan, target: usize) -> Result<Endpoint> {
        make_room_for(draft.most_connections())?;
        self.datasets.extend(&draft.datasets);
        self.recording = draft.recording.clone();
        let connecting = self.servers.connect(&draft.targets[target], draft.needs(target), self.clock);
        let endpoint =
            self.interrupt.run_until_cancelled(connecting).await.ok_or_else(Failure::interrupted)??;
        let plan = &endpoint.plan;
        terminal::say(&format!("Target: {} at {}, --api {}", plan.model, plan.urls().join(", "), plan.api));
        if let Some(url) = &plan.metrics_url {
            terminal::say(&format!("Server metrics: {url}"));
        }
        Ok(endpoint)
    }

    /// Creates the run folder. Targets keep their order, and `plan` gets the command line.
    pub fn session(&self, plan: Plan, endpoints: Vec<Endpoint>, out: Option<&Path>) -> Result<Session> {
        let plan = Plan { command: secrets::scrub_arguments(cli::arguments()), ..plan };
        let mut session = Session::new(plan, Some(Folder::create(out)?), self.clock, self.interrupt.clone());
        session.datasets = self.datasets.clone();
        session.exporter = self.recording.otlp.as_ref().map(Exporter::start);
        session.run.header.commit =
            self.recording.commit.as_deref().map(secrets::redact_in_name).or_else(commit::current);
        for endpoint in endpoints {
            session.add_target(endpoint);
        }
        Ok(session)
    }

    /// Saves and prints the run, however the measuring ended. Fails if it did, if no request succeeded, or if a
    /// server was dead at the end.
    pub async fn conclude(&mut self, mut session: Session, measured: Result<()>) -> Result<Run> {
        let saved = session.finish(measured.is_ok());
        terminal::say("");
        let printed = publish::print(&session.run);
        let deaths = self.servers.deaths().await;
        for death in &deaths {
            terminal::say(&format!("\nwarning: {death}"));
        }
        if let Some(folder) = session.folder.as_ref().filter(|_| saved.is_ok()) {
            terminal::say(&format!("\nSaved in {}", folder.path().display()));
        }
        measured.and(saved).and(printed)?;
        let requests = || session.run.steps.iter().map(|step| step.summary.requests);
        // With more shards than users or requests, some have nothing to send.
        let is_idle =
            session.run.plan().partial_shards().is_some() && requests().all(|requests| requests.sent == 0);
        let only_cut_off = requests().all(|requests| requests.failed == 0);
        // Users who all hang up, as `--cancel 100%` asks, finish nothing by design.
        let has_hung_up = only_cut_off && requests().any(|requests| requests.cancelled > 0);
        if !is_idle && !has_hung_up && requests().all(|requests| requests.ok == 0) {
            let first_error =
                session.run.steps.iter().find_map(|step| step.summary.error_samples.iter().next());
            let advice = first_error
                .map_or("none finished in time, so raise --duration".into(), |(kind, error)| {
                    format!("they failed with {kind}: {error}")
                });
            return Err(Failure::cannot_measure(format!("no request succeeded; {advice}")));
        }
        let died = (!deaths.is_empty()).then(|| "the server died during the run".to_owned());
        // A missed SLO has an exit code of its own.
        let missed_slo = session.run.slo_verdict().is_some_and(|verdict| verdict.exit() == Exit::Failed);
        match died.or_else(|| session.run.server_down()).filter(|_| !missed_slo) {
            Some(reason) => Err(Failure::cannot_measure(reason)),
            None => Ok(session.run),
        }
    }
}
