//! `abandoned-work`: requests run on after their clients have hung up, and others pay for them.
//!
//! They need not fill the slots, which behind a router they seldom do: a larger batch is slower too.

use super::{other_traffic, streaming_penalty};
use crate::analysis::findings::prelude::*;
use crate::analysis::findings::signals::{noise::noise, stream::length_ms, stream::pace_ms};
use crate::data::record::Outcome::CutOff;

#[distributed_slice(RULES)]
pub static RULE: Rule =
    Rule::of_load("abandoned-work", judge).tested_by(&[HangUps, Ladder]).harms(&[Waits, Pace]);

/// A frontend that is short of processor time takes seconds to work through hundreds of requests and their hang-ups.
pub const NOTICED_AFTER: Micros = 4 * SECOND;

/// The probes of one step, which came after hang-ups or, as a control, after none.
pub struct HangUpProbes<'a> {
    step: &'a Step,
    abandoned: usize,
    wait_ms: f64,
    pace_ms: f64,
    /// By the server's gauge, how many requests it still held once it could have noticed.
    still_held: Option<f64>,
}

impl<'a> HangUpProbes<'a> {
    pub fn of(step: &'a Step) -> Option<Self> {
        let tokens = step.sample.iter().map(|record| record.asked_output_tokens).max()?;
        let abandoned =
            || step.sample.iter().filter(|one| one.outcome == CutOff && one.asked_output_tokens == tokens);
        let gone_at = abandoned().map(|record| record.end_us).max().unwrap_or(0);
        let probes = || step.sample.iter().filter(|record| record.start_us >= gone_at && !record.is_failed());
        let later = step.server_samples.iter().filter(|sample| sample.at_us >= gone_at + NOTICED_AFTER);
        let waited =
            |probe: &Record| first_output_ms(probe).unwrap_or(length_ms((probe.start_us, probe.end_us)));
        Some(Self {
            step,
            abandoned: abandoned().count(),
            wait_ms: median(probes().map(waited))?,
            pace_ms: median(probes().filter_map(pace_ms)).unwrap_or(0.0),
            still_held: median(
                later.filter_map(|sample| Some(sample.running? + sample.queued.unwrap_or(0.0))),
            ),
        })
    }

    fn is_counted_beside(&self, control: &Self) -> Option<bool> {
        Some(self.still_held? - control.still_held.unwrap_or(0.0) > (self.abandoned as f64 / 2.0).max(2.0))
    }

    pub fn is_worse_than(&self, control: &Self) -> bool {
        self.wait_ms >= Size::WAIT.over(control.wait_ms)
            || self.pace_ms >= Size::SLOWER.over(control.pace_ms)
            || self.is_counted_beside(control) == Some(true)
    }
}

fn judge(scope: &Scope) -> Outcome {
    let all = scope.only(&[HangUps]).into_iter().filter_map(HangUpProbes::of);
    let (trials, controls): (Vec<HangUpProbes>, Vec<HangUpProbes>) =
        all.partition(|trial| trial.abandoned > 0);
    let contrast = |of: fn(&HangUpProbes) -> f64| {
        let [idle, after] = [&controls, &trials].map(|arm| arm.iter().map(of).collect::<Vec<_>>());
        Effect::contrast(&idle, &after, noise(scope)).ok_or("no client hung up before its answer ended")
    };
    let (wait, pace) = (contrast(|one| one.wait_ms)?, contrast(|one| one.pace_ms)?);
    let (abandoned, [idle_wait, waited], [idle_pace, paced]) =
        (trials[0].abandoned, wait.in_words(), pace.in_words());
    let seen = format!(
        "{abandoned} clients hung up, a new request had a TTFT of {waited} and a step of {paced}, against \
         {idle_wait} and {idle_pace} on the idle server"
    );
    if !trials.iter().all(|trial| controls.iter().all(|control| trial.is_worse_than(control))) {
        return passed(format!("after {seen}"));
    }
    require(trials.len() > 1, "requests were slow after hang-ups, but that was tried only once")?;
    scope.rule_out(&[&streaming_penalty::RULE])?;
    let steps: Vec<&Step> = trials.iter().map(|trial| trial.step).collect();
    let counts = || trials.iter().map(|trial| trial.is_counted_beside(&controls[0]));
    let counted = most(trials.iter().filter_map(|trial| trial.still_held))
        .filter(|_| counts().all(|is| is == Some(true)));
    let has_waited = wait.exceeds(Size::WAIT);
    match counted {
        Some(_) => {}
        // A server that is slow for a while after any load would show no such requests.
        None if trials.iter().any(|trial| {
            trial.still_held.zip(controls[0].still_held).is_some_and(|(own, idle)| own <= idle)
        }) =>
        {
            return passed(format!("its metrics showed none of {abandoned} abandoned requests"));
        }
        None if has_waited => rule_out_lag(&steps, |step| has_stalled(step, wait.added_ms()))?,
        None => {
            trials.get(2).ok_or("steps were slow after hang-ups, but a passing load may meet two trials")?;
            pace.decide(Size::SLOWER, &format!("after {seen}"))?;
            let idle_ms =
                quantile(all_finished(&scope.only(&[Probes, Rest])).filter_map(pace_ms), 1.0 / SLIGHT);
            require(
                idle_ms.is_none_or(|ms| SLIGHT * ms < pace.slow_ms),
                "steps were slow after hang-ups, but at times as slow without",
            )?;
            scope.rule_out_if(pace.ratio() < CLEAR, &other_traffic::RULE)?;
        }
    }
    let held = counted.map_or(String::new(), |held| format!(" Its metrics still showed {held:.0} requests."));
    let message = format!("After {seen}.{held} The server finishes answers that nobody reads.");
    let advice = "Check that every proxy and router passes a disconnect on (nginx: `proxy_ignore_client_abort off`), and \
                  that the server cancels on one. Until then, put --pause between steps that end at a deadline.";
    let evidence = json!({"abandoned": abandoned, "wait_ms": wait.slow_ms, "idle_ms": wait.usual_ms,
                          "step_ms": [pace.usual_ms, pace.slow_ms], "still_held": counted});
    let (worst, of) = if has_waited { (wait, "TTFT after hang-ups") } else { (pace, "TPOT after hang-ups") };
    Ok(Finding::new(message, advice, evidence, &steps).costing(worst.share(), of))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    /// Controls and trials in turn, whose probes have these TTFTs and gaps.
    fn hang_ups<const N: usize>(probes: [(u64, u64); N]) -> Run {
        after_idle_probes(10, probes)
    }

    fn after_idle_probes<const N: usize>(idle_gap_ms: u64, probes: [(u64, u64); N]) -> Run {
        let idle = request(0, 32, (0..20).map(|token| 30 + idle_gap_ms * token));
        let idle = (Probes, closed(1, 32, 20), vec![idle]);
        let gone = Record { outcome: Outcome::CutOff, asked_output_tokens: 300, ..request(0, 32, [30, 40]) };
        let step = |(place, (wait_ms, gap_ms)): (usize, (u64, u64))| {
            let probe = request(2000, 32, (0..20).map(|token| 2000 + wait_ms + gap_ms * token));
            let records = std::iter::repeat_n(gone.clone(), place % 2 * 8).chain([probe]);
            (HangUps, closed(1, 32, 20), records.collect())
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
