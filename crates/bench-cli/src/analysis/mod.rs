//! From records to answers: figures, SLOs, findings, comparisons and merges. It does no I/O.

pub mod compare;
pub mod difference;
pub mod findings;
pub mod merge;
pub mod run;
pub mod slo;
pub mod stats;
