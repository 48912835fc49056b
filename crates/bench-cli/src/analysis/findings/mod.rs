//! What a run's records say about the server, or about llmbench.
//!
//! A finding is one file in `rules` and one line in its `mod.rs`. Its `rule!` says what it looks at, which experiments
//! provoke it and what it harms, and it ends with a `Finding`, `pass!` or `unknown!`. `prelude` brings the rest: `picks` on
//! lists, small questions in `records`, measurements in `signals`, tests on times in `effects`, and in `remedy` the
//! model's play of a cure. `fixtures` has runs for its tests. Any of the `symptoms` without a finding is `unexplained`.

mod checklist;
pub mod effects;
#[cfg(test)]
pub mod fixtures;
mod judge;
mod picks;
mod prelude;
mod reach;
pub mod records;
mod remedy;
pub mod rules;
mod scope;
pub mod signals;
mod symptoms;

pub use super::finding::{Absent, Finding, Severity};
pub use {checklist::*, reach::DiagnosisReach, scope::Rule, scope::Scope};
