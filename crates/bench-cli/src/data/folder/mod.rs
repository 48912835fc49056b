//! The run folder on disk. `docs/run-folder.md` describes its format.

mod lines;
mod names;
mod observed;
mod read;
mod totals;
mod write;

pub use observed::ObservedRun;
pub use read::{SavedRun, holds_a_run};
pub use write::{Documents, Folder};
