//! Keeps a gate from taking an old change among its baselines for noise.

use super::builds::{Build, History};
use crate::analysis::compare::Named;
use crate::data::gate::GatePlan;

/// Two that differ cannot tell a change from noise.
const FEWEST_BASELINES: usize = 3;

/// Leaves only the baselines since the last change of a gated figure, and says so if there was one.
pub fn drop_outdated(baselines: &mut Vec<Named>, gate: &GatePlan) -> Option<String> {
    let mut by_date = Some(baselines.clone()).filter(|all| all.len() >= FEWEST_BASELINES)?;
    by_date.sort_by_key(|named| named.run.header.origin_unix_us);
    let history = History::of(
        by_date.iter().map(|named| Build::of(named.name, named.run, gate)).collect(),
        &gate.allow,
    );
    // The newest baseline alone may be an accident, against which a regression would pass.
    let last = history.changes.iter().rfind(|change| change.build + 1 < by_date.len())?;
    *baselines = by_date.split_off(last.build);
    Some(format!(
        "The baselines before {} are left out ({} of {}): {} at {} changed there, as `llmbench history` shows.",
        last.run,
        last.build,
        history.builds.len(),
        last.metric,
        last.point
    ))
}
