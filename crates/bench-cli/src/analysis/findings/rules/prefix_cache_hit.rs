//! `prefix-cache-hit`: prompts that were meant to be new were served from a cache.

use serde_json::json;

use crate::analysis::findings::advice::settings;
use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, title};
use crate::analysis::stats::{NOTABLE_UNPLANNED_SHARE, Step, Subject};
use crate::data::experiment::Experiment;
use crate::data::server_notes::Software::*;

pub fn judge(scope: &Scope) -> Outcome {
    let steps = scope.of(Experiment::Serial);
    let shares = || steps.iter().filter_map(|step| Some((*step, step.summary.unplanned_hit_share?)));
    let hits: Vec<(&Step, f64)> = shares().filter(|(_, share)| *share > NOTABLE_UNPLANNED_SHARE).collect();
    let Some(&(step, share)) = hits.iter().max_by(|a, b| a.1.total_cmp(&b.1)) else {
        let disagreements = || steps.iter().flat_map(|step| &step.summary.disagreements);
        return match disagreements().find(|one| one.about == Subject::CacheHits) {
            Some(disagreement) => Outcome::unknown(&disagreement.seen),
            None if shares().next().is_some() => {
                Outcome::Passed("no new prompt was counted as cached".into())
            }
            None => Outcome::unknown("the server does not count cached tokens"),
        };
    };
    Outcome::Found(Details {
        severity: Severity::Warning,
        message: format!(
            "At {}, the server took {:.0}% of the prompt tokens from its cache, beyond the template and any prefix \
             shared on purpose. It has seen these prompts before, so TTFT and throughput flatter it.",
            title(step),
            share * 100.0
        ),
        evidence: json!({"unplanned_share": share, "cached_tokens": step.summary.cached_tokens}),
        advice: format!(
            "Leave out --verbatim, use more rows or synthetic prompts, restart the server between runs, or turn its cache off{}.",
            settings(
                scope,
                &[
                    (Vllm, "--no-enable-prefix-caching"),
                    (Sglang, "--disable-radix-cache"),
                    (LlamaCpp, r#"--extra-body '{"cache_prompt":false}'"#),
                ]
            )
        ),
        steps: hits.iter().map(|(step, _)| step.summary.step).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::findings::fixtures::request;
    use crate::analysis::run::Run;
    use crate::data::record::Record;

    fn findings(cached: u32, shared_tokens: u32) -> Vec<Details> {
        let record = Record { cached_tokens: Some(cached), shared_tokens, ..request(0, 200, [1, 2]) };
        let find = |extra_body| {
            let mut run = Run::of(vec![(Default::default(), Vec::new())]);
            let target = &mut run.header.plan.targets[0];
            (target.calibration.overhead, target.extra_body) = (26.0, extra_body);
            run.steps = vec![Step::of(run.plan(), 0, vec![record.clone()])];
            Scope::each(&run).filter_map(|scope| judge(&scope).details()).collect::<Vec<_>>()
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
