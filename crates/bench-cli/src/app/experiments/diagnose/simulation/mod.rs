//! The production `diagnose`, driver and preflight against seeded simulated servers.

mod case;
mod engine;
mod profile;
mod table;
mod tests;
mod wire;

pub use case::on_a_paused_clock;
pub use profile::{Defect, Profile};
pub use wire::Server;
