//! The regression that is searched for, and whether a revision has it.

use crate::analysis::compare::{BOUND_RISK, Comparison, FigureCheck};
use crate::data::defect::DefectKind;
use crate::data::verdict::Verdict;

/// The checks that the bad revision fails. Others are ignored, so that their noise holds up nothing.
pub struct Regression {
    checks: Vec<FigureCheck>,
    /// The point and the SLO.
    slos: Vec<(String, String)>,
    broken_work: Vec<DefectKind>,
}

impl Regression {
    pub fn shown_by(ends: &Comparison) -> Self {
        let slos = ends.slos.iter().filter(|slo| slo.verdict == Verdict::Fail);
        Self {
            checks: ends
                .checks
                .iter()
                .filter(|check| check.verdict == Some(Verdict::Fail))
                .cloned()
                .collect(),
            slos: slos.map(|slo| (slo.point.clone(), slo.slo.to_string())).collect(),
            broken_work: new_defects(ends).collect(),
        }
    }

    pub fn judge(&self, revision: &Comparison) -> Verdict {
        if new_defects(revision).any(|kind| self.broken_work.contains(&kind)) {
            return Verdict::Fail;
        }
        let checks = self.checks.iter().map(|wanted| {
            let same = |check: &&FigureCheck| (check.pair, check.name()) == (wanted.pair, wanted.name());
            revision.checks.iter().find(same).map_or(Verdict::Inconclusive, |check| match check.verdict {
                Some(Verdict::Inconclusive) if is_nearer_good(check, wanted) == Some(true) => Verdict::Pass,
                verdict => verdict.unwrap_or(Verdict::Inconclusive),
            })
        });
        let slos =
            revision.slos.iter().filter(|slo| self.slos.contains(&(slo.point.clone(), slo.slo.to_string())));
        // A revision that is broken in another way may hide the regression.
        let is_sound = revision.obstacles.is_empty() && !revision.has_broken_work();
        let floor = if is_sound { Verdict::Pass } else { Verdict::Inconclusive };
        checks.chain(slos.map(|slo| slo.verdict)).fold(floor, Verdict::max)
    }
}

fn new_defects<'a>(comparison: &'a Comparison) -> impl Iterator<Item = DefectKind> + 'a {
    comparison.pairs.iter().flat_map(|pair| pair.new_defects()).map(|defect| defect.kind)
}

/// On a noisy machine a revision may never be shown to lie within the limit, though it clearly lacks a large
/// regression: its estimate is within the limit, and its bound below half of the regression.
fn is_nearer_good(check: &FigureCheck, regression: &FigureCheck) -> Option<bool> {
    let estimate = check.estimate.as_ref().filter(|_| check.doubt.is_none())?;
    let is_within = estimate.shift <= check.metric.shift_of(check.limit?);
    Some(
        is_within
            && estimate.shift + estimate.margin(BOUND_RISK)? < regression.estimate.as_ref()?.shift / 2.0,
    )
}
