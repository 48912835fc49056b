//! The end of a diagnosis: for each fault, whether it was found, ruled out or left open.

use schemars::JsonSchema;
use serde::Serialize;

use super::{Absent::*, judge::outcomes, prelude::*};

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
    let (plan, open) = (run.plan(), |reason: &str| (CheckOutcome::CouldNotTell, reason.to_owned()));
    let check = |(rule, outcome): (&Rule, Outcome)| {
        let out_of_time = format!("the time ran out; `--only {}` gives it all the time", rule.code);
        let (outcome, detail) = match outcome {
            Ok(one) => (CheckOutcome::Found, first_sentence(&one.message).into()),
            _ if rule.is_among(&plan.out_of_time) => open(&out_of_time),
            _ if rule.is_among(&plan.left_out) => open("its experiment is beyond what --gentle sends"),
            Err(Passed(_)) if mostly_failed(run, rule) => open("most requests of its experiment failed"),
            Err(Passed(seen)) => (CheckOutcome::Passed, seen),
            Err(Unknown(reason)) => open(&reason),
            Err(Lagged(_)) => open("llmbench itself ran late enough to explain what it saw"),
        };
        ChecklistItem { code: rule.code, outcome, detail }
    };
    let all = plan.is_diagnosis().then(|| outcomes(run)).into_iter().flatten();
    all.filter(|(rule, _)| rule.is_among(&plan.checks)).map(check).collect()
}

fn first_sentence(text: &str) -> &str {
    text.split_once(". ").map_or(text, |(first, _)| first).trim_end_matches('.')
}

fn mostly_failed(run: &Run, rule: &Rule) -> bool {
    let experiment = rule.experiments.first().filter(|_| rule.code != rate_limited::RULE.code);
    Scope::each(run).zip(experiment).any(|(scope, experiment)| {
        let steps = scope.of(&[*experiment]);
        let failed: u64 = failures(&scope, &steps).iter().flat_map(|(_, kinds)| kinds.values()).sum();
        2 * failed > sent(&steps)
    })
}
