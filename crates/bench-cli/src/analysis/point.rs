//! The one way in which steps are grouped: by what they measure.

use itertools::Itertools;

use super::run::Run;
use super::stats::{Moments, Step};
use crate::data::defect::{Defect, DefectKind};
use crate::data::plan::{StepPlan, TargetPlan};
use crate::data::verdict::Verdict;
use crate::data::work_done::WorkDone;

/// One load in one mode, with its repeats.
#[derive(Clone)]
pub struct Point<'a> {
    pub plan: &'a StepPlan,
    pub target: Option<&'a TargetPlan>,
    pub steps: Vec<&'a Step>,
}

impl<'a> Point<'a> {
    /// Every planned point, measured or not.
    pub fn all(run: &'a Run) -> Vec<Self> {
        let mut points: Vec<Self> = Vec::new();
        for (index, plan) in run.plan().steps.iter().enumerate() {
            let known =
                points.iter().position(|point| point.plan.same_point(plan) && point.plan.mode == plan.mode);
            let place = known.unwrap_or_else(|| {
                points.push(Self { plan, target: run.plan().targets.get(plan.target), steps: Vec::new() });
                points.len() - 1
            });
            points[place].steps.extend(run.steps.get(index));
        }
        points
    }

    pub fn title(&self) -> String {
        StepPlan { repeat: 0, ..self.plan.clone() }.title()
    }

    /// Users, or requests a second; 0 for a load that is neither.
    pub fn offered(&self) -> f64 {
        let pattern = &self.plan.load.pattern;
        pattern.concurrency().map(f64::from).or(pattern.rate_per_s()).unwrap_or(0.0)
    }

    /// The worst of the repeats'; absent where no SLO was judged.
    pub fn slo_verdict(&self) -> Option<Verdict> {
        self.steps.iter().filter_map(|step| Some(step.summary.slo.as_ref()?.verdict)).max()
    }

    /// The first defect of each kind that means that a repeat's work was not done.
    pub fn broken_work(&self) -> impl Iterator<Item = &'a Defect> + '_ {
        let defects = self.steps.iter().flat_map(|step| &step.summary.defects);
        defects.filter(|defect| defect.kind.is_broken_work()).unique_by(|defect| defect.kind)
    }

    /// The same, with what only `rivals` show. Answers of another length can be compared per token, and are not among it.
    pub fn broken_work_beside<'b>(
        &self,
        rivals: impl IntoIterator<Item = &'b Point<'b>>,
        allowed: &[String],
    ) -> Vec<Defect> {
        let (own, mut defects) = (WorkDone::of(&self.steps), Vec::from_iter(self.broken_work().cloned()));
        for rival in rivals {
            defects.extend(own.defects_against(&WorkDone::of(&rival.steps), allowed));
        }
        defects.retain(|defect| defect.kind != DefectKind::UnequalOutput);
        defects.into_iter().unique_by(|defect| defect.kind).collect()
    }

    /// Whether every answered step counted its output in tokens. Chunks are no measure of length between two sides.
    pub fn counts_tokens(&self) -> bool {
        self.steps.iter().all(|step| step.summary.requests.ok == 0 || step.summary.counts_tokens())
    }

    /// The lengths of the answers of all repeats, in tokens or else in characters.
    pub fn answer_lengths(&self, in_tokens: bool) -> Moments {
        self.steps
            .iter()
            .map(|step| if in_tokens { &step.lengths.output } else { &step.lengths.output_chars })
            .sum()
    }

    pub fn step_numbers(&self) -> Vec<usize> {
        self.steps.iter().map(|step| step.summary.step).collect()
    }
}
