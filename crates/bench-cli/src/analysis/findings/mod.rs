//! What a run's records say about the server, or about llmbench.
//!
//! A finding is one file in `rules` and one line in `registry`. Rules share `signals` and never call each other:
//! `look_alikes` settles which of two similar findings stands. `symptoms` needs no theory, and whichever of them no
//! finding claims is reported as `unexplained`.

mod advice;
mod checklist;
#[cfg(test)]
pub mod fixtures;
mod judge;
mod look_alikes;
mod outcome;
mod reach;
mod registry;
pub mod rules;
mod scope;
pub mod signals;
mod symptoms;
mod unexplained;

pub use checklist::{CheckOutcome, ChecklistItem, checklist};
pub use judge::is_found;
pub use outcome::Severity;
pub use reach::Reach;
pub use registry::{Code, Finding};
pub use scope::{Scope, first_output_ms, is_swamped, last_output_ms};
