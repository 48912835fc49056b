//! What is kept of a step once it has ended. Its size does not grow with the step's length.

use std::sync::Arc;

use super::histogram::Histogram;
use super::sample::Sample;
use super::shortfall::Shortfall;
use super::summary::StepSummary;
use super::tally::Lengths;
use super::windows::Window;
use crate::data::gpu::GpuSample;
use crate::data::plan::StepPlan;
use crate::data::timeline::{ServerSample, StepEnd};
use crate::data::units::Micros;

#[derive(Clone, Debug)]
pub struct Step {
    /// In a shard, its share.
    pub plan: StepPlan,
    pub summary: StepSummary,
    /// The earliest measured requests; in most steps, all of them.
    pub sample: Sample,
    pub windows: Arc<[Window]>,
    /// For each metric, in the order of `Metric::ALL`.
    pub curves: Arc<[Curve; 4]>,
    pub lengths: Lengths,
    pub shortfall: Shortfall,
    /// From the first start to the last output of a successful request.
    pub finishing_s: Option<f64>,
    /// When the last output came, of any request that did not fail.
    pub last_output_us: Option<Micros>,
    /// How many users of a closed loop sent a request.
    pub active_users: usize,
    pub shares_prefixes: bool,
    /// Evenly spaced readings of the server's metrics.
    pub server_samples: Arc<[ServerSample]>,
    pub gpu_samples: Arc<[GpuSample]>,
    /// When each began and was answered. Only a diagnosis makes them, for some seconds.
    pub health_checks: Arc<[(Micros, Micros)]>,
    /// One for each shard, but for those that were killed during the step.
    pub ends: Vec<StepEnd>,
}

impl std::ops::Deref for Step {
    type Target = StepSummary;

    fn deref(&self) -> &StepSummary {
        &self.summary
    }
}

impl Step {
    pub fn number(&self) -> usize {
        self.summary.step
    }

    pub fn sample_is_complete(&self) -> bool {
        self.sample.len() as u64 == self.summary.requests.sent
    }

    /// As planned, or for a file's sessions as they were sent.
    pub fn requests_a_session(&self) -> f64 {
        let (workload, summary) = (&self.plan.workload, &self.summary);
        if workload.any(|own| own.dataset.is_some()) {
            let first_turns = summary.by_turn.first().map_or(summary.requests, |first| first.requests);
            return (summary.requests.sent as f64 / first_turns.sent.max(1) as f64).max(1.0);
        }
        workload.parts().map(|(share, own)| share * f64::from(own.turns.unwrap_or(1).max(1))).sum()
    }

    pub fn cut_at(&self) -> Option<Micros> {
        cut_at(&self.ends)
    }
}

/// When a deadline or an interruption ended the step.
pub fn cut_at(ends: &[StepEnd]) -> Option<Micros> {
    ends.iter().filter_map(|end| end.cut_at_us).max()
}

/// A histogram, coarse enough to keep: times in microseconds, and how many samples each stands for.
#[derive(Clone, Debug, Default)]
pub struct Curve(Vec<(f64, u32)>);

impl Curve {
    /// Half a percent, which is less than a chart can show.
    const POINTS: u64 = 200;

    pub fn of(histogram: &Histogram) -> Self {
        let (mut points, mut pending, mut seen) = (Vec::new(), 0_u32, 0);
        for (value, count) in histogram.buckets() {
            (pending, seen) = (pending.saturating_add(count), seen + u64::from(count));
            if u64::from(pending) * Self::POINTS >= histogram.count() || seen >= histogram.count() {
                points.push((value, std::mem::take(&mut pending)));
            }
        }
        Self(points)
    }

    pub fn add_to(&self, histogram: &mut Histogram) {
        self.0.iter().for_each(|(value, count)| histogram.add_times(*value, *count));
    }
}
