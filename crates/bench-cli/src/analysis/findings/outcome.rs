//! What a rule answers.

use serde::Serialize;

/// A finding without its code, which the registry adds.
#[derive(Clone, Debug, PartialEq)]
pub struct Details {
    pub severity: Severity,
    /// What was seen, with numbers, and its likely cause.
    pub message: String,
    pub evidence: serde_json::Value,
    /// What to try next.
    pub advice: String,
    /// The steps that show it.
    pub steps: Vec<usize>,
}

impl Details {
    /// States what the fault costs the user, as a share of a figure. Findings are ordered by it.
    pub fn costing(mut self, share: f64, of: &str) -> Self {
        let share = if share.is_finite() { share.clamp(0.0, 1.0) } else { 0.0 };
        let percent = if share < 0.01 { "under 1".into() } else { format!("{:.0}", 100.0 * share) };
        self.message += &format!(" Cost: {percent}% of {of}.");
        if let Some(evidence) = self.evidence.as_object_mut() {
            evidence.insert("cost".into(), serde_json::json!({"share": share, "of": of}));
        }
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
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
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Found(Details),
    /// Found, unless one of its look-alikes is: the evidence alone cannot tell them apart.
    Likely(Details),
    /// What was seen in place of the fault.
    Passed(String),
    /// Why the records cannot tell.
    Unknown(String),
    /// These steps show the fault, but the load generator's lag could explain it.
    Lagged(Vec<usize>),
}

impl Outcome {
    pub fn unknown(reason: &str) -> Self {
        Self::Unknown(reason.to_owned())
    }

    pub fn found_unless(lag_explains_it: bool, details: Details) -> Self {
        if lag_explains_it { Self::Lagged(details.steps) } else { Self::Found(details) }
    }

    pub fn only_likely_if(self, is_ambiguous: bool) -> Self {
        match self {
            Self::Found(details) if is_ambiguous => Self::Likely(details),
            other => other,
        }
    }

    pub fn details(self) -> Option<Details> {
        if let Self::Found(details) | Self::Likely(details) = self { Some(details) } else { None }
    }
}
