//! Tests of several layers together, against scripted servers on a simulated clock.

mod agents;
mod compare;
mod detect;
mod driver;
mod figures;
mod files;
mod history;
mod model;
mod preflight;
mod shapes;
mod shards;
mod simulated;
mod tasks;
mod tools;
mod users;
mod verdicts;
mod vllm_client;
mod what_ifs;

use std::sync::Arc;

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
