//! Ranks the deployments that `predict --set` has played.

use itertools::Itertools;

use super::run::Run;
use super::stats::{Step, mean};
use crate::data::header::Capacity;
use crate::data::metric::{Metric, Statistic};
use crate::data::model::PredictedStep;
use crate::data::verdict::Verdict;

/// Of deployments that differ by less than this share, the one with the smallest settings comes first.
const TIE: f64 = 0.01;

/// One setting of the sweep, at every load.
pub struct Candidate<'a> {
    /// The step that fares worst.
    pub step: &'a Step,
    pub predicted: &'a PredictedStep,
    pub layout: [usize; 2],
    /// Absent without SLOs.
    pub verdict: Option<Verdict>,
    /// Where each was played at its own capacity: that, in users or a second.
    pub capacity: Option<f64>,
    /// Its latency as a share of the tightest limit, or else its mean E2E.
    slowness: f64,
}

impl Candidate<'_> {
    pub fn workers(&self) -> usize {
        self.layout.iter().sum()
    }

    pub fn is_as_fast_as(&self, other: &Self) -> bool {
        self.rank().2 == other.rank().2
    }

    fn size(&self) -> f64 {
        self.predicted.settings.values().filter_map(|value| value.parse().ok()).map(f64::ln_1p).sum()
    }

    /// The lowest is the best. Those that may hold go by their cost, and the others by how far they miss.
    fn rank(&self) -> (Option<Verdict>, i64, i64) {
        let rounded = |value: f64| (value.ln() / TIE).round() as i64;
        let cost = self.workers() as f64 / self.capacity.unwrap_or(1.0);
        let may_hold = self.verdict.is_some_and(|verdict| verdict != Verdict::Fail);
        (self.verdict, if may_hold { (cost.ln() / TIE.powi(2)) as i64 } else { 0 }, rounded(self.slowness))
    }
}

impl Run {
    /// From the best. Empty unless the run has what-ifs.
    pub fn deployments(&self) -> Vec<Candidate<'_>> {
        let slowness = |step: &Step| {
            let tightest = step.summary.tightest_slo().map(|(_, share)| share);
            tightest.or(step.summary.latency_ms(Metric::E2e, Statistic::Mean)).unwrap_or(f64::MAX)
        };
        let verdict = |step: &Step| {
            let shows_capacity =
                step.plan.label.as_ref().is_some_and(|label| label.starts_with(Capacity::LABEL));
            let has_none = self.header.capacity.is_some()
                && !shows_capacity
                && step.summary.over_time.windows.is_empty();
            step.summary.slo.as_ref().map(|slo| if has_none { Verdict::Fail } else { slo.verdict })
        };
        let predicted = self.steps.iter().filter_map(|step| Some((step, self.predicted(step.summary.step)?)));
        let by_setting =
            predicted.filter(|(_, own)| !own.settings.is_empty()).chunk_by(|(_, own)| &own.settings);
        let candidates = by_setting.into_iter().filter_map(|(_, steps)| {
            let steps = steps.collect_vec();
            let worst = steps
                .iter()
                .max_by(|a, b| verdict(a.0).cmp(&verdict(b.0)).then(slowness(a.0).total_cmp(&slowness(b.0))));
            let &(step, predicted) = worst?;
            let offered = step.summary.rate_per_s.or(step.summary.concurrency.map(f64::from));
            Some(Candidate {
                step,
                predicted,
                layout: self.workers(step),
                verdict: verdict(step),
                capacity: offered
                    .filter(|_| self.header.capacity.is_some() && verdict(step) != Some(Verdict::Fail)),
                slowness: mean(steps.iter().map(|(step, _)| slowness(step)))?,
            })
        });
        candidates.sorted_by(|a, b| a.rank().cmp(&b.rank()).then(a.size().total_cmp(&b.size()))).collect()
    }
}
