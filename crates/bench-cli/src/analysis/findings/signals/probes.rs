//! The reference probes of a diagnosis: one small request, repeated from its start to after its idle spell.

use super::stream::pace_ms;
use crate::analysis::findings::scope::{Scope, finished, first_output_ms, least};
use crate::analysis::stats::Step;
use crate::data::experiment::Experiment;

/// One step of probes. Each figure is that of its quickest request, which noise and a slow replica touch least.
#[derive(Clone, Copy)]
pub struct Checkpoint<'a> {
    pub step: &'a Step,
    pub pace_ms: f64,
    pub ttft_ms: f64,
}

impl<'a> Checkpoint<'a> {
    /// In order. Empty in any other run.
    pub fn all(scope: &Scope<'a>) -> Vec<Self> {
        let is_probe =
            |step: &&&Step| matches!(step.plan.experiment, Some(Experiment::Probes | Experiment::Rest));
        scope.steps.iter().filter(is_probe).filter_map(|step| Self::of(step)).collect()
    }

    fn of(step: &'a Step) -> Option<Self> {
        Some(Self {
            step,
            pace_ms: least(finished(step).filter_map(pace_ms))?,
            ttft_ms: least(finished(step).filter_map(first_output_ms))?,
        })
    }

    pub fn is_rested(&self) -> bool {
        self.step.plan.experiment == Some(Experiment::Rest)
    }
}
