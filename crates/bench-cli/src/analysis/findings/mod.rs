//! What a run's records say about the server, or about llmbench. A finding is one file: rule, wording, tests.

mod abandoned_work;
pub mod buffered_stream;
mod checklist;
mod client_limited;
pub mod climb;
pub mod delayed_ack;
pub mod drift;
#[cfg(test)]
mod fixtures;
mod knee;
mod overloaded;
mod poor_overlap;
pub mod prefill_stall;
mod prefix_cache_hit;
mod prefix_cache_miss;
pub mod queueing;
mod scope;
pub mod serial;
mod short_output;
mod slot_pollution;
mod streaming_penalty;
mod truncated_prompt;
mod unequal_output;

use serde::Serialize;

use crate::analysis::run::Run;
pub use checklist::{Check, Outcome, checklist};
pub use scope::{Experiment, Scope, first_output_ms, last_output_ms};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub code: &'static str,
    pub severity: Severity,
    /// What was seen, with numbers, and its likely cause.
    pub message: String,
    pub evidence: serde_json::Value,
    /// What to try next.
    pub advice: String,
    /// The steps that show it.
    pub steps: Vec<usize>,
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
pub enum Verdict {
    Found(Finding),
    /// What was seen in place of the illness.
    Passed(String),
    /// Why the records cannot tell.
    Unknown(String),
    /// These steps show the illness, but llmbench's own lateness could explain it.
    Voided(Vec<usize>),
}

impl Verdict {
    fn unknown(reason: &str) -> Self {
        Self::Unknown(reason.to_owned())
    }

    fn found_unless(is_voided: bool, finding: Finding) -> Self {
        if is_voided { Self::Voided(finding.steps) } else { Self::Found(finding) }
    }

    pub fn finding(self) -> Option<Finding> {
        if let Self::Found(finding) = self { Some(finding) } else { None }
    }
}

type Rule = fn(&Scope) -> Verdict;

/// The illnesses of a server that `diagnose` has an experiment for, in the order of its checklist.
pub const DIAGNOSED: [(&str, Rule); 12] = [
    ("slot-pollution", slot_pollution::judge),
    ("drift", drift::judge),
    ("buffered-stream", buffered_stream::judge),
    ("short-output", short_output::judge),
    ("delayed-ack", delayed_ack::judge),
    ("prefix-cache-miss", prefix_cache_miss::judge),
    ("prefix-cache-hit", prefix_cache_hit::judge),
    ("queueing", queueing::judge),
    ("streaming-penalty", streaming_penalty::judge),
    ("prefill-stall", prefill_stall::judge),
    ("abandoned-work", abandoned_work::judge),
    ("truncated-prompt", truncated_prompt::judge),
];

/// What single requests show. The other rules need the whole load, which one shard has not seen.
const WITHIN_A_SHARD: [&str; 4] = ["buffered-stream", "short-output", "prefix-cache-hit", "truncated-prompt"];

/// The verdict on one code for the first target.
pub fn verdict(run: &Run, code: &str) -> Option<Verdict> {
    let (_, rule) = DIAGNOSED.iter().find(|(known, _)| *known == code)?;
    Some(rule(&Scope::each(run).next()?))
}

fn verdicts(run: &Run) -> Vec<(&'static str, Verdict)> {
    let checks = &run.plan().checks;
    let is_wanted = |code: &str| {
        (checks.is_empty() || checks.iter().any(|check| check == code))
            && (run.plan().partial_shards().is_none() || WITHIN_A_SHARD.contains(&code))
    };
    let rules = [("overloaded", overloaded::judge as Rule)].into_iter().chain(DIAGNOSED);
    let scopes: Vec<Scope> = Scope::each(run).collect();
    rules
        .filter(|(code, _)| is_wanted(code))
        .flat_map(|(code, rule)| scopes.iter().map(move |scope| (code, rule(scope))))
        .collect()
}

pub fn judge(run: &Run) -> Vec<Finding> {
    let verdicts = verdicts(run);
    let mut findings = client_limited::find(run);
    // Most steps of a diagnosis are too brief to be punctual to 5%, and nobody reads their figures.
    if run.plan().is_diagnosis() {
        findings.retain(|late| {
            let voids = |steps: &[usize]| late.steps.iter().any(|step| steps.contains(step));
            verdicts.iter().any(|(_, verdict)| matches!(verdict, Verdict::Voided(steps) if voids(steps)))
        });
        findings.truncate(1);
    }
    findings.extend(poor_overlap::find(run));
    findings.extend(verdicts.into_iter().filter_map(|(_, verdict)| verdict.finding()));
    if let Some(unequal) = unequal_output::find(run) {
        // That the shorter side is short says nothing new.
        findings.retain(|finding| {
            finding.code != "short-output" || !finding.steps.iter().all(|step| unequal.steps.contains(step))
        });
        findings.push(unequal);
    }
    for finding in &mut findings {
        // The server's own metrics decide nothing; they are there for the reader.
        let metrics = finding.steps.iter().rev().find_map(|step| run.steps.get(*step)?.summary.server);
        if let Some((evidence, metrics)) = finding.evidence.as_object_mut().zip(metrics) {
            evidence.insert("server_metrics".into(), serde_json::json!(metrics));
        }
    }
    findings
}
