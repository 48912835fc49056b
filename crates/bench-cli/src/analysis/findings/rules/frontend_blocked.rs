//! `frontend-blocked`: while the frontend handles a large request, it sends no tokens and answers nothing else.

use crate::analysis::findings::prelude::*;
use crate::analysis::findings::remedy::settings;
use crate::analysis::findings::signals::injection::Injection;
use crate::data::experiment::Experiment;

#[distributed_slice(RULES)]
pub static RULE: Rule =
    Rule::of_load("frontend-blocked", judge).tested_by(&[Experiment::Injection, Ladder]).harms(&[Gaps]);

/// Whether the pause would be a finding, if it came again. Any frontend needs some time to parse a long prompt.
pub fn is_suspect(injection: &Injection) -> bool {
    injection.is_long(injection.frontend_pause_ms, HICCUP_MS)
}

fn judge(scope: &Scope) -> Outcome {
    let all = Injection::longest(scope, |one| one.frontend_pause_ms)?;
    let Injection { tokens, frontend_pause_ms: pause_ms, wait_ms, .. } = all[0];
    let health_ms = least(all.iter().filter_map(|one| one.health_check_ms));
    if !is_suspect(&all[0]) {
        let held =
            milliseconds(health_ms.ok_or("no health check was answered while a long prompt was read")?);
        return passed(format!(
            "health checks were held for at most {held} during a prompt of {tokens} tokens"
        ));
    }
    all.get(1).ok_or("the frontend stood still, but only one long prompt was read")?;
    let steps: Vec<&Step> = all.iter().map(|one| one.step).collect();
    rule_out_lag(&steps, |step| has_stalled(step, pause_ms))?;
    let witness = match health_ms.filter(|ms| 2.0 * ms >= pause_ms) {
        Some(ms) => format!("a health check hung for {}", milliseconds(ms)),
        None => "the tokens that had been made meanwhile then came at once".into(),
    };
    let message = format!(
        "When a prompt of {tokens} tokens arrived, running streams froze for {} and {witness}. The pause is not the \
         engine's: the frontend's event loop is blocked, most likely by tokenizing or templating.",
        milliseconds(pause_ms)
    );
    let advice = format!(
        "Check that the fast tokenizer is in use, and run more frontend processes{}. If a gateway counts tokens, \
         measure without it.",
        settings(scope, &[(Vllm, "--api-server-count"), (Sglang, "--tokenizer-worker-num")])
    );
    let evidence = json!({"prompt_tokens": tokens, "pause_ms": pause_ms, "health_check_ms": health_ms});
    Ok(Finding::new(message, advice, evidence, &steps).costing(pause_ms / wait_ms, "that prompt's TTFT"))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    /// A stream stands still from 100 ms to 900 ms, while a prompt waits and a health check takes `health_ms`.
    fn frozen(catches_up: bool, health_ms: u64) -> Run {
        let chunk_ms = |token: u64| match 10 * token {
            at @ ..=100 => at,
            at if catches_up => at.max(900),
            at => at + 790,
        };
        let records = vec![request(0, 32, (1..120).map(chunk_ms)), request(101, 8000, [1000, 1010])];
        let mut run = Run::of(vec![(closed(2, 32, 2), records); 2]);
        run.steps
            .iter_mut()
            .for_each(|step| step.health_checks = [(0, 0), (110_000, 110_000 + 1000 * health_ms)].into());
        run
    }

    #[test]
    fn a_hung_health_check_or_a_catch_up_tells_the_frontend_from_the_engine() {
        insta::assert_snapshot!(wording(&frozen(false, 790)));
        assert_eq!(codes(&frozen(true, 2)), ["frontend-blocked"]);
        assert_eq!(codes(&frozen(false, 2)), ["prefill-stall"]);
    }
}
