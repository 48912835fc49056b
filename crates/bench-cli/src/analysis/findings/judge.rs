//! Applies the rules to a run.

use std::cell::RefCell;

use super::look_alikes;
use super::outcome::Outcome;
use super::registry::{Code, Finding, Rule};
use super::scope::Scope;
use super::unexplained;
use crate::analysis::run::Run;

/// The outcomes for one target. Each rule runs at most once, however many of its look-alikes ask.
struct Judge<'a> {
    scope: Scope<'a>,
    known: RefCell<Vec<(Code, Outcome)>>,
}

impl<'a> Judge<'a> {
    fn new(scope: Scope<'a>) -> Self {
        Self { scope, known: RefCell::default() }
    }

    fn outcome(&self, code: Code) -> Option<Outcome> {
        let (Rule::Load(rule) | Rule::Requests(rule)) = code.rule() else { return None };
        if let Some((_, outcome)) = self.known.borrow().iter().find(|(own, _)| *own == code) {
            return Some(outcome.clone());
        }
        let shows = |other| matches!(self.outcome(other), Some(Outcome::Found(_) | Outcome::Lagged(_)));
        let outcome = look_alikes::settle(code, rule(&self.scope), shows);
        let outcome = look_alikes::beyond_noise(code, outcome, &self.scope);
        self.known.borrow_mut().push((code, outcome.clone()));
        Some(outcome)
    }
}

/// Whether the run's first target has the fault.
pub fn is_found(run: &Run, code: Code) -> bool {
    matches!(
        Scope::each(run).next().and_then(|scope| Judge::new(scope).outcome(code)),
        Some(Outcome::Found(_))
    )
}

/// For each target, the outcome of each rule that applies to the run.
pub(super) fn outcomes(run: &Run) -> Vec<(Code, Outcome)> {
    let (plan, judges) = (run.plan(), Scope::each(run).map(Judge::new).collect::<Vec<_>>());
    let applies = |code: &&Code| {
        (!plan.is_diagnosis() || code.is_among(&plan.checks) || code.is_never_left_out())
            && (plan.partial_shards().is_none() || matches!(code.rule(), Rule::Requests(_)))
    };
    let of_code = |&code| judges.iter().filter_map(move |judge| Some((code, judge.outcome(code)?)));
    Code::ALL.iter().filter(applies).flat_map(of_code).collect()
}

impl Run {
    /// What casts doubt on the figures comes first, and then the gravest and costliest.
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
        let left_over = unexplained::left_over(self, &findings);
        findings.extend(left_over.into_iter().map(|details| Code::Unexplained.with(details)));
        for finding in &mut findings {
            let metrics = finding.steps.iter().rev().find_map(|step| self.steps.get(*step)?.summary.server);
            if let Some((evidence, metrics)) = finding.evidence.as_object_mut().zip(metrics) {
                evidence.insert("server_metrics".into(), serde_json::json!(metrics));
            }
        }
        let rank = |finding: &Finding| (finding.code.doubts_the_figures(), finding.severity);
        findings.sort_by(|a, b| rank(b).cmp(&rank(a)).then(b.cost().total_cmp(&a.cost())));
        findings
    }
}
