//! `abandoned-work`: requests run on after their clients have hung up, and others pay for them.
//!
//! They need not fill the slots, which behind a router they seldom do: a larger batch is slower too.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{
    Scope, finished, first_output_ms, least, most, numbers, stall_explains,
};
use crate::analysis::findings::signals::stream::{length_ms, pace_ms};
use crate::analysis::stats::{Step, median, quantile};
use crate::data::experiment::Experiment;
use crate::data::record::{self, Record};
use crate::data::text::milliseconds;
use crate::data::units::{Micros, SECOND};

/// An idle server's pace varies by less than this within seconds, and its TTFT by less than this.
const LEAST_SLOWDOWN: f64 = 1.1;
const LEAST_WAIT_MS: f64 = 400.0;
/// A frontend that is short of processor time takes seconds to work through hundreds of requests and their hang-ups.
pub const NOTICED_AFTER: Micros = 4 * SECOND;

/// The probes of one step, which came after hang-ups or, as a control, after none.
pub struct Trial<'a> {
    step: &'a Step,
    abandoned: usize,
    tokens: u32,
    wait_ms: f64,
    pace_ms: f64,
    /// By the server's gauge, how many requests it still held once it could have noticed.
    still_held: Option<f64>,
}

impl<'a> Trial<'a> {
    pub fn of(step: &'a Step) -> Option<Self> {
        let tokens = step.sample.iter().map(|record| record.asked_output_tokens).max()?;
        let is_abandoned = |record: &&Record| {
            record.outcome == record::Outcome::CutOff && record.asked_output_tokens == tokens
        };
        let gone_at = step.sample.iter().filter(is_abandoned).map(|record| record.end_us).max().unwrap_or(0);
        let probes = || step.sample.iter().filter(|record| record.start_us >= gone_at && !record.is_failed());
        let later = step.server_samples.iter().filter(|sample| sample.at_us >= gone_at + NOTICED_AFTER);
        let waited =
            |probe: &Record| first_output_ms(probe).unwrap_or(length_ms((probe.start_us, probe.end_us)));
        Some(Self {
            step,
            abandoned: step.sample.iter().filter(is_abandoned).count(),
            tokens,
            wait_ms: median(probes().map(waited))?,
            pace_ms: median(probes().filter_map(pace_ms)).unwrap_or(0.0),
            still_held: median(
                later.filter_map(|sample| Some(sample.running? + sample.queued.unwrap_or(0.0))),
            ),
        })
    }

    fn waited_beside(&self, control: &Self) -> bool {
        self.wait_ms >= (2.0 * control.wait_ms).max(control.wait_ms + LEAST_WAIT_MS)
    }

    fn is_counted_beside(&self, control: &Self) -> bool {
        let held = self.still_held.zip(control.still_held);
        held.is_some_and(|(held, usual)| held - usual >= (self.abandoned as f64 / 2.0).max(4.0))
    }

    pub fn is_worse_than(&self, control: &Self) -> bool {
        self.waited_beside(control)
            || self.is_counted_beside(control)
            || self.pace_ms >= LEAST_SLOWDOWN * control.pace_ms.max(0.1)
    }
}

/// With a margin. A neighbour's load comes and goes, and the reference probes have met it too.
fn slowest_idle_pace_ms(scope: &Scope) -> Option<f64> {
    const MARGIN: f64 = 1.05;
    let probes = scope.of_any(&[Experiment::Probes, Experiment::Rest]);
    let paces = probes.iter().flat_map(|step| finished(step)).filter_map(pace_ms);
    Some(MARGIN * quantile(paces, 0.9)?)
}

