//! `other-traffic`: someone else is using the server, so some of what was measured is theirs.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Outcome, Severity};
use crate::analysis::findings::scope::{
    Scope, finished, first_output_ms, least, most, numbers, stall_explains,
};
use crate::analysis::findings::signals::groups::Groups;
use crate::analysis::findings::signals::pauses::Pauses;
use crate::analysis::stats::{Step, median, quantile};
use crate::data::experiment::Experiment;
use crate::data::text::milliseconds;

/// With fewer, the gauges may just lag behind the last step.
const FEWEST_READINGS: usize = 4;
/// A server with a separate prefill counts one request twice for a moment.
const FEWEST_OTHERS: f64 = 2.0;
const LEAST_SHARE_OF_READINGS: f64 = 0.3;
/// The noise of a quiet machine takes less of a stream's time, in fewer stalls.
const LEAST_STALLED_SHARE: f64 = 0.035;
const FEWEST_STALLS: usize = 6;
/// A lone request that waits this much longer than another stood in a queue.
const LEAST_WAIT_MS: f64 = 250.0;

pub fn judge(scope: &Scope) -> Outcome {
    let steps = scope.of_any(&[
        Experiment::Probes,
        Experiment::OutputLengths,
        Experiment::Rest,
        Experiment::LongAnswers,
    ]);
    let readings: Vec<(&Step, f64)> = steps.iter().flat_map(|step| others(scope, step)).collect();
    let busy: Vec<&(&Step, f64)> = readings.iter().filter(|(_, others)| *others >= 1.0).collect();
    let peak = most(busy.iter().map(|(_, others)| *others)).unwrap_or(0.0);
    if busy.len() >= FEWEST_READINGS
        && busy.len() as f64 >= LEAST_SHARE_OF_READINGS * readings.len() as f64
        && peak >= FEWEST_OTHERS
    {
        let usual = median(busy.iter().map(|(_, others)| *others)).unwrap_or(peak);
        let seen = format!(
            "The server's metrics showed about {usual:.0} requests that were not llmbench's, and up to {peak:.0}"
        );
        let evidence = json!({"seen_in": "metrics", "other_requests": usual, "most": peak});
        return Outcome::Found(finding(seen, evidence, numbers(busy.iter().map(|(step, _)| step))));
    }
    if readings.len() >= FEWEST_READINGS && 10 * busy.len() <= readings.len() {
        return Outcome::Passed("the server's metrics showed only llmbench's requests".into());
    }
    if !scope.is_diagnosis() || steps.is_empty() {
        return Outcome::unknown("no probes were sent to an idle server");
    }
    match stalls(&steps).or_else(|| waits(&steps)) {
        Some(finding) => Outcome::Found(finding),
        None => Outcome::Passed("lone requests neither waited nor stalled".into()),
    }
}

/// For each reading, how many more requests the server held than llmbench had in flight at any time of the step.
fn others<'a>(scope: &Scope, step: &'a Step) -> Vec<(&'a Step, f64)> {
    // What was cut off may still be running, and each choice of an answer counts as a request.
    let before = scope.steps.iter().rfind(|other| other.summary.step < step.summary.step);
    let left_behind = step.summary.requests.failed
        + before.map_or(0, |before| before.summary.requests.failed + before.summary.requests.cut_off);
    let choices = step.sample.iter().filter_map(|record| record.choices).max().unwrap_or(1);
    let ours = ((step.summary.peak_in_flight + left_behind + step.plan.load.warmup.min(1))
        * u64::from(choices)) as f64;
    let held =
        step.server_samples.iter().filter_map(|sample| Some(sample.running? + sample.queued.unwrap_or(0.0)));
    // Some gauges are refreshed only every few seconds.
    let stale = before.map(|before| before.summary.peak_in_flight as f64);
    held.filter(|held| Some(*held) != stale || *held <= ours).map(|held| (step, held - ours)).collect()
}

/// Others' prompts stall our streams at no fixed interval.
fn stalls(steps: &[&Step]) -> Option<Details> {
    let all: Vec<Pauses> = steps.iter().filter_map(|step| Pauses::of(step)).collect();
    all.iter()
        .all(|pauses| pauses.rhythm().is_none_or(|rhythm| 2 * rhythm.count < pauses.all.len()))
        .then_some(())?;
    let (mut stalls_ms, mut lost_ms, mut watched_ms) = (Vec::new(), 0.0, 0.0);
    for pauses in &all {
        // A late delivery is made up for; a step that also read a prompt is not.
        let own: Vec<_> = pauses.all.iter().copied().filter(|pause| !pause.caught_up).collect();
        stalls_ms.extend(own.iter().map(|pause| pause.ms));
        (lost_ms, watched_ms) =
            (lost_ms + pauses.share_of_time(&own) * pauses.watched_ms, watched_ms + pauses.watched_ms);
    }
    let (share, usual_ms) = (lost_ms / watched_ms, median(stalls_ms.iter().copied())?);
    (stalls_ms.len() >= FEWEST_STALLS && share >= LEAST_STALLED_SHARE && !stall_explains(steps, usual_ms)).then(|| {
        let seen = format!(
            "With no prompt of llmbench's to read, its streams stalled {} times at irregular intervals, for about {} \
             each and {:.0}% of their time. Others' prompts do that, and so does a machine that is busy with other work",
            stalls_ms.len(),
            milliseconds(usual_ms),
            100.0 * share
        );
        finding(seen, json!({"seen_in": "stalls", "stalls": stalls_ms.len(), "share": share}), numbers(steps))
    })
}

/// Others' requests fill the slots, so that equal lone requests wait for all sorts of times.
fn waits(steps: &[&Step]) -> Option<Details> {
    const FEWEST_PROBES: usize = 8;
    let probes = steps.iter().filter(|step| step.plan.experiment == Some(Experiment::Probes));
    let times: Vec<f64> = probes.flat_map(|step| finished(step)).filter_map(first_output_ms).collect();
    let (floor, upper) = (least(times.iter().copied())?, quantile(times.iter().copied(), 0.75)?);
    // Waits that only grow are the server's own doing.
    let falls = times.windows(2).filter(|pair| pair[0] - pair[1] >= LEAST_WAIT_MS / 2.0).count();
    let is_scattered = times.len() >= FEWEST_PROBES && falls >= 3 && Groups::of(&times, 2, 1.5).is_none();
    (is_scattered && upper >= (2.0 * floor).max(floor + LEAST_WAIT_MS)).then(|| {
        let seen = format!(
            "Equal requests, sent one at a time, waited {} for their first token at best, and a quarter of them over {}",
            milliseconds(floor),
            milliseconds(upper)
        );
        finding(seen, json!({"seen_in": "waits", "ttft_ms": [floor, upper]}), numbers(steps))
    })
}

fn finding(seen: String, evidence: serde_json::Value, steps: Vec<usize>) -> Details {
    Details {
        severity: Severity::Info,
        message: format!(
            "{seen}. The server seems to be shared, so findings that this could explain are withheld."
        ),
        evidence,
        advice:
            "For the server's own limits, measure a replica that is out of rotation. On one that is in use, \
                 prefer `llmbench diagnose --gentle`."
                .into(),
        steps,
    }
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::{closed, codes, request, wording};
    use crate::analysis::run::Run;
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
