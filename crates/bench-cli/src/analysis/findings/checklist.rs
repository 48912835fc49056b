//! The end of a diagnosis: for each fault, whether it was found, ruled out or left open.

use schemars::JsonSchema;
use serde::Serialize;

use super::judge::outcomes;
use super::prelude::*;
use super::rules::rate_limited;
use super::signals::failures::Failures;

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct ChecklistItem {
    /// The finding that was tested for.
    pub code: &'static str,
    /// Whether the fault was found, was provoked and did not appear, or could not be told.
    pub outcome: CheckOutcome,
    /// What was seen, in words.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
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
    let check = |(rule, outcome): (&Rule, Outcome)| {
        let (code, open) = (rule.code, |reason: &str| (CheckOutcome::CouldNotTell, reason.to_owned()));
        let (outcome, detail) = match outcome {
            Ok(finding) => {
                let seen = finding.message.split(". ").next().unwrap_or_default();
                (CheckOutcome::Found, seen.trim_end_matches('.').to_owned())
            }
            _ if rule.is_among(&plan.out_of_time) => {
                open(&format!("the time ran out; `--only {code}` gives it all the time"))
            }
            _ if rule.is_among(&plan.left_out) => open("its experiment is beyond what --gentle sends"),
            Err(Absent::Passed(_)) if mostly_failed(run, rule) => {
                open("most requests of its experiment failed")
            }
            Err(Absent::Passed(seen)) => (CheckOutcome::Passed, seen),
            Err(Absent::Unknown(reason)) => open(&reason),
            Err(Absent::Lagged(_)) => open("llmbench itself ran late enough to explain what it saw"),
        };
        ChecklistItem { code, outcome, detail }
    };
    let all = plan.is_diagnosis().then(|| outcomes(run)).into_iter().flatten();
    all.filter(|(rule, _)| rule.is_among(&plan.checks)).map(check).collect()
}

fn mostly_failed(run: &Run, rule: &Rule) -> bool {
    let experiment = rule.experiments.first().filter(|_| rule.code != rate_limited::RULE.code);
    Scope::each(run).zip(experiment).any(|(scope, experiment)| {
        let (failures, steps) = (Failures::new(&scope), scope.of(&[*experiment]));
        let failed: u64 = steps.iter().flat_map(|step| failures.of(step).into_values()).sum();
        2 * failed > steps.iter().map(|step| step.summary.requests.sent).sum()
    })
}
