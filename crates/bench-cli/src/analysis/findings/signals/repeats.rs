//! In a diagnosis, the sequence of hits and misses when one prefix is sent again and again.

use crate::analysis::findings::scope::{Scope, finished, first_output_ms, least, prompt_tokens};
use crate::analysis::stats::Step;
use crate::data::experiment::Experiment;
use crate::data::record::Record;

/// Of the time that a cache could save, a hit saves at least this share, and a miss at most that.
const HIT: f64 = 0.5;
const MISS: f64 = 0.25;

/// The requests that followed the first with one prefix.
pub struct Repeats<'a> {
    pub step: &'a Step,
    /// Whether each was a hit. Those that were neither clearly are left out.
    pub hits: Vec<bool>,
    pub times_ms: Vec<f64>,
}

impl<'a> Repeats<'a> {
    pub fn all(scope: &Scope<'a>) -> Vec<Self> {
        let mut steps = scope.of(Experiment::Prefixes);
        steps.retain(|step| step.plan.experiment.is_some());
        let (sharing, short): (Vec<&Step>, Vec<&Step>) =
            steps.iter().partition(|step| step.plan.workload.shared_prefix.is_some());
        let firsts = || sharing.iter().filter_map(|step| finished(step).next());
        let short_ms = least(short.iter().flat_map(|step| finished(step)).filter_map(first_output_ms));
        let new_ms = least(firsts().filter_map(first_output_ms));
        let counts_hold = counts_are_hits(scope)
            && sharing.iter().flat_map(|step| finished(step)).any(|record| cached_share(record) > Some(HIT));
        let is_hit = |record: &Record| {
            if counts_hold {
                return Some(cached_share(record) > Some(HIT));
            }
            let savable_ms =
                Some(new_ms? - short_ms?).filter(|ms| *ms >= (0.25 * new_ms.unwrap_or(0.0)).max(10.0))?;
            let saving = (new_ms? - first_output_ms(record)?) / savable_ms;
            (!(MISS..HIT).contains(&saving)).then_some(saving >= HIT)
        };
        let of_step = |step: &&'a Step| {
            let judged = finished(step).skip(1).filter_map(|one| is_hit(one).zip(first_output_ms(one)));
            let (hits, times_ms) = judged.unzip();
            Self { step, hits, times_ms }
        };
        sharing.iter().map(of_step).collect()
    }

    pub fn misses(&self) -> usize {
        self.hits.iter().filter(|is_hit| !**is_hit).count()
    }
}

fn cached_share(record: &Record) -> Option<f64> {
    Some(f64::from(record.cached_tokens?) / f64::from(prompt_tokens(record)?.max(1)))
}

/// A disaggregated server counts even a new prompt as cached, since its decoder was handed the whole of it.
pub fn counts_are_hits(scope: &Scope) -> bool {
    let steps = scope.steps.iter().filter(|step| step.plan.experiment == Some(Experiment::Prefixes));
    let firsts = steps.filter(|step| step.plan.workload.shared_prefix.is_some());
    firsts.filter_map(|step| step.sample.first()).all(|record| cached_share(record) < Some(HIT))
}
