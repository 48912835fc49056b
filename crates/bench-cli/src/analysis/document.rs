//! The content of `run.json`: a run's header, with all that is computed from its records.

use serde::Serialize;

use super::compare::{Comparison, Terms};
use super::findings::{ChecklistItem, Finding, Reach, checklist};
use super::penalty::{StreamingPenalty, streaming_penalties};
use super::run::Run;
use super::stats::StepSummary;
use crate::data::header::Header;
use crate::data::model::{Breakdown, Interference, ModelFigures, Ranges};
use crate::data::tuning::Setting;

#[derive(Serialize)]
pub struct RunDocument<'a> {
    #[serde(flatten)]
    header: &'a Header,
    predicted: bool,
    server_model: Option<&'a ModelFigures>,
    steps: Vec<StepDocument<'a>>,
    streaming_penalties: Vec<StreamingPenalty>,
    findings: Vec<Finding>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    checklist: Vec<ChecklistItem>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reach: Option<Reach>,
    #[serde(skip_serializing_if = "Option::is_none")]
    comparison: Option<Comparison<'a>>,
}

/// A step's own figures, with those that need the whole run.
#[derive(Serialize)]
struct StepDocument<'a> {
    #[serde(flatten)]
    summary: &'a StepSummary,
    breakdown_ms: Option<Breakdown>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cost_per_million_output_tokens: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    extrapolated: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    range: Option<Ranges>,
    #[serde(skip_serializing_if = "Option::is_none")]
    settings: Option<&'a Setting>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    interference: &'a [Interference],
}

impl<'a> StepDocument<'a> {
    fn new(run: &'a Run, summary: &'a StepSummary, place: usize) -> Self {
        let predicted = run.predicted(place);
        Self {
            summary,
            breakdown_ms: run.explanation().breakdowns.get(place).copied().flatten(),
            cost_per_million_output_tokens: run
                .steps
                .get(place)
                .and_then(|step| run.cost_per_million_output_tokens(step)),
            extrapolated: predicted.map(|step| !step.beyond.is_empty()),
            range: predicted.map(|step| step.range),
            settings: predicted.map(|step| &step.settings).filter(|settings| !settings.is_empty()),
            interference: run.explanation().interference.get(place).map_or(&[], Vec::as_slice),
        }
    }
}

impl<'a> RunDocument<'a> {
    /// `running` are the figures so far of a step that has not ended.
    pub fn new(run: &'a Run, running: Option<&'a StepSummary>) -> Self {
        let summaries = run.steps.iter().map(|step| &step.summary).chain(running);
        Self {
            header: &run.header,
            predicted: run.header.prediction.is_some(),
            server_model: run.explanation().figures.as_ref(),
            steps: summaries
                .enumerate()
                .map(|(place, summary)| StepDocument::new(run, summary, place))
                .collect(),
            streaming_penalties: streaming_penalties(run),
            findings: run.findings(),
            checklist: checklist(run),
            reach: Reach::of(run),
            comparison: Comparison::within(run, &Terms::of(run)),
        }
    }
}
