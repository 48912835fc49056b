//! `abandoned-work`: requests run on after their clients have hung up, and others pay for them.
//!
//! They need not fill the slots, which behind a router they seldom do: a larger batch is slower too.

use crate::analysis::findings::prelude::*;
use crate::data::record::Outcome::CutOff;

rule!("abandoned-work", EachLoad(judge), experiments: &[HangUps, Ladder], harms: &[Waits, Pace]);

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
        let sent = step.sample.iter().collect_vec();
        let tokens = sent.iter().map(|record| record.asked_output_tokens).max()?;
        let abandoned = sent.those(|one| one.outcome == CutOff && one.asked_output_tokens == tokens);
        let gone_at = abandoned.iter().map(|record| record.end_us).max().unwrap_or(0);
        let probes = sent.those(|record| record.start_us >= gone_at && !record.is_failed());
        let wait_ms = median(probes.iter().map(|probe| length_ms((probe.start_us, begun_at(probe)))))?;
        let later = step.server_samples.those(|sample| sample.at_us >= gone_at + NOTICED_AFTER);
        let (abandoned, pace_ms) = (abandoned.len(), median(probes.each(pace_ms)).unwrap_or(0.0));
        Some(Self { step, abandoned, wait_ms, pace_ms, still_held: median(later.each(held)) })
    }

    fn is_counted_beside(&self, control: &Self) -> bool {
        self.still_held > Some(control.still_held.unwrap_or(0.0) + (self.abandoned as f64 / 2.0).max(2.0))
    }

    pub fn is_worse_than(&self, control: &Self) -> bool {
        let is_slower = self.pace_ms >= Size::SLOWER.over(control.pace_ms);
        self.wait_ms >= Size::WAIT.over(control.wait_ms) || is_slower || self.is_counted_beside(control)
    }
}

fn judge(scope: &Scope) -> Outcome {
    let all = scope.only(&[HangUps]).into_iter().filter_map(HangUpProbes::of);
    let (trials, controls): (Vec<_>, Vec<_>) = all.partition(|trial| trial.abandoned > 0);
    let contrast = |of: fn(&HangUpProbes) -> f64| {
        let [idle, after] = [&controls, &trials].map(|arm| arm.iter().map(of).collect_vec());
        Effect::contrast(&idle, &after, noise(scope)).ok_or("no client hung up before its answer ended")
    };
    let (wait, pace) = (contrast(|one| one.wait_ms)?, contrast(|one| one.pace_ms)?);
    let ([idle_wait, waited], [idle_pace, paced]) = (wait.in_words(), pace.in_words());
    let (abandoned, control, has_waited) = (trials[0].abandoned, &controls[0], wait.exceeds(Size::WAIT));
    let seen = format!(
        "{abandoned} clients hung up, a new request had a TTFT of {waited} and a step of {paced}, against \
         {idle_wait} and {idle_pace} on the idle server"
    );
    if !trials.iter().all(|trial| controls.iter().all(|control| trial.is_worse_than(control))) {
        pass!("after {seen}");
    }
    require!(trials.len() > 1, "requests were slow after hang-ups, but that was tried only once");
    scope.rule_out(&[&streaming_penalty::RULE])?;
    let steps = trials.iter().map(|trial| trial.step).collect_vec();
    let held = trials.iter().filter_map(|trial| trial.still_held).collect_vec();
    let counted = most(&held).filter(|_| trials.iter().all(|trial| trial.is_counted_beside(control)));
    // A server that is slow for a while after any load would show no such requests.
    if held.iter().any(|own| Some(*own) <= control.still_held) {
        pass!("its metrics showed none of {abandoned} abandoned requests");
    } else if counted.is_none() && has_waited {
        rule_out_lag(&steps, |step| has_stalled(step, wait.added_ms()))?;
    } else if counted.is_none() {
        require!(trials.len() > 2, "steps were slow after hang-ups, but a passing load may meet two trials");
        pace.decide(Size::SLOWER, &format!("after {seen}"))?;
        let idle_ms = quantile(all_finished(&scope.only(&[Probes, Rest])).filter_map(pace_ms), 1.0 / SLIGHT);
        let is_unusual = idle_ms < Some(pace.slow_ms / SLIGHT);
        require!(is_unusual, "steps were slow after hang-ups, but at times as slow without");
        scope.rule_out_if(pace.ratio() < CLEAR, &other_traffic::RULE)?;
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

    /// Idle probes with that gap. Then controls and trials in turn, whose probes have these TTFTs and gaps.
    fn hang_ups(idle_gap_ms: u64, probes: &[(u64, u64)]) -> Run {
        let idle = (Probes, burst(1, 32, 20, |_, token| 30 + idle_gap_ms * token));
        let gone = Record { outcome: Outcome::CutOff, asked_output_tokens: 300, ..request(0, 32, [30, 40]) };
        let steps = probes.iter().enumerate().map(|(place, (wait_ms, gap_ms))| {
            let probe = request(2000, 32, (0..20).map(|token| 2000 + wait_ms + gap_ms * token));
            (HangUps, (closed(1, 32, 20), [vec![gone.clone(); place % 2 * 8], vec![probe]].concat()))
        });
        diagnosis("abandoned-work", [idle].into_iter().chain(steps))
    }

    #[test]
    fn a_wait_or_a_slower_step_counts_if_it_comes_and_goes_with_the_hang_ups() {
        let (idle, slow) = ((30, 10), (40, 14));
        assert_snapshot!(wording(&hang_ups(10, &[idle, (3000, 10)].repeat(2))));
        assert_eq!(codes(&hang_ups(10, &[idle, slow].repeat(3))), ["abandoned-work"]);
        assert_eq!(codes(&hang_ups(10, &[idle, slow, slow, slow, idle, slow])), NOTHING);
        assert_eq!(codes(&hang_ups(14, &[idle, slow].repeat(3))), NOTHING, "a neighbour does as much");
    }
}
