//! `corrupt-output`: answers turn to garbage, or hold another request's text.

use crate::analysis::findings::prelude::*;
use crate::analysis::judge::{flawed, garbage, lightest};
use crate::data::answer::Flaw::*;

rule!("corrupt-output", EachRequest(judge), experiments: &[Ladder, Prefixes, HangUps], is_always_judged: true);

fn judge(scope: &Scope) -> Outcome {
    let Some((flaw, steps)) = garbage(&scope.steps) else {
        let answers: u64 = scope.steps.iter().map(|step| step.requests.ok).sum();
        let users = scope.of(&[Ladder]).iter().map(|step| step.peak_in_flight).max();
        let users = users.ok_or("no answers were checked under load")?;
        pass!("none of {answers} answers, at up to {users} in flight, was garbage or held another's marker");
    };
    let lightest = lightest(&scope.steps);
    let ((count, answers), (alone, few)) = (flawed(&steps, flaw), flawed(&lightest, flaw));
    let (what, cause) = match flaw {
        ForeignMarker => ("held another request's marker", "The server leaks text between users"),
        Degenerate => ("ran into `!!!!` or the like", "Sampling gives that once the logits are not numbers"),
        Noise => ("were mostly symbols or a mix of scripts", "Load changes what the model computes"),
        Repetition => ("ended in one piece repeated", "Load changes what the model computes"),
    };
    let first = steps.iter().min_by_key(|step| step.peak_in_flight).unwrap_or(&steps[0]);
    let mut place = match first.plan.experiment {
        Some(Prefixes) => "on cache hits".into(),
        Some(HangUps) => "after hang-ups".into(),
        _ => format!("from {} on", title(first)),
    };
    if lightest.len() < scope.steps.len() {
        place += &format!(", against {alone} of {few} at the lightest load");
    }
    let hidden = "Latency and throughput count them as successes";
    let message = format!("{count} of {answers} answers {what}, {place}. {cause}. {hidden}.");
    let advice = "Run again with --save-text and read the answers whose record has a `flaw`. Then try the server \
                  without a quantised KV cache, prefix caching, speculation and GPU graphs, one at a time.";
    let example = all_finished(&steps).find(|one| one.flaw == Some(flaw)).map(|one| &one.request_id);
    let evidence = json!({"flaw": flaw, "flawed": count, "answers": answers, "at_lightest_load": [alone, few], "request_id": example});
    let finding = Finding::new(message, advice, evidence, &steps).into_error();
    Ok(finding.costing(count as f64 / answers as f64, "those answers"))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;
    use crate::data::answer::Flaw;

    /// 40 answers for one user and 40 for as many users, of which so many have the flaw.
    fn answers(flaw: Flaw, flawed: [usize; 2]) -> Run {
        let mut steps = [in_turn(40, 32, 2, |_, n| 20 + 10 * n), burst(40, 32, 2, |_, n| 20 + 10 * n)];
        let records = steps.iter_mut().zip(flawed).flat_map(|((_, records), flawed)| &mut records[..flawed]);
        records.for_each(|record| record.flaw = Some(flaw));
        run_of(steps)
    }

    #[test]
    fn garbage_counts_by_itself_and_repetition_only_as_a_shift() {
        assert_snapshot!(wording(&answers(Flaw::Degenerate, [0, 5])));
        assert_eq!(codes(&answers(Flaw::ForeignMarker, [0, 1])), ["corrupt-output"]);
        assert_eq!(codes(&answers(Flaw::Repetition, [1, 25])), ["corrupt-output"]);
        assert_eq!(codes(&answers(Flaw::Repetition, [18, 25])), NOTHING);
        assert_eq!(codes(&answers(Flaw::Repetition, [0, 4])), NOTHING);
    }
}
