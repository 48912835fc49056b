//! From a capacity to the replicas that a rate needs, and to what tokens cost.

use itertools::Itertools;

use super::run::Run;
use super::stats::Step;
use crate::data::deployment::layout_in_words;
use crate::data::header::Capacity;
use crate::data::model::Prediction;
use crate::data::text::figure;
use crate::data::units::Rate;

/// With enough decimals for the price of a small model's tokens.
pub fn money(amount: f64) -> String {
    if amount < 0.1 { format!("{amount:.4}") } else { figure(amount) }
}

impl Run {
    /// The workers that decoded in that step, and those that only prefilled. Each URL has at least one.
    pub fn workers(&self, step: &Step) -> [usize; 2] {
        if let Some(Prediction { server_model, .. }) = &self.header.prediction {
            let changed = self.predicted(step.summary.step).and_then(|own| own.layout);
            return changed.unwrap_or([server_model.replicas.max(1), server_model.prefill_workers]);
        }
        let [stated, prefilling] = self.header.deployment(step.plan.target).layout();
        let urls = self.target_of(step).map_or(1, |target| target.urls().len());
        let of_target = self.steps.iter().filter(|other| other.plan.target == step.plan.target);
        let named = of_target.map(|other| other.summary.by_replica.len()).max().unwrap_or(0);
        let prefilled =
            step.sample.iter().filter_map(|record| record.prefill_worker.as_ref()).unique().count();
        [stated.max(urls).max(named), prefilling.max(prefilled)]
    }

    /// At the step's own throughput, with every worker paid for.
    pub fn cost_per_million_output_tokens(&self, step: &Step) -> Option<f64> {
        let is_whole = self.plan().partial_shards().is_none() && step.summary.broken_work().is_none();
        let is_in_doubt =
            self.header.prediction.as_ref().is_some_and(|made| !made.server_model.fit.explains_run);
        let following =
            self.predicted(step.summary.step).and_then(|own| Some(own.autoscaling.as_ref()?.mean_workers));
        let workers = following.unwrap_or_else(|| self.workers(step).iter().sum::<usize>() as f64);
        self.plan()
            .price_per_hour
            .filter(|_| is_whole && !is_in_doubt)?
            .a_million_tokens(workers, step.summary.output_tokens_per_s?)
    }
}

/// Adds the replicas and the cost to a capacity. A replica is a worker, and split pools grow in proportion.
pub fn size(capacity: &mut Capacity, run: &Run, target_rate: Option<Rate>) {
    let Some(step) = capacity.passing_step.and_then(|step| run.steps.get(step)) else { return };
    let at_limit = capacity.failing_step.and_then(|step| run.steps.get(step)).unwrap_or(step);
    // Without a range, the search stopped before any limit.
    let has_limit = capacity.range.is_some();
    if let Some((slo, _)) =
        at_limit.summary.tightest_slo().filter(|(slo, _)| slo.class.is_some() && has_limit)
    {
        capacity.limiting_class.clone_from(&slo.class);
        capacity.summary +=
            &format!(" The class {} limits it, by {slo}.", slo.class.as_deref().unwrap_or_default());
    }
    let turns = step.requests_a_session();
    let steady = step.summary.steady.as_ref().map(|steady| steady.requests_per_s);
    let Some(rate) =
        capacity.rate_per_s.or(steady.or(step.summary.requests_per_s).map(|requests| requests / turns))
    else {
        return;
    };
    let [decoding, prefilling] = run.workers(step);
    let measured_replicas = decoding + prefilling;
    let (mut replicas, mut served) = (measured_replicas, rate);
    if let Some(target) = target_rate {
        let copies = target.per_second() / rate;
        let layout =
            [decoding, prefilling].map(|workers| (workers as f64 * copies - 1e-9).ceil().max(0.0) as usize);
        let layout = [layout[0].max(1), layout[1]];
        (replicas, served) = (layout[0].saturating_add(layout[1]), target.per_second());
        let pools = layout.into_iter().zip([decoding, prefilling]).filter(|(_, measured)| *measured > 0);
        let growth = pools.map(|(needed, measured)| needed as f64 / measured as f64).fold(f64::MAX, f64::min);
        let headroom = growth / copies - 1.0;
        (capacity.target_rate_per_s, capacity.replicas, capacity.headroom) =
            (Some(served), Some(replicas), Some(headroom));
        let noun = if replicas == 1 { "replica" } else { "replicas" };
        let needed =
            layout_in_words(layout).filter(|_| prefilling > 0).unwrap_or(format!("{replicas} {noun}"));
        capacity.summary += &match has_limit {
            true => format!(" A rate of {target} needs {needed}, with {:.0}% headroom.", headroom * 100.0),
            false => format!(" A rate of {target} needs at most {needed}."),
        };
        if capacity.rate_per_s.is_none() {
            capacity.summary +=
                " Users who wait for their answers never pile up as arrivals do; --by rate is safer.";
        }
    }
    let Some((price, tokens)) = run.plan().price_per_hour.zip(step.summary.mean_lengths.output) else {
        return;
    };
    capacity.cost_per_hour = Some(price.an_hour(replicas as f64));
    capacity.cost_per_million_output_tokens =
        price.a_million_tokens(replicas as f64, served * turns * tokens);
    if let Some(cost) = capacity.cost_per_million_output_tokens {
        capacity.summary += &format!(
            " That costs {} an hour, or {} for a million output tokens.",
            money(price.an_hour(replicas as f64)),
            money(cost)
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::plan::StepPlan;
    use crate::data::record::Record;

    #[test]
    fn forty_a_second_at_4_5_each_needs_nine_replicas() {
        let mut run = Run::of(vec![(
            StepPlan::default(),
            vec![Record::streamed_at(0, (1..=100).map(|token| token * 10))],
        )]);
        run.header.plan.targets[0].replicas = vec!["a".into(), "b".into()];
        run.header.plan.price_per_hour = "3.6/h".parse().ok();
        let mut capacity = Capacity {
            rate_per_s: Some(9.0),
            passing_step: Some(0),
            range: Some([9.0, 10.0]),
            ..Capacity::default()
        };
        size(&mut capacity, &run, "40/s".parse().ok());
        assert_eq!(capacity.replicas, Some(9));
        assert_eq!(
            capacity.summary,
            " A rate of 40/s needs 9 replicas, with 1% headroom. That costs 32.40 an hour, or 2.25 for a million output tokens."
        );
        assert!((run.cost_per_million_output_tokens(&run.steps[0]).unwrap() - 20.0).abs() < 1e-9);
    }
}
