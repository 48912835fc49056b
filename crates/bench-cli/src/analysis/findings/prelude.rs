//! All that a rule can use.

pub use std::collections::{BTreeMap, HashMap};

pub use itertools::{Itertools, iproduct};
pub use serde_json::{Value, json};

pub(super) use super::scope::{Harm::*, Judge::*, RULES, rule};

pub use super::signals::{
    backlog::*, clumps::*, failures::*, groups::*, injection::Injection, occupancy::*, pauses::*, repeats::*,
    serial::*, speed::*, stream::*,
};
pub use super::{Rule, Scope, effects::*, picks::*, records::*, remedy::*, rules::*};
pub(crate) use crate::analysis::finding::{Absent, Finding, Outcome, Severity, pass, require, unknown};
pub use crate::analysis::{run::Run, stats::*};
pub use crate::data::experiment::Experiment::{self, *};
pub use crate::data::plan::{Mode, Pattern, TokenSource};
pub use crate::data::record::{FaultKind, Record, Reuse};
pub use crate::data::server_notes::Software::{self, *};
pub use crate::data::{metric::*, text::*, timeline::ServerSample, units::*, what_if::Change};