pub fn judge(scope: &Scope) -> Outcome {
    let steps = scope.of(Experiment::HangUps).into_iter().filter(|_| scope.is_diagnosis());
    let (mut trials, controls): (Vec<Trial>, Vec<Trial>) =
        steps.filter_map(Trial::of).partition(|trial| trial.abandoned > 0);
    let longest = trials.iter().map(|trial| trial.tokens).max();
    trials.retain(|trial| Some(trial.tokens) == longest);
    let (Some(trial), Some(control)) = (trials.last(), controls.last()) else {
        return Outcome::unknown("no client hung up before its answer ended");
    };
    let seen = format!(
        "{} clients hung up, a new request had a TTFT of {} and a step of {}, against {} and {} on the idle server",
        trial.abandoned,
        milliseconds(trial.wait_ms),
        milliseconds(trial.pace_ms),
        milliseconds(control.wait_ms),
        milliseconds(control.pace_ms)
    );
    if !trials.iter().all(|trial| controls.iter().all(|control| trial.is_worse_than(control))) {
        return Outcome::Passed(format!("after {seen}"));
    }
    let is_counted = trials.iter().all(|trial| trial.is_counted_beside(control));
    // A passing load slows steps too, and may meet two trials by chance.
    let fewest = if is_counted || trial.waited_beside(control) { 2 } else { 3 };
    if trials.len() < fewest {
        return Outcome::unknown("requests were slow after hang-ups, but that was not tried often enough");
    }
    let is_by_pace = !is_counted && !trial.waited_beside(control);
    if is_by_pace && trials.iter().any(|trial| Some(trial.pace_ms) < slowest_idle_pace_ms(scope)) {
        return Outcome::unknown("requests were slow after hang-ups, but at times as slow without any");
    }
    // A server that is slow for a while after any load would show no such requests.
    if !is_counted
        && least(trials.iter().filter_map(|trial| Some(trial.still_held? - control.still_held?)))
            .is_some_and(|more| more < 1.0)
    {
        return Outcome::Passed(format!("its metrics showed none of {} abandoned requests", trial.abandoned));
    }
    let counted = most(trials.iter().filter_map(|trial| trial.still_held)).filter(|_| is_counted);
    let steps: Vec<&Step> = trials.iter().map(|trial| trial.step).collect();
    let finding = Details {
        severity: Severity::Warning,
        message: format!(
            "After {seen}.{} The server finishes answers that nobody reads.",
            counted.map_or(String::new(), |held| format!(" Its metrics still showed {held:.0} requests."))
        ),
        evidence: json!({"abandoned": trial.abandoned, "output_tokens": trial.tokens, "wait_ms": trial.wait_ms,
                         "idle_ms": control.wait_ms, "step_ms": [control.pace_ms, trial.pace_ms], "still_held": counted}),
        advice: "Check that every proxy and router passes a disconnect on (nginx: `proxy_ignore_client_abort off`), and \
                 that the server cancels on one. Until then, put --pause between steps that end at a deadline."
            .into(),
        steps: numbers(&steps),
    };
    let has_waited = trial.waited_beside(control);
    let finding = match has_waited {
        true => finding.costing(1.0 - control.wait_ms / trial.wait_ms, "TTFT after hang-ups"),
        false => finding.costing(1.0 - control.pace_ms / trial.pace_ms, "TPOT after hang-ups"),
    };
    let is_lagged = has_waited && !is_counted && stall_explains(&steps, trial.wait_ms - control.wait_ms);
    Outcome::found_unless(is_lagged, finding)
        .only_likely_if(!is_counted && trial.pace_ms < 1.5 * control.pace_ms)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::findings::fixtures::{closed, codes, diagnosis, request, wording};
    use crate::analysis::run::Run;

    /// Controls and trials in turn, whose probes have these TTFTs and gaps.
    fn hang_ups<const N: usize>(probes: [(u64, u64); N]) -> Run {
        after_idle_probes(10, probes)
    }

    fn after_idle_probes<const N: usize>(idle_gap_ms: u64, probes: [(u64, u64); N]) -> Run {
        let idle = request(0, 32, (0..20).map(|token| 30 + idle_gap_ms * token));
        let idle = (Experiment::Probes, closed(1, 32, 20), vec![idle]);
        let gone =
            Record { outcome: record::Outcome::CutOff, asked_output_tokens: 300, ..request(0, 32, [30, 40]) };
        let step = |(place, (wait_ms, gap_ms)): (usize, (u64, u64))| {
            let probe = request(2000, 32, (0..20).map(|token| 2000 + wait_ms + gap_ms * token));
            let records = std::iter::repeat_n(gone.clone(), place % 2 * 8).chain([probe]);
            (Experiment::HangUps, closed(1, 32, 20), records.collect())
        };
        diagnosis(
            "abandoned-work",
            [idle].into_iter().chain(probes.into_iter().enumerate().map(step)).collect(),
        )
    }

    #[test]
    fn a_wait_or_a_slower_step_counts_if_it_comes_and_goes_with_the_hang_ups() {
        insta::assert_snapshot!(wording(&hang_ups([(30, 10), (3000, 10), (30, 10), (3000, 10)])));
        assert_eq!(
            codes(&hang_ups([(30, 10), (40, 14), (30, 10), (40, 14), (30, 10), (40, 14)])),
            ["abandoned-work"]
        );
        assert_eq!(codes(&hang_ups([(30, 10), (40, 14), (40, 14), (40, 14), (30, 10), (40, 14)])), [""; 0]);
        let beside_a_neighbour =
            after_idle_probes(14, [(30, 10), (40, 14), (30, 10), (40, 14), (30, 10), (40, 14)]);
        assert_eq!(codes(&beside_a_neighbour), [""; 0]);
    }
}
