//! What a run's records say about the server, or about llmbench.
//!
//! A finding is one file in `rules` and one line in `registry`. Rules share `signals` and never call each other:
//! `look_alikes` settles which of two similar findings stands.

mod checklist;
#[cfg(test)]
mod fixtures;
mod judge;
mod look_alikes;
mod outcome;
mod registry;
pub mod rules;
mod scope;
pub mod signals;

pub use checklist::{CheckOutcome, ChecklistItem, checklist};
pub use judge::is_found;
pub use outcome::Severity;
pub use registry::{Code, Finding};
pub use scope::{Scope, first_output_ms, last_output_ms};
