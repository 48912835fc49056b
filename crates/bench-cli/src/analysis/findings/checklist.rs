//! The end of a diagnosis: for each fault, whether it was found, ruled out or left open.

use serde::Serialize;

use super::judge::outcomes;
use super::outcome::Outcome;
use super::registry::Code;
use super::scope::Scope;
use super::signals::failures::Failures;
use crate::analysis::run::Run;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ChecklistItem {
    pub code: Code,
    pub outcome: CheckOutcome,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckOutcome {
    Passed,
    Found,
    CouldNotTell,
}

impl CheckOutcome {
    pub fn name(self) -> &'static str {
        ["passed", "found", "could not tell"][self as usize]
    }
}

/// Empty unless the run is a diagnosis.
pub fn checklist(run: &Run) -> Vec<ChecklistItem> {
    let plan = run.plan();
    if !plan.is_diagnosis() {
        return Vec::new();
    }
    let check = |(code, outcome): (Code, Outcome)| {
        let (outcome, detail) = match outcome {
            Outcome::Found(finding) | Outcome::Likely(finding) => {
                let seen = finding.message.split_inclusive(". ").next().unwrap_or_default();
                (CheckOutcome::Found, seen.trim_end_matches([' ', '.']).to_owned())
            }
            _ if code.is_among(&plan.out_of_time) => (
                CheckOutcome::CouldNotTell,
                format!("the time ran out; `--only {code}` gives it all the time"),
            ),
            _ if code.is_among(&plan.left_out) => {
                (CheckOutcome::CouldNotTell, "its experiment is beyond what --gentle sends".into())
            }
            Outcome::Passed(_) if code != Code::RateLimited && mostly_failed(run, code) => {
                (CheckOutcome::CouldNotTell, "most requests of its experiment failed".into())
            }
            Outcome::Passed(seen) => (CheckOutcome::Passed, seen),
            Outcome::Unknown(reason) => (CheckOutcome::CouldNotTell, reason),
            Outcome::Lagged(_) => {
                (CheckOutcome::CouldNotTell, "llmbench itself ran late enough to explain what it saw".into())
            }
        };
        ChecklistItem { code, outcome, detail }
    };
    outcomes(run).into_iter().filter(|(code, _)| code.is_among(&plan.checks)).map(check).collect()
}

fn mostly_failed(run: &Run, code: Code) -> bool {
    Scope::each(run).zip(code.experiment()).any(|(scope, experiment)| {
        let (failures, steps) = (Failures::new(&scope), scope.of(experiment));
        let failed: u64 = steps.iter().flat_map(|step| failures.of(step).into_values()).sum();
        2 * failed > steps.iter().map(|step| step.summary.requests.sent).sum()
    })
}
