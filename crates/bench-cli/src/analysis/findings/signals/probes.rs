//! The reference probes of a diagnosis: one small request, repeated from its start to after its idle spell.

use super::stream::pace_ms;
use crate::analysis::findings::prelude::*;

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
        let of_step = |step: &'a Step| {
            let [pace_ms, ttft_ms] =
                [pace_ms, first_output_ms].map(|time| least(finished(step).filter_map(time)));
            Some(Self { step, pace_ms: pace_ms?, ttft_ms: ttft_ms? })
        };
        scope.only(&[Probes, Rest]).into_iter().filter_map(of_step).collect()
    }

    pub fn is_rested(&self) -> bool {
        self.step.plan.experiment == Some(Rest)
    }
}
