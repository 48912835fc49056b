//! `corrupt-output`: answers turn to garbage, or hold another request's text.

use crate::analysis::findings::prelude::*;
use crate::analysis::judge::{flawed, garbage, lightest};
use crate::data::answer::Flaw;

#[distributed_slice(RULES)]
pub static RULE: Rule =
    Rule::of_requests("corrupt-output", judge).tested_by(&[Ladder, Prefixes, HangUps]).always_judged();

fn judge(scope: &Scope) -> Outcome {
    let Some((flaw, steps)) = garbage(&scope.steps) else {
        let answers: u64 = scope.steps.iter().map(|step| step.summary.requests.ok).sum();
        let users = scope.of(&[Ladder]).iter().map(|step| step.summary.peak_in_flight).max();
        let users = users.ok_or("no answers were checked under load")?;
        return passed(format!(
            "none of {answers} answers, at up to {users} in flight, was garbage or held another's marker"
        ));
    };
    let lightest = lightest(&scope.steps);
    let ((count, answers), (alone, few)) = (flawed(&steps, flaw), flawed(&lightest, flaw));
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
    let first = steps.iter().min_by_key(|step| step.summary.peak_in_flight).unwrap_or(&steps[0]);
    let mut place = match first.plan.experiment {
        Some(Prefixes) => "on cache hits".into(),
        Some(HangUps) => "after hang-ups".into(),
        _ => format!("from {} on", title(first)),
    };
    if lightest.len() < scope.steps.len() {
        place += &format!(", against {alone} of {few} at the lightest load");
    }
    let message = format!(
        "{count} of {answers} answers {what}, {place}. {cause}. Latency and throughput count them as successes."
    );
    let advice = "Run again with --save-text and read the answers whose record has a `flaw`. Then try the server \
                  without a quantised KV cache, prefix caching, speculation and GPU graphs, one at a time.";
    let example =
        all_finished(&steps).find(|record| record.flaw == Some(flaw)).and_then(|one| one.request_id.as_ref());
    let evidence = json!({"flaw": flaw, "flawed": count, "answers": answers, "at_lightest_load": [alone, few], "request_id": example});
    Ok(Finding::new(message, advice, evidence, &steps)
        .into_error()
        .costing(count as f64 / answers as f64, "those answers"))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;
    use crate::data::answer::Flaw;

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
