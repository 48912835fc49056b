//! Runs against a seeded simulated server, for the tests of the model and of what rests on it.

use tokio_util::sync::CancellationToken;

use super::simulator::{Profile, Server, on_a_paused_clock};
use crate::analysis::run::Run;
use crate::app::planner::DraftPlan;
use crate::app::session::Session;
use crate::load::clock::Clock;
use crate::load::target::TargetSpec;

/// After a real preflight, with the flags' steps planned.
pub async fn session(profile: &Profile, flags: &str) -> Session {
    let (mut draft, clock) =
        (DraftPlan::from_line(&format!("--url localhost:1 {flags}")), Clock::simulated());
    draft.fill_defaults(&[]);
    let endpoint = TargetSpec::connect_for_test(
        "--url localhost:1",
        Server::start(profile.clone()),
        draft.needs(0),
        clock,
    );
    let mut session = Session::new(draft.plan(), None, clock, CancellationToken::new());
    session.datasets = draft.datasets;
    session.add_target(endpoint.await.unwrap());
    session
}

pub fn sweep(profile: &Profile, flags: &str) -> Run {
    on_a_paused_clock(async {
        let mut session = session(profile, flags).await;
        session.measure_planned().await.unwrap();
        session.run
    })
}

pub fn plain() -> Profile {
    let (step_ms, prefill_ms, decode_ms) = (20.0, 0.2, 0.3);
    let quiet = Profile {
        jitter: 0.02,
        pause_every_ms: 1e9,
        tokens_a_step: 1,
        counts_all_as_cached: false,
        ..Profile::healthy(1)
    };
    Profile {
        step_ms,
        prefill_ms,
        decode_ms,
        attention_cells: 1e9,
        chunk: 512,
        slots: 256,
        context: 8192,
        ..quiet
    }
}
