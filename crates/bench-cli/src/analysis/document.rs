//! The content of `run.json`: a run's header, with all that is computed from its records.

use schemars::JsonSchema;
use serde::Serialize;

use super::compare::{Comparison, Terms};
use super::findings::{ChecklistItem, DiagnosisReach, Finding, checklist};
use super::penalty::{StreamingPenalty, streaming_penalties};
use super::run::Run;
use super::stats::StepSummary;
use super::what_if::Candidate;
use crate::data::header::Header;
use crate::data::model::{Breakdown, Interference, ModelFigures, Ranges};
use crate::data::tuning::Setting;

#[derive(Serialize, JsonSchema)]
pub struct RunDocument<'a> {
    /// The figures come from a model, and were not measured. Each step says so too.
    predicted: bool,
    #[serde(flatten)]
    header: &'a Header,
    /// The model that was fitted to the run's server. Null without streams, or with several servers.
    server_model: Option<&'a ModelFigures>,
    /// The figures of each step that was begun.
    steps: Vec<StepDocument<'a>>,
    /// One for each load that was measured in both modes.
    streaming_penalties: Vec<StreamingPenalty>,
    /// What is abnormal, from the weightiest.
    findings: Vec<Finding>,
    /// After `diagnose`, the outcome of each check.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    checklist: Vec<ChecklistItem>,
    /// After `diagnose`, the speed that it measured, how far it pushed, and what it sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    reach: Option<DiagnosisReach>,
    /// After `ab`, the verdict and its checks.
    #[serde(skip_serializing_if = "Option::is_none")]
    comparison: Option<Comparison<'a>>,
}

/// One load on one workload, and its figures.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Step")]
struct StepDocument<'a> {
    /// The figures come from a model, and were not measured.
    predicted: bool,
    #[serde(flatten)]
    summary: &'a StepSummary,
    /// Where the mean latencies go, by the server's model.
    breakdown_ms: Option<Breakdown>,
    /// With `--price`, the cost at the step's own throughput.
    #[serde(skip_serializing_if = "Option::is_none")]
    cost_per_million_output_tokens: Option<f64>,
    /// In a prediction, whether the step goes beyond what was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    extrapolated: Option<bool>,
    /// In a prediction, the 80% ranges of the means.
    #[serde(skip_serializing_if = "Option::is_none")]
    range: Option<Ranges>,
    /// The deployment of `predict --set`.
    #[serde(skip_serializing_if = "Option::is_none")]
    settings: Option<&'a Setting>,
    /// That deployment's place in the ranking, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    rank: Option<usize>,
    /// Which class slows which.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    interference: &'a [Interference],
}

impl<'a> StepDocument<'a> {
    fn new(run: &'a Run, summary: &'a StepSummary, place: usize, ranked: &[Candidate]) -> Self {
        let predicted = run.predicted(place);
        Self {
            predicted: run.header.prediction.is_some(),
            summary,
            breakdown_ms: run.model_fit().breakdowns.get(place).copied().flatten(),
            cost_per_million_output_tokens: run
                .steps
                .get(place)
                .and_then(|step| run.cost_per_million_output_tokens(step)),
            extrapolated: predicted.map(|step| !step.beyond.is_empty()),
            range: predicted.map(|step| step.range),
            settings: predicted.map(|step| &step.settings).filter(|settings| !settings.is_empty()),
            rank: predicted.and_then(|step| {
                Some(1 + ranked.iter().position(|own| own.predicted.settings == step.settings)?)
            }),
            interference: run.model_fit().interference.get(place).map_or(&[], Vec::as_slice),
        }
    }
}

impl<'a> RunDocument<'a> {
    /// `running` are the figures so far of a step that has not ended.
    pub fn new(run: &'a Run, running: Option<&'a StepSummary>) -> Self {
        let summaries = run.steps.iter().map(|step| &step.summary).chain(running);
        let ranked = run.deployments();
        Self {
            header: &run.header,
            predicted: run.header.prediction.is_some(),
            server_model: run.model_fit().figures.as_ref(),
            steps: summaries
                .enumerate()
                .map(|(place, summary)| StepDocument::new(run, summary, place, &ranked))
                .collect(),
            streaming_penalties: streaming_penalties(run),
            findings: run.findings(),
            checklist: checklist(run),
            reach: DiagnosisReach::of(run),
            comparison: Comparison::within(run, &Terms::of(run)),
        }
    }
}
