//! A run in memory: its plan, what was recorded, and the figures computed from that.

use serde::Serialize;

use crate::analysis::compare::{Comparison, Terms};
use crate::analysis::findings::{self, Finding};
use crate::analysis::stats::StepSummary;
use crate::data::header::{Header, Recording};
use crate::data::plan::{Plan, StepPlan, TargetPlan};
use crate::data::record::{Phase, Record};
use crate::data::timeline::Timeline;

impl Recording {
    /// The plan must list every step that was recorded.
    pub fn into_run(self) -> Run {
        let Self { header, records, entries } = self;
        let last =
            records.iter().map(|record| record.step).chain(entries.iter().map(|entry| entry.step)).max();
        let mut steps: Vec<(Vec<Record>, Timeline)> =
            vec![Default::default(); last.map_or(0, |last| last + 1)];
        records.into_iter().for_each(|record| steps[record.step].0.push(record));
        entries.into_iter().for_each(|entry| steps[entry.step].1.push(entry.event));
        let step = |(index, (records, timeline))| Step::new(&header.plan, index, records, timeline);
        Run { steps: steps.into_iter().enumerate().map(step).collect(), header }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Run {
    pub header: Header,
    /// The steps that were begun, in the plan's order.
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug)]
pub struct Step {
    /// In a shard, its share.
    pub plan: StepPlan,
    /// The measured requests by planned start; warm-up is left out.
    pub records: Vec<Record>,
    pub timeline: Timeline,
    pub summary: StepSummary,
}

impl Step {
    /// Computes the figures of step `index`, which `plan` must list.
    pub fn new(plan: &Plan, index: usize, mut records: Vec<Record>, timeline: Timeline) -> Self {
        records.retain(|record| record.phase == Phase::Measured);
        records.sort_by_key(|record| (record.planned_us, record.index, record.turn));
        let own = plan.share_of(&plan.steps[index]);
        // An SLO is about the whole load.
        let slos = if plan.partial_shards().is_some() { &[][..] } else { &plan.slos };
        let mut summary = StepSummary::new(index, &own, slos, &records, &timeline);
        summary.complete &= timeline.ends.len() >= plan.senders();
        Self { plan: own, records, timeline, summary }
    }
}

impl Run {
    pub fn plan(&self) -> &Plan {
        &self.header.plan
    }

    pub fn target_of(&self, step: &Step) -> Option<&TargetPlan> {
        self.plan().targets.get(step.plan.target)
    }

    /// The worst of the steps' verdicts; absent where no SLO was judged.
    pub fn slo_verdict(&self) -> Option<crate::data::verdict::Verdict> {
        self.steps.iter().filter_map(|step| step.summary.slo.as_ref()).map(|slo| slo.verdict).max()
    }

    pub fn findings(&self) -> Vec<Finding> {
        findings::judge(self)
    }

    /// The content of `run.json`.
    pub fn document(&self) -> impl Serialize + '_ {
        #[derive(Serialize)]
        struct Document<'a> {
            #[serde(flatten)]
            header: &'a Header,
            steps: Vec<&'a StepSummary>,
            streaming_penalties: Vec<crate::analysis::stats::StreamingPenalty>,
            findings: Vec<Finding>,
            #[serde(skip_serializing_if = "Vec::is_empty")]
            checklist: Vec<findings::Check>,
            #[serde(skip_serializing_if = "Option::is_none")]
            comparison: Option<Comparison<'a>>,
        }
        Document {
            header: &self.header,
            steps: self.steps.iter().map(|step| &step.summary).collect(),
            streaming_penalties: crate::analysis::stats::streaming_penalties(&self.steps),
            findings: self.findings(),
            checklist: findings::checklist(self),
            comparison: Comparison::within(self, &Terms::of(self)),
        }
    }
}

#[cfg(test)]
impl Run {
    /// A finished run of the given steps against one default target.
    pub fn of(steps: Vec<(StepPlan, Vec<Record>)>) -> Self {
        let plan = Plan {
            model: Some("m".into()),
            targets: vec![TargetPlan {
                url: "http://127.0.0.1:8000".into(),
                model: "m".into(),
                ..Default::default()
            }],
            steps: steps.iter().map(|(plan, _)| plan.clone()).collect(),
            ..Plan::default()
        };
        let timeline = || Timeline { ends: vec![Default::default()], ..Timeline::default() };
        let steps = steps
            .into_iter()
            .enumerate()
            .map(|(index, (_, records))| Step::new(&plan, index, records, timeline()));
        Self {
            steps: steps.collect(),
            header: Header { format: crate::data::header::FORMAT, complete: true, plan, ..Header::default() },
        }
    }
}
