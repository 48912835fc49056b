//! From what was asked for, as plain values, to the list of steps.

mod check;
mod defaults;
mod disk;
mod draft;
mod dry_run;
mod estimate;
mod fit;
mod spec;
#[cfg(test)]
mod tests;
mod timetable;

pub use check::check_slos;
pub use draft::DraftPlan;
pub use dry_run::{describe, describe_steps};
pub use estimate::ASSUMED;
pub use estimate::expected_requests;
pub use spec::ClassSpec;
pub use spec::{FileSpec, Modes, Recording, RunSpec, Start, SweepSpec};
