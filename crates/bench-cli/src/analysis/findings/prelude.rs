//! What most rules need.

pub use itertools::Itertools;
pub use linkme::distributed_slice;
pub use serde_json::json;

pub use super::effects::{CLEAR, Effect, GROSS, HICCUP_MS, NOTABLE, NOTICEABLE_MS, QUICK, SLIGHT, Size};
pub use super::records::*;
pub use super::scope::{Harm::*, RULES, Rule, Scope};
pub use crate::analysis::finding::{Absent, Finding, Outcome, Severity, passed, require};
pub use crate::analysis::run::Run;
pub use crate::analysis::stats::{Step, mean, median, quantile};
pub use crate::data::experiment::Experiment::*;
pub use crate::data::record::Record;
pub use crate::data::server_notes::Software::*;
pub use crate::data::text::{figure, milliseconds};
pub use crate::data::units::{Micros, SECOND, to_ms, to_seconds};
