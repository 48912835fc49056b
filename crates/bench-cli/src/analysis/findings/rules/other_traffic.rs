//! `other-traffic`: someone else is using the server, so some of what was measured is theirs.

use crate::analysis::findings::prelude::*;

rule!("other-traffic", EachLoad(judge), experiments: &[Probes], harms: &[Waits, Pace, Gaps], is_always_judged: true);

/// Fewer readings may lag behind the last step, and fewer stalls or slow probes are a quiet machine's hiccups.
const FEWEST: usize = 4;
/// Those also take less of a stream's time.
const LEAST_STALLED_SHARE: f64 = 0.035;

fn judge(scope: &Scope) -> Outcome {
    let steps = scope.of(&[Probes, OutputLengths, Rest, LongAnswers]);
    let readings = steps.iter().flat_map(|step| others(scope, step)).collect_vec();
    let busy = readings.those(|others| others >= 1.0);
    let is_often = busy.len() as f64 > QUICK * readings.len() as f64;
    if readings.len() >= FEWEST && !is_often {
        pass!("the server's metrics showed only llmbench's requests");
    }
    // A server with a separate prefill counts one request twice for a moment.
    let [usual, most] = [median(&busy), most(&busy)].map(Option::unwrap_or_default);
    let (seen, evidence) = if busy.len() >= FEWEST && most >= 2.0 {
        let seen = format!("about {usual:.0} requests that were not llmbench's, and up to {most:.0}");
        let seen = format!("The server's metrics showed {seen}");
        (seen, json!({"seen_in": "metrics", "other_requests": usual, "most": most}))
    } else {
        require!(scope.is_diagnosis() && !steps.is_empty(), "no probes were sent to an idle server");
        let seen = stalls(&steps).or_else(|| waits(scope));
        seen.ok_or(Absent::Passed("lone requests neither waited nor stalled".into()))?
    };
    let cause = "The server seems to be shared, so findings that this could explain are withheld";
    let advice = "For the server's own limits, measure a replica that is out of rotation. On one that is in use, \
                  prefer `llmbench diagnose --gentle`.";
    Ok(Finding::new(format!("{seen}. {cause}."), advice, evidence, &steps).into_note())
}

/// For each reading, how many more requests the server held than llmbench had in flight at any time of the step.
fn others(scope: &Scope, step: &Step) -> Vec<f64> {
    // What was cut off may still be running, and each choice of an answer counts as a request.
    let before = scope.steps.iter().rfind(|other| other.number() < step.number());
    let left = step.requests.failed + before.map_or(0, |own| own.requests.failed + own.requests.cut_off);
    let choices = step.sample.iter().filter_map(|record| record.choices).max().unwrap_or(1);
    let ours = (step.peak_in_flight + left + step.plan.load.warmup.min(1)) as f64 * f64::from(choices);
    // Some gauges are refreshed only every few seconds.
    let (stale, all) = (before.map(|own| own.peak_in_flight as f64), step.server_samples.each(held));
    all.each(|held| (Some(held) != stale || held <= ours).then_some(held - ours))
}

/// Others' prompts stall our streams at no fixed interval.
fn stalls(steps: &[&Step]) -> Option<(String, Value)> {
    let all = steps.each(Pauses::of);
    let timed_ms = least(all.iter().filter_map(|own| Some(own.rhythm()?.pause_ms))).unwrap_or(f64::INFINITY);
    // A late delivery is made up for; a step that also read a prompt is not.
    let stalls = all.iter().flat_map(|own| &own.all).filter(|pause| !pause.caught_up);
    let stalls_ms = stalls.map(|pause| pause.ms).filter(|ms| GROSS * ms < timed_ms).collect_vec();
    let share = stalls_ms.iter().sum::<f64>() / all.iter().map(|pauses| pauses.watched_ms).sum::<f64>();
    let usual_ms = median(&stalls_ms).filter(|ms| !steps.iter().all(|step| has_stalled(step, *ms)))?;
    let (count, usual, percent) = (stalls_ms.len(), milliseconds(usual_ms), 100.0 * share);
    let seen = format!(
        "With no prompt of llmbench's to read, its streams stalled {count} times at irregular intervals, for about \
         {usual} each and {percent:.0}% of their time. Others' prompts do that, and so does a machine that is busy \
         with other work"
    );
    let evidence = json!({"seen_in": "stalls", "stalls": count, "share": share});
    (count > FEWEST && share >= LEAST_STALLED_SHARE).then_some((seen, evidence))
}

/// Others' requests fill the slots, so that equal lone requests wait for all sorts of times.
fn waits(scope: &Scope) -> Option<(String, Value)> {
    let times = all_finished(&scope.only(&[Probes])).filter_map(first_output_ms).collect_vec();
    let ends_ms @ [floor, upper] = [least(&times)?, quantile(&times, 1.0 - QUICK)?];
    // Waits that only grow are the server's own doing, and two groups are replicas.
    let falls = times.array_windows().filter(|[earlier, later]| earlier - later >= HICCUP_MS).count();
    let is_scattered = falls >= FEWEST && Groups::of(&times, 2, Size::factor(CLEAR)).is_none();
    let [best, long] = ends_ms.map(milliseconds);
    let seen = format!("waited {best} for their first token at best, and a fifth over {long}");
    (is_scattered && upper >= Size::WAIT.over(floor)).then_some(())?;
    Some((format!("Equal lone requests {seen}"), json!({"seen_in": "waits", "ttft_ms": ends_ms})))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    /// Four users, of whom one is served at a time, while the server reports `running` and three queued.
    fn beside(running: f64) -> Run {
        let mut run = run_of([burst(4, 64, 32, |user, token| user * 360 + 50 + 10 * token)]);
        let sample = ServerSample { running: Some(running), queued: Some(3.0), ..ServerSample::default() };
        run.steps[0].server_samples = [sample; 6].into();
        run
    }

    #[test]
    fn a_cap_is_withheld_when_others_hold_the_slots() {
        assert_snapshot!(wording(&beside(16.0)));
        assert_eq!(codes(&beside(1.0)), ["queueing"]);
    }
}
