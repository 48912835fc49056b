//! The files of a run folder.

pub const RUN: &str = "run.json";
pub const REQUESTS: &str = "requests.jsonl";
pub const REPORT: &str = "report.html";
pub const TIMELINE: &str = "timeline.jsonl";
/// Takes the place of `REQUESTS` in a long prediction.
pub const PACKED_REQUESTS: &str = "requests.jsonl.gz";
/// What the model of an observed run is fitted to.
pub const SERVER: &str = "server.json";
