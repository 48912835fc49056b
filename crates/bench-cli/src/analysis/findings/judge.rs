//! Applies the rules to a run.

use super::look_alikes;
use super::outcome::Outcome;
use super::registry::{Code, Finding, Rule};
use super::scope::Scope;
use crate::analysis::run::Run;

/// What the rule of `code` makes of one target, once its look-alikes are settled.
fn outcome(code: Code, scope: &Scope) -> Option<Outcome> {
    let (Rule::Load(rule) | Rule::Requests(rule)) = code.rule() else { return None };
    let shows = |other| matches!(outcome(other, scope), Some(Outcome::Found(_) | Outcome::Lagged(_)));
    Some(look_alikes::settle(code, rule(scope), shows))
}

/// Whether the run's first target has the fault.
pub fn is_found(run: &Run, code: Code) -> bool {
    matches!(Scope::each(run).next().and_then(|scope| outcome(code, &scope)), Some(Outcome::Found(_)))
}

/// For each target, the outcome of each rule that applies to the run.
pub(super) fn outcomes(run: &Run) -> Vec<(Code, Outcome)> {
    let (plan, scopes) = (run.plan(), Scope::each(run).collect::<Vec<_>>());
    let applies = |code: &&Code| {
        (!plan.is_diagnosis() || code.is_among(&plan.checks))
            && (plan.partial_shards().is_none() || matches!(code.rule(), Rule::Requests(_)))
    };
    let of_code = |&code| scopes.iter().filter_map(move |scope| Some((code, outcome(code, scope)?)));
    Code::ALL.iter().filter(applies).flat_map(of_code).collect()
}

impl Run {
    pub fn findings(&self) -> Vec<Finding> {
        let outcomes = outcomes(self);
        let mut findings = Vec::new();
        for &code in Code::ALL {
            let mut found = match code.rule() {
                Rule::Run(rule) => rule(self),
                _ => outcomes
                    .iter()
                    .filter(|(own, _)| *own == code)
                    .filter_map(|(_, outcome)| outcome.clone().details())
                    .collect(),
            };
            // Most steps of a diagnosis are too brief to be punctual to 5%, and nobody reads their figures.
            if code == Code::ClientLimited && self.plan().is_diagnosis() {
                let hid_a_fault = |step| {
                    outcomes.iter().any(
                        |(_, outcome)| matches!(outcome, Outcome::Lagged(steps) if steps.contains(&step)),
                    )
                };
                found.retain(|lag| lag.steps.iter().copied().any(hid_a_fault));
                found.truncate(1);
            }
            findings.extend(found.into_iter().map(|details| code.with(details)));
        }
        // A model has no fault but too little speed.
        findings.retain(|finding| self.header.prediction.is_none() || finding.code == Code::Overloaded);
        look_alikes::drop_repeats(&mut findings);
        for finding in &mut findings {
            // The server's own metrics decide nothing; they are there for the reader.
            let metrics = finding.steps.iter().rev().find_map(|step| self.steps.get(*step)?.summary.server);
            if let Some((evidence, metrics)) = finding.evidence.as_object_mut().zip(metrics) {
                evidence.insert("server_metrics".into(), serde_json::json!(metrics));
            }
        }
        findings
    }
}
