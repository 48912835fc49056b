//! What a run's records say about the server, or about llmbench.
//!
//! A finding is one file in `rules` and one line in its `mod.rs`. Its `Rule` says what it looks at, which experiments
//! provoke it and what it harms. `records` has the small questions that most rules ask, and `fixtures` the runs for
//! their tests. A rule about times may also take measurements from `signals`, test them with `effects`, rule out its
//! rivals by name, and have the model play the cure in `remedy`. `symptoms` needs no theory, and whichever of them no
//! finding accounts for is reported as `unexplained`.

mod checklist;
pub mod effects;
#[cfg(test)]
pub mod fixtures;
mod judge;
mod prelude;
mod reach;
pub mod records;
mod remedy;
pub mod rules;
mod scope;
pub mod signals;
mod symptoms;

pub use super::finding::{Absent, Finding, Severity};
pub use checklist::{CheckOutcome, ChecklistItem, checklist};
pub use reach::DiagnosisReach;
pub use scope::{Rule, Scope};
