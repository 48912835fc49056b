//! A series of builds, and where it changed. `docs/comparing.md` gives the method and its error rates.

mod baselines;
mod builds;
mod levels;

pub use baselines::drop_outdated;
pub use builds::{Build, History, LevelChange, Series};
