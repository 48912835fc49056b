//! `corrupt-output`: answers turn to garbage, or hold another request's text.
//!
//! Equal answers prove nothing, and a weak model repeats itself at any load. So only what no healthy model writes
//! counts by itself, and the rest only as a shift against the lightest load.

use serde_json::json;
use statrs::distribution::{DiscreteCDF, Hypergeometric};

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, finished, numbers, title};
use crate::analysis::stats::Step;
use crate::data::answer::Flaw;
use crate::data::experiment::Experiment;

/// A model may write a row of exclamation marks once or twice.
const FEWEST_FLAWED: u64 = 3;
const LEAST_DEGENERATE_SHARE: f64 = 0.005;
/// A shift must at least double the share of flawed answers, to this share, and be no likelier than this by chance.
const LEAST_SHIFTED_SHARE: f64 = 0.05;
const MOST_CHANCE: f64 = 1e-4;
/// Up to so many in flight is light, whatever the run's lightest step was.
const LIGHT_LOAD: u64 = 4;
/// An answer of this length shows noise as well as any longer one.
const CHARS_TO_SHOW_NOISE: f64 = 100.0;

fn flawed(step: &Step, flaw: Flaw) -> u64 {
    step.summary.flawed_answers.get(&flaw).copied().unwrap_or(0)
}

pub fn judge(scope: &Scope) -> Outcome {
    let showing =
        |flaw| -> Vec<&Step> { scope.steps.iter().copied().filter(|step| flawed(step, flaw) > 0).collect() };
    let leaking = showing(Flaw::ForeignMarker);
    if !leaking.is_empty() {
        return Outcome::Found(finding(scope, Flaw::ForeignMarker, &leaking));
    }
    let degenerate = showing(Flaw::Degenerate);
    let (count, answers) = totals(&degenerate, Flaw::Degenerate);
    if count >= FEWEST_FLAWED && count as f64 >= LEAST_DEGENERATE_SHARE * answers as f64 {
        return Outcome::Found(finding(scope, Flaw::Degenerate, &degenerate));
    }
    for flaw in [Flaw::Noise, Flaw::Repetition] {
        let mut shifted = showing(flaw);
        shifted.retain(|step| has_shifted(scope, step, flaw));
        if !shifted.is_empty() {
            return Outcome::Found(finding(scope, flaw, &shifted));
        }
    }
    let answers: u64 = scope.steps.iter().map(|step| step.summary.requests.ok).sum();
    match scope.of(Experiment::Ladder).iter().map(|step| step.summary.peak_in_flight).max() {
        Some(users) => Outcome::Passed(format!(
            "none of {answers} answers, at up to {users} in flight, was garbage or held another's marker"
        )),
        None => Outcome::unknown("no answers were checked under load"),
    }
}

/// The flawed answers of the steps, and all.
fn totals(steps: &[&Step], flaw: Flaw) -> (u64, u64) {
    (
        steps.iter().map(|step| flawed(step, flaw)).sum(),
        steps.iter().map(|step| step.summary.requests.ok).sum(),
    )
}

fn lightest<'a>(scope: &Scope<'a>) -> Vec<&'a Step> {
    let least = scope.steps.iter().map(|step| step.summary.peak_in_flight).min().unwrap_or(0);
    scope.steps.iter().copied().filter(|step| step.summary.peak_in_flight <= least.max(LIGHT_LOAD)).collect()
}

fn has_shifted(scope: &Scope, step: &Step, flaw: Flaw) -> bool {
    // The longer a weak model goes on, and the more random words it was given, the sooner it loses its way.
    let lengths = step.summary.mean_lengths;
    let chars = |step: &Step| step.lengths.output_chars.mean();
    let is_comparable = |light: &&Step| {
        let own = light.summary.mean_lengths;
        let is_as_long = match flaw {
            Flaw::Noise => chars(light) >= chars(step).map(|chars| 0.9 * chars.min(CHARS_TO_SHOW_NOISE)),
            _ => {
                own.output >= lengths.output.map(|tokens| 0.9 * tokens)
                    && own.input >= lengths.input.map(|tokens| 0.5 * tokens)
            }
        };
        is_as_long && 2 * light.summary.peak_in_flight <= step.summary.peak_in_flight
    };
    let light: Vec<&Step> = lightest(scope).into_iter().filter(is_comparable).collect();
    let ((before, few), (now, many)) = (totals(&light, flaw), totals(&[step], flaw));
    let share = now as f64 / many.max(1) as f64;
    // Were the flawed answers spread at random over both, would the light steps have got so few?
    let chance = Hypergeometric::new(few + many, before + now, few).map_or(1.0, |spread| spread.cdf(before));
    now >= FEWEST_FLAWED
        && share >= LEAST_SHIFTED_SHARE.max(2.0 * before as f64 / few.max(1) as f64)
        && chance <= MOST_CHANCE
}

fn finding(scope: &Scope, flaw: Flaw, steps: &[&Step]) -> Details {
    let ((count, answers), (alone, few)) = (totals(steps, flaw), totals(&lightest(scope), flaw));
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
    let light = if lightest(scope).len() < scope.steps.len() {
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
