//! The end of a diagnosis: for each illness, whether it was found, ruled out or left open.

use serde::Serialize;

use super::Verdict;
use crate::analysis::run::Run;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Check {
    pub code: &'static str,
    pub outcome: Outcome,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Passed,
    Found,
    CouldNotTell,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        ["passed", "found", "could not tell"][self as usize]
    }
}

/// Empty unless the run is a diagnosis.
pub fn checklist(run: &Run) -> Vec<Check> {
    let plan = run.plan();
    if !plan.is_diagnosis() {
        return Vec::new();
    }
    let check = |(code, verdict): (&'static str, Verdict)| {
        let (outcome, detail) = match verdict {
            Verdict::Found(finding) => {
                let seen = finding.message.split_inclusive(". ").next().unwrap_or_default();
                (Outcome::Found, seen.trim_end_matches([' ', '.']).to_owned())
            }
            _ if plan.out_of_time.iter().any(|skipped| skipped == code) => {
                (Outcome::CouldNotTell, format!("the time ran out; `--only {code}` gives it all the time"))
            }
            Verdict::Passed(seen) => (Outcome::Passed, seen),
            Verdict::Unknown(reason) => (Outcome::CouldNotTell, reason),
            Verdict::Voided(_) => {
                (Outcome::CouldNotTell, "llmbench itself ran late enough to explain what it saw".into())
            }
        };
        Check { code, outcome, detail }
    };
    super::verdicts(run).into_iter().map(check).collect()
}
