//! What a run's records say about the server, or about llmbench.
//!
//! A finding is one file in `rules` and one line in its `mod.rs`. A rule takes measurements from `signals`, tests them
//! with `effects`, rules out its rivals by name, and has the model play the cure in `remedy`. `symptoms` needs no
//! theory, and whichever of them no finding accounts for is reported as `unexplained`.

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
