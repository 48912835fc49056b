//! From records to answers: figures, SLOs, findings, comparisons and merges. It does no I/O.

pub mod compare;
pub mod difference;
pub mod document;
mod finding;
pub mod findings;
mod hang;
pub mod history;
mod imported;
pub mod incident;
mod judge;
pub mod merge;
pub mod model;
pub mod penalty;
pub mod point;
pub mod recent;
pub mod run;
pub mod sizing;
pub mod stats;
pub mod tuning;
pub mod what_if;
