//! `frontend-blocked`: while the frontend handles a large request, it sends no tokens and answers nothing else.

use serde_json::json;

use crate::analysis::findings::advice::settings;
use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, least, numbers, stall_explains};
use crate::analysis::findings::signals::clumps::clumps;
use crate::analysis::findings::signals::injection::{Injection, Injections, quietest};
use crate::analysis::stats::Step;
use crate::data::experiment::Experiment;
use crate::data::server_notes::Software::*;
use crate::data::text::milliseconds;

/// Any frontend needs some tens of milliseconds to parse a long prompt.
const NOTICEABLE_MS: f64 = 150.0;

/// Whether the pause would be a finding, if it came again.
pub fn is_suspect(injection: &Injection) -> bool {
    injection.frontend_pause_ms >= NOTICEABLE_MS.max(4.0 * injection.usual_gap_ms)
}

pub fn judge(scope: &Scope) -> Outcome {
    let mut steps = scope.of_any(&[Experiment::Injection, Experiment::GivenLoad]);
    steps.retain(|step| clumps(step).is_none());
    let pause_ms = |one: &Injection| one.frontend_pause_ms;
    let Some((all, long)) =
        Injections::of(&steps).and_then(|all| quietest(&all.long, pause_ms).map(|long| (all, long)))
    else {
        return Outcome::unknown("no long prompt was read while another stream could be seen running");
    };
    let health_ms = least(all.long.iter().filter_map(|one| one.health_check_ms));
    if !is_suspect(&long) {
        return match health_ms.map(milliseconds) {
            Some(ms) => Outcome::Passed(format!(
                "health checks were held for at most {ms} during a prompt of {} tokens",
                long.tokens
            )),
            None => Outcome::unknown("no health check was answered while a long prompt was read"),
        };
    }
    if all.long.len() < 2 {
        return Outcome::unknown("the frontend stood still, but only one long prompt was read");
    }
    let witness = match health_ms.filter(|ms| 2.0 * ms >= long.frontend_pause_ms) {
        Some(ms) => format!("a health check hung for {}", milliseconds(ms)),
        None => "the tokens that had been made meanwhile then came at once".into(),
    };
    let steps: Vec<&Step> = all.long.iter().map(|one| one.step).collect();
    let finding = Details {
        severity: Severity::Warning,
        message: format!(
            "When a prompt of {} tokens arrived, running streams froze for {} and {witness}. The pause is not the \
             engine's: the frontend's event loop is blocked, most likely by tokenizing or templating.",
            long.tokens,
            milliseconds(long.frontend_pause_ms)
        ),
        evidence: json!({"prompt_tokens": long.tokens, "pause_ms": long.frontend_pause_ms, "health_check_ms": health_ms}),
        advice: format!(
            "Check that the fast tokenizer is in use, and run more frontend processes{}. If a gateway counts tokens, \
             measure without it.",
            settings(scope, &[(Vllm, "--api-server-count"), (Sglang, "--tokenizer-worker-num")])
        ),
        steps: numbers(&steps),
    };
    let finding = finding.costing(long.frontend_pause_ms / long.wait_ms, "that prompt's TTFT");
    Outcome::found_unless(stall_explains(&steps, long.frontend_pause_ms), finding)
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, request, wording};
    use crate::analysis::run::Run;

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
