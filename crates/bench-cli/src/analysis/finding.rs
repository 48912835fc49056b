//! What a rule answers.

use itertools::Itertools;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use crate::analysis::stats::Step;

/// Something abnormal in a run.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Finding {
    /// The finding's fixed name, such as `queueing`.
    pub code: &'static str,
    /// How much it matters.
    pub severity: Severity,
    /// What was seen, with numbers, and its likely cause.
    pub message: String,
    /// The numbers behind the message, as an object whose keys depend on the code.
    pub evidence: Value,
    /// What to try next.
    pub advice: String,
    /// The steps that show it.
    pub steps: Vec<usize>,
    /// The share of some figure that the fault takes. Findings are ordered by it.
    #[serde(skip)]
    pub cost: Option<f64>,
}

impl Finding {
    /// A warning, which gets its code from its rule.
    pub fn new(message: String, advice: impl Into<String>, evidence: Value, steps: &[&Step]) -> Self {
        let steps = steps.iter().map(|step| step.summary.step).sorted().dedup().collect();
        Self {
            code: "",
            severity: Severity::Warning,
            message,
            evidence,
            advice: advice.into(),
            steps,
            cost: None,
        }
    }

    pub fn into_error(self) -> Self {
        Self { severity: Severity::Error, ..self }
    }

    pub fn into_note(self) -> Self {
        Self { severity: Severity::Info, ..self }
    }

    pub fn only_a_note_if(self, is_harmless: bool) -> Self {
        if is_harmless { self.into_note() } else { self }
    }

    pub fn costing(mut self, share: f64, of: &str) -> Self {
        let share = if share.is_finite() { share.clamp(0.0, 1.0) } else { 0.0 };
        let percent = if 100.0 * share < 1.0 { "under 1".into() } else { format!("{:.0}", 100.0 * share) };
        self.message += &format!(" Cost: {percent}% of {of}.");
        self.evidence["cost"] = json!({"share": share, "of": of});
        Self { cost: Some(share), ..self }
    }

    pub fn is_in_any_of(&self, steps: &[usize]) -> bool {
        self.steps.iter().any(|step| steps.contains(step))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Info,
    Warning,
    Error,
}

impl Severity {
    pub fn name(self) -> &'static str {
        ["info", "warning", "error"][self as usize]
    }
}

/// What a rule makes of one target's steps.
pub type Outcome = Result<Finding, Absent>;

#[derive(Clone, Debug, PartialEq)]
pub enum Absent {
    /// The fault was provoked, and this was seen in its place.
    Passed(String),
    /// Why the records cannot tell. Any text becomes this by `?` or `into`.
    Unknown(String),
    /// These steps show the fault, but the load generator's lag could explain it.
    Lagged(Vec<usize>),
}

impl<Reason: Into<String>> From<Reason> for Absent {
    fn from(reason: Reason) -> Self {
        Self::Unknown(reason.into())
    }
}

/// Ends a rule: the fault was provoked, and this was seen in its place.
macro_rules! pass {
    ($($seen:tt)+) => { return Err(Absent::Passed(format!($($seen)+))) };
}

/// Ends a rule: the records cannot tell, for that reason.
macro_rules! unknown {
    ($($reason:tt)+) => { return Err(Absent::Unknown(format!($($reason)+))) };
}

/// The same, unless this holds.
macro_rules! require {
    ($holds:expr, $($reason:tt)+) => { let true = ($holds) else { unknown!($($reason)+) }; };
}

pub(crate) use {pass, require, unknown};
