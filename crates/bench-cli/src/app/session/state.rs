//! What a run in progress holds: its figures so far, its folder and its targets.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::saver::Saver;
use crate::analysis::model::Server;
use crate::analysis::run::Run;
use crate::app::otlp::Exporter;
use crate::data::folder::Folder;
use crate::data::header::{FORMAT, Header};
use crate::data::plan::Plan;
use crate::data::units::{Micros, unix_now};
use crate::load::clock::Clock;
use crate::load::endpoint::Endpoint;
use crate::load::workload::Datasets;

pub struct Session {
    pub run: Run,
    /// Absent for a run that is only held in memory.
    pub folder: Option<Folder>,
    pub clock: Clock,
    pub datasets: Datasets,
    pub exporter: Option<Exporter>,
    pub(super) interrupt: CancellationToken,
    pub(super) endpoints: Vec<Arc<Endpoint>>,
    /// Absent where each step is chosen from the last.
    pub(super) planned_steps: Option<usize>,
    pub(super) saver: Saver,
    /// When `run.json` was last begun; absent if a step has ended since.
    pub(super) saved_at: Option<Micros>,
    /// The targets that `run.json` lists; absent until there is one.
    pub(super) saved_targets: Option<usize>,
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
}
