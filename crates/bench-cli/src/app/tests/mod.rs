//! Tests of several layers together, against scripted servers on a simulated clock.

mod agents;
mod compare;
mod detect;
mod diagnosis;
mod driver;
mod figures;
mod files;
mod history;
mod model;
mod preflight;
mod shapes;
mod shards;
mod simulated;
mod simulator;
mod tasks;
mod tools;
mod users;
mod verdicts;
mod vllm_client;
mod what_ifs;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::analysis::run::Run;
use crate::app::session::Session;
use crate::data::exit::Result;
use crate::load::clock::Clock;
use crate::load::endpoint::Endpoint;
use crate::load::preflight::{Needs, Preflight};
use crate::load::target::TargetSpec;
use crate::load::transport::Transport;

impl TargetSpec {
    /// What the given flags make of `transport`, before any preflight.
    pub fn draft_for_test(flags: &str, transport: impl Transport + 'static) -> Endpoint {
        crate::app::cli::Settings::from_line(flags).target.spec().unwrap().draft(Arc::new(transport), None)
    }

    /// The same after the preflight.
    pub async fn connect_for_test(
        flags: &str,
        transport: impl Transport + 'static,
        needs: Needs,
        clock: Clock,
    ) -> Result<Endpoint> {
        let target = crate::app::cli::Settings::from_line(flags).target;
        Preflight {
            needs,
            api_is_fixed: target.api.is_some(),
            wait: target.wait.unwrap_or_default(),
            process: None,
            clock,
        }
        .run(Self::draft_for_test(flags, transport))
        .await
    }
}

impl Session {
    /// Runs the sweep that `flags` describe against `transport`, on the simulated clock and without a preflight.
    pub async fn simulate(flags: &str, transport: impl Transport + 'static) -> Run {
        let mut session = Self::simulated(flags, transport);
        session.measure_planned().await.unwrap();
        session.run
    }

    /// The same, planned but not yet measured.
    pub fn simulated(flags: &str, transport: impl Transport + 'static) -> Self {
        let mut draft = crate::app::planner::DraftPlan::from_line(flags);
        draft.fill_defaults(&[]);
        let mut session = Self::new(draft.plan(), None, Clock::simulated(), CancellationToken::new());
        session.datasets = draft.datasets;
        session.add_target(TargetSpec::draft_for_test(flags, transport));
        session
    }
}
