//! `corrupt-output`: answers turn to garbage, or hold another request's text.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, finished, numbers, title};
use crate::analysis::judge::{flawed, garbage, lightest};
use crate::analysis::stats::Step;
use crate::data::answer::Flaw;
use crate::data::experiment::Experiment;

pub fn judge(scope: &Scope) -> Outcome {
    if let Some((flaw, steps)) = garbage(&scope.steps) {
        return Outcome::Found(finding(scope, flaw, &steps));
    }
    let answers: u64 = scope.steps.iter().map(|step| step.summary.requests.ok).sum();
    match scope.of(Experiment::Ladder).iter().map(|step| step.summary.peak_in_flight).max() {
        Some(users) => Outcome::Passed(format!(
            "none of {answers} answers, at up to {users} in flight, was garbage or held another's marker"
        )),
        None => Outcome::unknown("no answers were checked under load"),
    }
}

fn finding(scope: &Scope, flaw: Flaw, steps: &[&Step]) -> Details {
    let lightest = lightest(&scope.steps);
    let ((count, answers), (alone, few)) = (flawed(steps, flaw), flawed(&lightest, flaw));
    let first = steps.iter().min_by_key(|step| step.summary.peak_in_flight).unwrap_or(&steps[0]);
    let (what, cause) = match flaw {
        Flaw::ForeignMarker => (
            "held the marker of another request's prompt",
            "Requests read each other's KV cache or output, which leaks one user's text to another",
        ),
        Flaw::Degenerate => {
            ("ran into `!!!!` or the like", "That is what sampling gives once the logits are not numbers")
        }
        Flaw::Noise => ("were mostly symbols or a mix of scripts", "Load changes what the model computes"),
        Flaw::Repetition => ("ended in one piece repeated", "Load changes what the model computes"),
    };
    let place = match first.plan.experiment {
        Some(Experiment::Prefixes) => "on cache hits".into(),
        Some(Experiment::HangUps) => "after hang-ups".into(),
        _ => format!("from {} on", title(first)),
    };
    let light = if lightest.len() < scope.steps.len() {
        format!(", against {alone} of {few} at the lightest load")
    } else {
        String::new()
    };
    let example = steps.iter().flat_map(|step| finished(step)).find(|record| record.flaw == Some(flaw));
    Details {
        severity: Severity::Error,
        message: format!("{count} of {answers} answers {what}, {place}{light}. {cause}. Latency and throughput count them as successes."),
        evidence: json!({"flaw": flaw, "flawed": count, "answers": answers, "at_lightest_load": [alone, few],
                         "request_id": example.and_then(|record| record.request_id.as_ref())}),
        advice: "Run again with --save-text and read the answers whose record has a `flaw`. Then try the server \
                 without a quantised KV cache, prefix caching, speculation and GPU graphs, one at a time."
            .into(),
        steps: numbers(steps),
    }
    .costing(count as f64 / answers.max(1) as f64, "those answers")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::findings::fixtures::{closed, codes, request, wording};
    use crate::analysis::run::Run;
    use crate::data::record::Record;

    /// 40 answers for one user and 40 for as many users, of which so many have the flaw.
    fn answers(flaw: Flaw, flawed: [u64; 2]) -> Run {
        let step = |users: u32, flawed: u64| {
            let start = |n: u64| if users == 1 { 100 * n } else { 0 };
            let record = |n| Record {
                flaw: (n < flawed).then_some(flaw),
                ..request(start(n), 32, [start(n) + 20, start(n) + 30])
            };
            (closed(users, 32, 2), (0..40).map(record).collect())
        };
        Run::of(vec![step(1, flawed[0]), step(40, flawed[1])])
    }

    #[test]
    fn garbage_counts_by_itself_and_repetition_only_as_a_shift() {
        insta::assert_snapshot!(wording(&answers(Flaw::Degenerate, [0, 5])));
        assert_eq!(codes(&answers(Flaw::ForeignMarker, [0, 1])), ["corrupt-output"]);
        assert_eq!(codes(&answers(Flaw::Repetition, [1, 25])), ["corrupt-output"]);
        assert_eq!(codes(&answers(Flaw::Repetition, [18, 25])), [""; 0]);
        assert_eq!(codes(&answers(Flaw::Repetition, [0, 4])), [""; 0]);
    }
}
