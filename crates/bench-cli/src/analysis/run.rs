//! A run as the analysis sees it: its header, and what is kept of each step.

use std::sync::{Arc, OnceLock};

use super::finding::Outcome;
use super::hang::hang;
use super::judge::judge_newest;
use super::model::{Model, ModelFit};
use super::stats::{Sample, Step, StepAccumulator};
use crate::data::event::Entry;
use crate::data::exit::Result;
use crate::data::header::{Capacity, Header};
use crate::data::model::PredictedStep;
use crate::data::plan::{Plan, TargetPlan};
use crate::data::verdict::Verdict;

/// What the samples of all steps may take together, so that memory does not grow with repeats.
const MOST_SAMPLE_BYTES: usize = 3 * Sample::MOST_BYTES;

#[derive(Clone, Debug, Default)]
pub struct Run {
    pub header: Header,
    /// The steps that have ended, in the plan's order.
    pub steps: Vec<Step>,
    /// How often the most that a step's sample may take has been halved.
    sample_halvings: u32,
    /// Of the steps so far. Clones share it, so that it is fitted once.
    model_fit: Arc<OnceLock<ModelFit>>,
    /// The same for what each rule makes of them, by its code.
    pub(super) outcomes: Arc<OnceLock<Vec<(&'static str, Outcome)>>>,
}

impl Run {
    pub fn new(header: Header) -> Self {
        Self { header, ..Self::default() }
    }

    /// Computes every figure from `events`, which come step by step. The plan must list each step.
    pub fn replay(header: Header, events: impl IntoIterator<Item = Result<Entry>>) -> Result<Self> {
        let (mut run, mut current) = (Self::new(header), None);
        for entry in events {
            let Entry { step, event } = entry?;
            while run.steps.len() < step {
                let ended = current.take().unwrap_or_else(|| run.next_step());
                run.push(ended);
            }
            current.get_or_insert_with(|| run.next_step()).add(event);
        }
        current.into_iter().for_each(|last| run.push(last));
        Ok(run)
    }

    /// For the first step that has not ended.
    pub fn next_step(&self) -> StepAccumulator {
        StepAccumulator::new(self.plan(), self.steps.len())
    }

    pub fn push(&mut self, step: StepAccumulator) {
        self.push_ended(step.finish());
    }

    pub(super) fn push_ended(&mut self, mut step: Step) {
        if let Some(fleet) = self.predicted(self.steps.len()).and_then(|own| own.autoscaling.as_ref()) {
            step.summary.over_time.add_replicas(fleet);
        }
        self.steps.push(step);
        judge_newest(&self.header, &mut self.steps);
        (self.model_fit, self.outcomes) = Default::default();
        loop {
            let most_bytes = Sample::MOST_BYTES >> self.sample_halvings;
            self.steps.iter_mut().for_each(|step| step.sample.shrink_to(most_bytes));
            let bytes: usize = self.steps.iter().map(|step| step.sample.bytes().min(most_bytes)).sum();
            if bytes <= MOST_SAMPLE_BYTES {
                return;
            }
            self.sample_halvings += 1;
        }
    }

    pub fn model_fit(&self) -> &ModelFit {
        self.model_fit.get_or_init(|| ModelFit::of(&self.header, &self.steps))
    }

    /// Of the first target.
    pub fn model(&self) -> Option<&Model> {
        self.model_fit().models.first()?.as_ref()
    }

    pub fn plan(&self) -> &Plan {
        &self.header.plan
    }

    pub fn predicted(&self, step: usize) -> Option<&PredictedStep> {
        self.header.prediction.as_ref()?.steps.get(step)
    }

    pub fn has_what_ifs(&self) -> bool {
        self.predicted(0).is_some_and(|first| !first.settings.is_empty())
    }

    pub fn target_of(&self, step: &Step) -> Option<&TargetPlan> {
        self.plan().targets.get(step.plan.target)
    }

    /// Describes a target that was down at the end of its last step.
    pub fn server_down(&self) -> Option<String> {
        self.plan().targets.iter().enumerate().find_map(|(index, target)| {
            let steps: Vec<&Step> = self.steps.iter().filter(|step| step.plan.target == index).collect();
            let error =
                steps.last()?.ends.iter().find_map(|end| end.server_down.clone()).or_else(|| hang(&steps))?;
            Some(format!(
                "the server at {} went down and did not come back: {error}",
                target.urls().join(", ")
            ))
        })
    }

    /// The worst of the steps' verdicts; absent where no SLO was judged.
    pub fn slo_verdict(&self) -> Option<Verdict> {
        self.steps.iter().filter_map(|step| step.summary.slo.as_ref()).map(|slo| slo.verdict).max()
    }

    /// The answer to all that the run was asked; absent if it was only to measure.
    pub fn verdict(&self) -> Option<Verdict> {
        if self.has_what_ifs() && self.header.capacity.is_none() {
            return self.deployments().first()?.verdict;
        }
        let Some(capacity) = &self.header.capacity else { return self.slo_verdict() };
        // A search misses its SLOs on purpose, but a prediction's other steps are the user's own.
        let asked = self.steps.iter().filter(|step| {
            self.header.prediction.is_some()
                && step.plan.label.as_deref() != Some(Capacity::LABEL)
                && !self.has_what_ifs()
        });
        asked
            .filter_map(|step| step.summary.slo.as_ref())
            .map(|slo| slo.verdict)
            .max()
            .max(Some(capacity.verdict))
    }
}

#[cfg(test)]
impl Run {
    /// A finished run of the given steps against one default target.
    pub fn of(steps: Vec<(crate::data::plan::StepPlan, Vec<crate::data::record::Record>)>) -> Self {
        let target =
            TargetPlan { url: "http://127.0.0.1:8000".into(), model: "m".into(), ..Default::default() };
        let plan = Plan {
            model: Some("m".into()),
            targets: vec![target],
            steps: steps.iter().map(|(plan, _)| plan.clone()).collect(),
            ..Plan::default()
        };
        let header =
            Header { format: crate::data::header::FORMAT, complete: true, plan, ..Header::default() };
        let mut run = Self::new(header);
        for (index, (_, records)) in steps.into_iter().enumerate() {
            run.steps.push(Step::of(run.plan(), index, records));
            judge_newest(&run.header, &mut run.steps);
        }
        run
    }
}
