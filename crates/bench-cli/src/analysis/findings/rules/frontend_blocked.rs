//! `frontend-blocked`: while the frontend handles a large request, it sends no tokens and answers nothing else.

use crate::analysis::findings::prelude::*;

rule!("frontend-blocked", EachLoad(judge), experiments: &[Experiment::Injection, Ladder], harms: &[Gaps]);

/// Whether the pause would be a finding, if it came again. Any frontend needs some time to parse a long prompt.
pub fn is_suspect(injection: &Injection) -> bool {
    injection.is_long(injection.frontend_pause_ms, HICCUP_MS)
}

fn judge(scope: &Scope) -> Outcome {
    let all = Injection::longest(scope, |one| one.frontend_pause_ms)?;
    let Injection { tokens, frontend_pause_ms: pause_ms, wait_ms, .. } = all[0];
    let (health_ms, steps) = (least(all.each(|one| one.health_check_ms)), all.each(|one| Some(one.step)));
    let (pause, held) = (milliseconds(pause_ms), health_ms.map(milliseconds));
    if !is_suspect(&all[0]) {
        let held = held.ok_or("no health check was answered while a long prompt was read")?;
        pass!("health checks were held for at most {held} during a prompt of {tokens} tokens");
    }
    require!(all.len() > 1, "the frontend stood still, but only one long prompt was read");
    rule_out_lag(&steps, |step| has_stalled(step, pause_ms))?;
    let hung = held.filter(|_| health_ms >= Some(pause_ms / 2.0));
    let witness = hung.map(|hung| format!("a health check hung for {hung}"));
    let witness = witness.unwrap_or("the tokens that had been made meanwhile then came at once".into());
    let message = format!(
        "When a prompt of {tokens} tokens arrived, running streams froze for {pause} and {witness}. The pause is not \
         the engine's: the frontend's event loop is blocked, most likely by tokenizing or templating."
    );
    let more = settings(scope, &[(Vllm, "--api-server-count"), (Sglang, "--tokenizer-worker-num")]);
    let advice = format!("Check that the fast tokenizer is in use, and run more frontend processes{more}.");
    let advice = advice + " If a gateway counts tokens, measure without it.";
    let evidence = json!({"prompt_tokens": tokens, "pause_ms": pause_ms, "health_check_ms": health_ms});
    Ok(Finding::new(message, advice, evidence, &steps).costing(pause_ms / wait_ms, "that prompt's TTFT"))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    /// A stream stands still from 100 ms to 900 ms, while a prompt waits and a health check takes `health_ms`.
    fn frozen(catches_up: bool, health_ms: u64) -> Run {
        let late = |at: u64| if catches_up { at.max(900) } else { at + 790 };
        let chunk_ms = |token: u64| if token <= 10 { 10 * token } else { late(10 * token) };
        let records = vec![request(0, 32, (1..120).map(chunk_ms)), request(101, 8000, [1000, 1010])];
        let mut run = Run::of(vec![(closed(2, 32, 2), records); 2]);
        let checks = [(0, 0), (110_000, 110_000 + 1000 * health_ms)];
        run.steps.iter_mut().for_each(|step| step.health_checks = checks.into());
        run
    }

    #[test]
    fn a_hung_health_check_or_a_catch_up_tells_the_frontend_from_the_engine() {
        assert_snapshot!(wording(&frozen(false, 790)));
        assert_eq!(codes(&frozen(true, 2)), ["frontend-blocked"]);
        assert_eq!(codes(&frozen(false, 2)), ["prefill-stall"]);
    }
}
