//! The run folder on disk. `docs/run-folder.md` describes its format.

mod lines;
mod names;
mod read;
mod totals;
mod write;

pub use read::{SavedRun, holds_a_run};
pub use write::{Documents, Folder};
