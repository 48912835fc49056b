//! Applies the rules to a run.

use super::{prelude::*, scope::Harm, symptoms::unexplained};

/// For each target, the outcome of each rule that applies to the run.
pub(super) fn outcomes(run: &Run) -> impl Iterator<Item = (&'static Rule, Outcome)> {
    let all = run.outcomes.get_or_init(|| judged(run)).iter();
    all.filter_map(|(code, outcome)| Some((RULES.iter().find(|rule| rule.code == *code)?, outcome.clone())))
}

fn judged(run: &Run) -> Vec<(&'static str, Outcome)> {
    let (plan, scopes) = (run.plan(), Scope::each(run).collect_vec());
    let applies = |rule: &&Rule| {
        let needs_asking = plan.is_diagnosis() && !rule.experiments.is_empty() && !rule.is_always_judged;
        (!needs_asking || rule.is_among(&plan.checks))
            && (plan.partial_shards().is_none() || !matches!(rule.judge, EachLoad(_)))
            // A model has no fault but too little speed.
            && (run.header.prediction.is_none() || rule.code == overloaded::RULE.code)
    };
    let of_rule = |rule @ &Rule { code, .. }: &'static Rule| match rule.judge {
        WholeRun(judge) => judge(run).into_iter().map(|one| (code, Ok(Finding { code, ..one }))).collect(),
        _ => scopes.iter().map(|scope| (code, scope.outcome(rule))).collect_vec(),
    };
    Rule::all().filter(applies).flat_map(of_rule).collect()
}

impl Run {
    /// What casts doubt on the figures comes first, and then the gravest and costliest.
    pub fn findings(&self) -> Vec<Finding> {
        let (mut found, mut lagged) = (Vec::new(), Vec::new());
        for (rule, outcome) in outcomes(self) {
            match outcome {
                Ok(finding) => found.push((rule.harms, finding)),
                Err(Absent::Lagged(steps)) => lagged.extend(steps),
                Err(_) => {}
            }
        }
        // Most steps of a diagnosis are too brief to be punctual, so lag is news only where it hid a fault.
        found.retain(|(_, finding)| {
            let is_lag = finding.code == client_limited::RULE.code && self.plan().is_diagnosis();
            !is_lag || (finding.is_in_any_of(&lagged) && !std::mem::take(&mut lagged).is_empty())
        });
        found.extend(unexplained(self, &found).into_iter().map(|finding| (&[][..], finding)));
        let rank = |(harms, one): &(&[Harm], Finding)| (harms.contains(&Figures), one.severity, one.cost);
        found.sort_by(|a, b| rank(b).partial_cmp(&rank(a)).unwrap_or(std::cmp::Ordering::Equal));
        for (_, finding) in &mut found {
            if let Some(metrics) = finding.steps.iter().rev().find_map(|step| self.steps.get(*step)?.server) {
                finding.evidence["server_metrics"] = json!(metrics);
            }
        }
        found.into_iter().map(|(_, finding)| finding).collect()
    }
}
