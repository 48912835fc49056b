//! All that a rule can use.

pub use std::collections::{BTreeMap, HashMap};

pub use itertools::{Itertools, iproduct};
pub use serde_json::{Value, json};

pub(super) use super::scope::{Harm::*, Judge::*, RULES, rule};
pub use super::scope::{Rule, Scope};
pub use super::signals::{
    backlog::*, clumps::*, failures::*, groups::*, injection::Injection, occupancy::*, pauses::*, repeats::*,
    serial::*, speed::*, stream::*,
};
pub use super::{effects::*, picks::*, records::*, remedy::*, rules::*};
pub(crate) use crate::analysis::finding::{Absent, Finding, Outcome, Severity, pass, require, unknown};
pub use crate::analysis::run::Run;
pub use crate::analysis::stats::*;
pub use crate::data::experiment::Experiment::{self, *};
pub use crate::data::plan::{Mode, Pattern, TokenSource};
pub use crate::data::record::{FaultKind, Record, Reuse};
pub use crate::data::server_notes::Software::{self, *};
pub use crate::data::text::{excerpt, figure, milliseconds, roughly};
pub use crate::data::units::{Lengths, Micros, SECOND, to_ms, to_seconds};
pub use crate::data::{metric::Metric, metric::Statistic, timeline::ServerSample, what_if::Change};
