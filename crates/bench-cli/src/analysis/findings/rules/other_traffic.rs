//! `other-traffic`: someone else is using the server, so some of what was measured is theirs.

use crate::analysis::findings::prelude::*;
use crate::analysis::findings::signals::{groups::Groups, pauses::Pauses};

#[distributed_slice(RULES)]
pub static RULE: Rule =
    Rule::of_load("other-traffic", judge).tested_by(&[Probes]).harms(&[Waits, Pace, Gaps]).always_judged();

/// Fewer readings may lag behind the last step, and fewer stalls or slow probes are a quiet machine's hiccups.
const FEWEST: usize = 4;
/// Those also take less of a stream's time.
const LEAST_STALLED_SHARE: f64 = 0.035;

fn judge(scope: &Scope) -> Outcome {
    let steps = scope.of(&[Probes, OutputLengths, Rest, LongAnswers]);
    let readings = steps.iter().flat_map(|step| others(scope, step)).collect_vec();
    let busy = readings.iter().copied().filter(|others| *others >= 1.0).collect_vec();
    let is_often = busy.len() as f64 > QUICK * readings.len() as f64;
    // A server with a separate prefill counts one request twice for a moment.
    let (seen, evidence) = match median(busy.iter().copied()).zip(most(busy.iter().copied())) {
        Some((usual, most)) if is_often && busy.len() >= FEWEST && most >= 2.0 => (
            format!(
                "The server's metrics showed about {usual:.0} requests that were not llmbench's, and up to {most:.0}"
            ),
            json!({"seen_in": "metrics", "other_requests": usual, "most": most}),
        ),
        _ if readings.len() >= FEWEST && !is_often => {
            return passed("the server's metrics showed only llmbench's requests");
        }
        _ if !scope.is_diagnosis() || steps.is_empty() => {
            return Err("no probes were sent to an idle server".into());
        }
        _ => stalls(&steps)
            .or_else(|| waits(scope))
            .ok_or(Absent::Passed("lone requests neither waited nor stalled".into()))?,
    };
    let message =
        format!("{seen}. The server seems to be shared, so findings that this could explain are withheld.");
    let advice = "For the server's own limits, measure a replica that is out of rotation. On one that is in use, \
                  prefer `llmbench diagnose --gentle`.";
    Ok(Finding::new(message, advice, evidence, &steps).into_note())
}

/// For each reading, how many more requests the server held than llmbench had in flight at any time of the step.
fn others(scope: &Scope, step: &Step) -> Vec<f64> {
    // What was cut off may still be running, and each choice of an answer counts as a request.
    let before = scope.steps.iter().map(|other| &other.summary).rfind(|other| other.step < step.summary.step);
    let left_behind = step.summary.requests.failed
        + before.map_or(0, |before| before.requests.failed + before.requests.cut_off);
    let choices = step.sample.iter().filter_map(|record| record.choices).max().unwrap_or(1);
    let ours = ((step.summary.peak_in_flight + left_behind + step.plan.load.warmup.min(1))
        * u64::from(choices)) as f64;
    let held =
        step.server_samples.iter().filter_map(|sample| Some(sample.running? + sample.queued.unwrap_or(0.0)));
    // Some gauges are refreshed only every few seconds.
    let stale = before.map(|before| before.peak_in_flight as f64);
    held.filter(|held| Some(*held) != stale || *held <= ours).map(|held| held - ours).collect()
}

/// Others' prompts stall our streams at no fixed interval.
fn stalls(steps: &[&Step]) -> Option<(String, serde_json::Value)> {
    let all = steps.iter().filter_map(|step| Pauses::of(step)).collect_vec();
    let (rhythms, pauses) =
        (all.iter().filter_map(Pauses::rhythm).collect_vec(), || all.iter().flat_map(|own| &own.all));
    // A late delivery is made up for; a step that also read a prompt is not.
    let stalls = pauses()
        .filter(|pause| !pause.caught_up && rhythms.iter().all(|own| GROSS * pause.ms < own.pause_ms));
    let stalls_ms = stalls.map(|pause| pause.ms).collect_vec();
    let share = stalls_ms.iter().sum::<f64>() / all.iter().map(|pauses| pauses.watched_ms).sum::<f64>();
    let usual_ms =
        median(stalls_ms.iter().copied()).filter(|ms| !steps.iter().all(|step| has_stalled(step, *ms)))?;
    let (count, usual, percent) = (stalls_ms.len(), milliseconds(usual_ms), 100.0 * share);
    let seen = format!(
        "With no prompt of llmbench's to read, its streams stalled {count} times at irregular intervals, for about \
         {usual} each and {percent:.0}% of their time. Others' prompts do that, and so does a machine that is busy \
         with other work"
    );
    (count > FEWEST && share >= LEAST_STALLED_SHARE)
        .then(|| (seen, json!({"seen_in": "stalls", "stalls": count, "share": share})))
}

/// Others' requests fill the slots, so that equal lone requests wait for all sorts of times.
fn waits(scope: &Scope) -> Option<(String, serde_json::Value)> {
    let times = all_finished(&scope.only(&[Probes])).filter_map(first_output_ms).collect_vec();
    let (floor, upper) = (least(times.iter().copied())?, quantile(times.iter().copied(), 1.0 - QUICK)?);
    // Waits that only grow are the server's own doing, and two groups are replicas.
    let falls = times.array_windows().filter(|[earlier, later]| earlier - later >= HICCUP_MS).count();
    let is_scattered = falls >= FEWEST && Groups::of(&times, 2, Size::factor(CLEAR)).is_none();
    let [best, long] = [floor, upper].map(milliseconds);
    let seen = format!(
        "Equal requests, sent one at a time, waited {best} for their first token at best, and a fifth over {long}"
    );
    (is_scattered && upper >= Size::WAIT.over(floor))
        .then(|| (seen, json!({"seen_in": "waits", "ttft_ms": [floor, upper]})))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;
    use crate::data::timeline::ServerSample;

    /// Four users, of whom one is served at a time, while the server reports `running` and three queued.
    fn beside(running: f64) -> Run {
        let records =
            (0..4).map(|user| request(0, 64, (0..32).map(move |token| user * 360 + 50 + 10 * token)));
        let mut run = Run::of(vec![(closed(4, 64, 32), records.collect())]);
        let sample = ServerSample { running: Some(running), queued: Some(3.0), ..ServerSample::default() };
        run.steps[0].server_samples = [sample; 6].into();
        run
    }

    #[test]
    fn a_cap_is_withheld_when_others_hold_the_slots() {
        insta::assert_snapshot!(wording(&beside(16.0)));
        assert_eq!(codes(&beside(1.0)), ["queueing"]);
    }
}
