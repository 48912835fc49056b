//! `abandoned-work`: requests run on after their clients have hung up, and new ones wait for them.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{Scope, first_output_ms, least, numbers, stall_explains};
use crate::analysis::stats::{Step, mean};
use crate::data::experiment::Experiment;
use crate::data::record;
use crate::data::text::milliseconds;
use crate::data::units::to_ms;

/// A step of requests that hang up, and one more that comes after them.
struct Trial<'a> {
    step: &'a Step,
    abandoned: usize,
    tokens: u32,
    wait_ms: f64,
}

pub fn judge(scope: &Scope) -> Outcome {
    if !scope.is_diagnosis() {
        return Outcome::unknown("no client hung up on purpose");
    }
    let steps = scope.of(Experiment::HangUps);
    let alone =
        steps.iter().filter(|step| step.summary.peak_in_flight == 1 && step.summary.requests.cut_off == 0);
    let idle_ms = least(alone.flat_map(|step| &step.sample).filter_map(first_output_ms));
    let mut trials: Vec<Trial> = steps.iter().filter_map(|step| trial(step)).collect();
    let (Some(idle_ms), Some(abandoned)) = (idle_ms, trials.last().map(|trial| trial.abandoned)) else {
        return Outcome::unknown("the answers ended before their clients could hang up");
    };
    trials.retain(|trial| trial.abandoned == abandoned);
    // Noise lengthens waits, so the shortest at each length stands for it.
    let quickest = |tokens: Option<u32>| {
        trials
            .iter()
            .filter(|trial| Some(trial.tokens) == tokens)
            .min_by(|a, b| a.wait_ms.total_cmp(&b.wait_ms))
    };
    let lengths = || trials.iter().map(|trial| trial.tokens);
    let (Some(short), Some(long)) = (quickest(lengths().min()), quickest(lengths().max())) else {
        return Outcome::unknown("the answers ended before their clients could hang up");
    };
    // The short trials stand on both sides of a long one, so a server that is merely slowing down shows no growth.
    let around = mean(trials.iter().filter(|trial| trial.tokens == short.tokens).map(|trial| trial.wait_ms));
    let (short_ms, long_ms) = (around.unwrap_or(short.wait_ms) - idle_ms, long.wait_ms - idle_ms);
    let is_repeated = trials.iter().filter(|trial| trial.tokens == long.tokens).count() >= 2;
    // A server that is slow to notice a hang-up keeps the next request waiting too, but for a fixed time.
    if !(is_repeated && long_ms >= 1.4 * short_ms && long_ms - short_ms >= idle_ms.max(1000.0)) {
        return Outcome::Passed(format!(
            "after {abandoned} hang-ups a request took {} to its first token, against {} when idle",
            milliseconds(short.wait_ms.min(long.wait_ms)),
            milliseconds(idle_ms)
        ));
    }
    let steps: Vec<&Step> = trials.iter().map(|trial| trial.step).collect();
    let finding = Details {
        severity: Severity::Warning,
        message: format!(
            "After {abandoned} clients hung up, a new request waited {} when they had asked for {} tokens and {} \
             when for {}; on the idle server it takes {}. The server finishes answers that nobody reads, and they \
             hold its slots.",
            milliseconds(short.wait_ms),
            short.tokens,
            milliseconds(long.wait_ms),
            long.tokens,
            milliseconds(idle_ms)
        ),
        evidence: json!({"abandoned": abandoned, "output_tokens": [short.tokens, long.tokens],
                         "wait_ms": [short.wait_ms, long.wait_ms], "idle_ms": idle_ms}),
        advice: "Check that every proxy passes a disconnect on (nginx: `proxy_ignore_client_abort off`), and that \
                 the server cancels on one. Until then, put --pause between steps that end at a deadline."
            .into(),
        steps: numbers(&steps),
    };
    Outcome::found_unless(stall_explains(&steps, long_ms - short_ms), finding)
}

fn trial(step: &Step) -> Option<Trial<'_>> {
    let (probe, before) = step.sample.split_last().filter(|(probe, _)| !probe.is_failed())?;
    let hung_up = before.iter().filter(|record| record.outcome == record::Outcome::CutOff).count();
    (hung_up > 0 && 2 * hung_up >= before.len()).then_some(Trial {
        step,
        abandoned: before.len(),
        tokens: before.first()?.asked_output_tokens,
        wait_ms: first_output_ms(probe).unwrap_or(to_ms(probe.end_us.saturating_sub(probe.start_us))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::findings::fixtures::{closed, codes, request, wording};
    use crate::analysis::run::Run;
    use crate::data::record::Record;

    fn hang_ups(wait_ms: fn(u32) -> u64) -> Run {
        let trial = |tokens| {
            let gone = Record {
                outcome: record::Outcome::CutOff,
                asked_output_tokens: tokens,
                ..request(0, 32, [30, 40])
            };
            vec![gone.clone(), gone, request(100, 32, [100 + wait_ms(tokens)])]
        };
        let mut plan = closed(1, 32, 2);
        plan.experiment = Some(Experiment::HangUps);
        let steps = [vec![request(0, 32, [30])], trial(100), trial(300), trial(300)];
        let mut run = Run::of(steps.map(|records| (plan.clone(), records)).into());
        run.header.plan.checks = vec!["abandoned-work".into()];
        run
    }

    #[test]
    fn only_a_wait_that_grows_with_the_abandoned_length_counts() {
        insta::assert_snapshot!(wording(&hang_ups(|tokens| 10 * u64::from(tokens))));
        assert_eq!(codes(&hang_ups(|_| 1000)), [""; 0]);
    }
}
