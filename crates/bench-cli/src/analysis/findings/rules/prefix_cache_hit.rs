//! `prefix-cache-hit`: prompts that were meant to be new were served from a cache.

use crate::analysis::findings::prelude::*;

rule!("prefix-cache-hit", EachRequest(judge), experiments: &[Serial], harms: &[Waits]);

fn judge(scope: &Scope) -> Outcome {
    let all = scope.of(&[Serial]);
    let steps = all.those(|step| step.unplanned_hit_share > Some(NOTABLE_UNPLANNED_SHARE));
    let worst = highest(all.each(|step| Some((step, step.unplanned_hit_share?))), |(_, share)| *share);
    let Some((step, share)) = worst.filter(|_| !steps.is_empty()) else {
        let doubt = all.iter().flat_map(|own| &own.disagreements).find(|own| own.about == Subject::CacheHits);
        doubt.map_or(Ok(()), |doubt| Err(&doubt.seen))?;
        require!(worst.is_some(), "the server does not count cached tokens");
        pass!("no new prompt was counted as cached");
    };
    let (title, percent, off) = (title(step), share * 100.0, flags(scope, Change::PrefixCache(false), &[]));
    let message = format!(
        "At {title}, the server took {percent:.0}% of the prompt tokens from its cache, beyond the template and any \
         prefix shared on purpose. It has seen these prompts before, so TTFT and throughput flatter it."
    );
    let new_prompts = "Leave out --verbatim, use more rows or synthetic prompts";
    let advice = format!("{new_prompts}, restart the server between runs, or turn its cache off{off}.");
    let evidence = json!({"unplanned_share": share, "cached_tokens": step.cached_tokens});
    Ok(Finding::new(message, advice, evidence, &steps))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    fn found(cached: u32, shared_tokens: u32, extra_body: Option<Value>) -> Option<Finding> {
        let record = Record { cached_tokens: Some(cached), shared_tokens, ..request(0, 200, [1, 2]) };
        let mut run = run_of([Measured::default()]);
        let target = &mut run.header.plan.targets[0];
        (target.calibration.overhead, target.extra_body) = (26.0, extra_body);
        run.steps = vec![Step::of(run.plan(), 0, vec![record])];
        super::judge(&Scope::each(&run).next()?).ok()
    }

    #[test]
    fn a30_only_unplanned_hits_are_reported() {
        let fixed = || Some(json!({"prompt": "always the same"}));
        assert_snapshot!(found(194, 0, fixed()).unwrap().message, @"At concurrency 1, the server took 80% of the prompt tokens from its cache, beyond the template and any prefix shared on purpose. It has seen these prompts before, so TTFT and throughput flatter it.");
        assert_eq!([found(31, 0, fixed()), found(180, 150, fixed())], [None, None]);
        assert_eq!(found(194, 0, None), None, "random words cannot have been seen");
    }
}
