//! `prefix-cache-hit`: prompts that were meant to be new were served from a cache.

use serde_json::json;

use crate::analysis::findings::advice::settings;
use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, title};
use crate::analysis::stats::Step;
use crate::data::experiment::Experiment;
use crate::data::server_notes::Software::*;

/// Random prompts now and then begin with the same word or two.
const CHANCE_TOKENS: f64 = 4.0;
const NOTABLE_SHARE: f64 = 0.1;

pub fn judge(scope: &Scope) -> Outcome {
    let (steps, template) = (scope.of(Experiment::Serial), scope.target.calibration.overhead);
    let hits: Vec<(&Step, f64)> =
        steps.iter().filter_map(|step| Some((*step, unplanned_share(template, step)?))).collect();
    let Some(&(step, share)) = hits.iter().max_by(|a, b| a.1.total_cmp(&b.1)) else {
        return if steps.iter().any(|step| step.summary.cached_tokens.is_some()) {
            Outcome::Passed("no new prompt was counted as cached".into())
        } else {
            Outcome::unknown("the server does not count cached tokens")
        };
    };
    if !may_repeat(scope, step) {
        return Outcome::unknown(
            "the server counts prompts as cached that are certainly new, as one with a separate prefill does",
        );
    }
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
            "Use more rows or synthetic prompts, restart the server between runs, or turn its cache off{}.",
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

/// Random words are never sent twice. Text from a file may be, and `--extra-body` may replace or precede the prompt.
fn may_repeat(scope: &Scope, step: &Step) -> bool {
    const PROMPT_FIELDS: [&str; 7] =
        ["prompt", "messages", "input", "inputs", "text_input", "system", "tools"];
    let (workload, extra) = (&step.plan.workload, scope.target.extra_body.as_ref());
    workload.dataset.is_some()
        || workload.corpus.is_some()
        || extra.is_some_and(|body| PROMPT_FIELDS.iter().any(|field| body.get(field).is_some()))
}

fn unplanned_share(template: f64, step: &Step) -> Option<f64> {
    let (mut unplanned, mut input) = (0.0, 0.0);
    // Tools stand before every prompt, at a length that only the server knows.
    for record in
        step.sample.iter().filter(|record| record.is_ok() && record.turn == 0 && record.tool_calls.is_none())
    {
        if let Some((cached, tokens)) = record.cached_tokens.zip(record.input_tokens) {
            unplanned +=
                (f64::from(cached) - template - f64::from(record.shared_tokens) - CHANCE_TOKENS).max(0.0);
            input += f64::from(tokens);
        }
    }
    (unplanned > NOTABLE_SHARE * input).then(|| unplanned / input.max(1.0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::run::Run;
    use crate::data::record::Record;

    fn find(run: &Run) -> Vec<Details> {
        Scope::each(run).filter_map(|scope| judge(&scope).details()).collect()
    }

    fn findings(cached: u32, shared_tokens: u32) -> Vec<Details> {
        let record = Record {
            input_tokens: Some(200),
            cached_tokens: Some(cached),
            shared_tokens,
            ..Record::streamed_at(0, [1, 2])
        };
        let mut run = Run::of(vec![(Default::default(), vec![record])]);
        run.header.plan.targets[0].calibration.overhead = 30.0;
        assert!(find(&run).is_empty(), "random words cannot have been seen");
        run.header.plan.targets[0].extra_body = Some(json!({"prompt": "always the same"}));
        find(&run)
    }

    #[test]
    fn a30_only_unplanned_hits_are_reported() {
        insta::assert_snapshot!(findings(194, 0)[0].message, @"At concurrency 1, the server took 80% of the prompt tokens from its cache, beyond the template and any prefix shared on purpose. It has seen these prompts before, so TTFT and throughput flatter it.");
        assert!(findings(31, 0).is_empty());
        assert!(findings(180, 150).is_empty());
    }
}
