//! `prefix-cache-hit`: prompts that were meant to be new were served from a cache.

use crate::analysis::findings::prelude::*;
use crate::analysis::findings::remedy::flags;
use crate::analysis::stats::{NOTABLE_UNPLANNED_SHARE, Subject};
use crate::data::what_if::Change;

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_requests("prefix-cache-hit", judge).tested_by(&[Serial]).harms(&[Waits]);

fn judge(scope: &Scope) -> Outcome {
    let (mut steps, share) = (scope.of(&[Serial]), |step: &Step| step.summary.unplanned_hit_share);
    let worst =
        steps.iter().filter_map(|step| Some((*step, share(step)?))).max_by(|a, b| a.1.total_cmp(&b.1));
    let Some((step, unplanned)) = worst.filter(|(_, share)| *share > NOTABLE_UNPLANNED_SHARE) else {
        let doubt = steps
            .iter()
            .flat_map(|step| &step.summary.disagreements)
            .find(|one| one.about == Subject::CacheHits);
        doubt.map_or(Ok(()), |doubt| Err(&doubt.seen))?;
        return worst.map_or(Err("the server does not count cached tokens".into()), |_| {
            passed("no new prompt was counted as cached")
        });
    };
    steps.retain(|step| share(step) > Some(NOTABLE_UNPLANNED_SHARE));
    let (title, percent) = (title(step), unplanned * 100.0);
    let message = format!(
        "At {title}, the server took {percent:.0}% of the prompt tokens from its cache, beyond the template and any \
         prefix shared on purpose. It has seen these prompts before, so TTFT and throughput flatter it."
    );
    let advice = format!(
        "Leave out --verbatim, use more rows or synthetic prompts, restart the server between runs, or turn its cache off{}.",
        flags(scope, Change::PrefixCache(false), &[])
    );
    Ok(Finding::new(
        message,
        advice,
        json!({"unplanned_share": unplanned, "cached_tokens": step.summary.cached_tokens}),
        &steps,
    ))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    fn findings(cached: u32, shared_tokens: u32) -> Vec<Finding> {
        let record = Record { cached_tokens: Some(cached), shared_tokens, ..request(0, 200, [1, 2]) };
        let find = |extra_body| {
            let mut run = Run::of(vec![(Default::default(), Vec::new())]);
            let target = &mut run.header.plan.targets[0];
            (target.calibration.overhead, target.extra_body) = (26.0, extra_body);
            run.steps = vec![Step::of(run.plan(), 0, vec![record.clone()])];
            Scope::each(&run).filter_map(|scope| super::judge(&scope).ok()).collect::<Vec<_>>()
        };
        assert!(find(None).is_empty(), "random words cannot have been seen");
        find(Some(json!({"prompt": "always the same"})))
    }

    #[test]
    fn a30_only_unplanned_hits_are_reported() {
        insta::assert_snapshot!(findings(194, 0)[0].message, @"At concurrency 1, the server took 80% of the prompt tokens from its cache, beyond the template and any prefix shared on purpose. It has seen these prompts before, so TTFT and throughput flatter it.");
        assert!(findings(31, 0).is_empty());
        assert!(findings(180, 150).is_empty());
    }
}
