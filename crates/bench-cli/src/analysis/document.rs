//! The content of `run.json`: a run's header, with all that is computed from its records.

use serde::Serialize;

use super::compare::{Comparison, Terms};
use super::findings::{ChecklistItem, Finding, checklist};
use super::penalty::{StreamingPenalty, streaming_penalties};
use super::run::Run;
use super::stats::StepSummary;
use crate::data::header::Header;

#[derive(Serialize)]
pub struct RunDocument<'a> {
    #[serde(flatten)]
    header: &'a Header,
    steps: Vec<&'a StepSummary>,
    streaming_penalties: Vec<StreamingPenalty>,
    findings: Vec<Finding>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    checklist: Vec<ChecklistItem>,
    #[serde(skip_serializing_if = "Option::is_none")]
    comparison: Option<Comparison<'a>>,
}

impl<'a> RunDocument<'a> {
    /// `running` are the figures so far of a step that has not ended.
    pub fn new(run: &'a Run, running: Option<&'a StepSummary>) -> Self {
        Self {
            header: &run.header,
            steps: run.steps.iter().map(|step| &step.summary).chain(running).collect(),
            streaming_penalties: streaming_penalties(run),
            findings: run.findings(),
            checklist: checklist(run),
            comparison: Comparison::within(run, &Terms::of(run)),
        }
    }
}
