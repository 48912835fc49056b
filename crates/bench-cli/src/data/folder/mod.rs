//! The run folder on disk. `docs/run-folder.md` describes its format.

mod read;
mod write;

pub use read::{holds_a_run, read};
pub use write::Folder;

const RUN: &str = "run.json";
const REQUESTS: &str = "requests.jsonl";
const REPORT: &str = "report.html";
const TIMELINE: &str = "timeline.jsonl";
