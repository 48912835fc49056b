//! `overloaded`: requests arrive faster than the server finishes them, so latency grows as long as the step lasts.

use serde_json::json;

use super::scope::{finished, lateness_explains, least, most, numbers};
use super::{Finding, Scope, Severity, Verdict, last_output_ms};
use crate::analysis::run::Step;
use crate::analysis::stats::{mean, median};
use crate::data::record::{FaultKind, Record};
use crate::data::text::{figure, milliseconds};
use crate::data::units::{Micros, to_ms, to_seconds};

struct Backlog<'a> {
    step: &'a Step,
    offered_per_s: f64,
    sustained_per_s: f64,
    early_ms: f64,
    late_ms: f64,
    requests: f64,
}

pub fn judge(scope: &Scope) -> Verdict {
    let backlogs: Vec<Backlog> = scope.steps.iter().filter_map(|step| backlog(step)).collect();
    let Some(first) = backlogs.iter().min_by(|a, b| a.offered_per_s.total_cmp(&b.offered_per_s)) else {
        return Verdict::unknown("no rate left a growing backlog");
    };
    let Backlog { step, offered_per_s, sustained_per_s, early_ms, late_ms, requests } = *first;
    let cap = step.plan.load.max_concurrency.filter(|cap| step.summary.peak_in_flight >= u64::from(*cap));
    let finisher =
        cap.map_or("the server".into(), |cap| format!("the server, held to --max-concurrency {cap},"));
    let finding = Finding {
        code: "overloaded",
        severity: Severity::Error,
        message: format!(
            "At {}, {} requests arrived a second and {finisher} finished {}. The backlog grew to {requests:.0} \
             requests and latency from {} to {}; both would grow for as long as the step lasts, so its \
             percentiles measure its length.",
            step.plan.title(),
            figure(offered_per_s),
            figure(sustained_per_s),
            milliseconds(early_ms),
            milliseconds(late_ms)
        ),
        evidence: json!({
            "offered_per_s": offered_per_s,
            "sustained_per_s": sustained_per_s,
            "backlog": requests,
            "e2e_ms": [early_ms, late_ms],
        }),
        advice: format!(
            "Stay below {} requests a second ({:.0} a minute), or add capacity. `llmbench search` finds the \
             highest rate that meets your SLOs.",
            figure(sustained_per_s),
            sustained_per_s * 60.0
        ),
        steps: numbers(backlogs.iter().map(|backlog| &backlog.step)),
    };
    Verdict::found_unless(lateness_explains(&[step], late_ms - early_ms), finding)
}

pub fn is_overloaded(step: &Step) -> bool {
    backlog(step).is_some()
}

fn backlog(step: &Step) -> Option<Backlog<'_>> {
    const FEWEST_REQUESTS: usize = 12;
    let offered_per_s = step.plan.load.pattern.rate_per_s()?;
    // A request that timed out was never served; any other failure took no capacity worth counting.
    let timed_out =
        |record: &Record| record.error.as_ref().is_some_and(|fault| fault.kind == FaultKind::Timeout);
    let arrivals: Vec<&Record> = step
        .records
        .iter()
        .filter(|record| record.turn == 0 && (!record.is_failed() || timed_out(record)))
        .collect();
    let (began, last_sent) = (arrivals.first()?.planned_us, arrivals.last()?.planned_us);
    let ended =
        step.timeline.cut_at().filter(|_| step.summary.unsent > 0).unwrap_or(last_sent).max(last_sent);
    // Until the first answers are out every backlog grows, and a burst is no rate.
    let quickest_ms = least(finished(step).filter_map(last_output_ms))?;
    (arrivals.len() >= FEWEST_REQUESTS && to_ms(ended - began) >= 3.0 * quickest_ms).then_some(())?;

    let mut ends: Vec<Micros> = arrivals.iter().filter(|r| r.is_ok()).map(|record| record.end_us).collect();
    ends.sort_unstable();
    let outstanding = |at: Micros| {
        let unsent = step.summary.unsent as f64 * at.saturating_sub(last_sent) as f64
            / (ended - last_sent).max(1) as f64;
        arrivals.partition_point(|record| record.planned_us <= at) as f64 + unsent
            - ends.partition_point(|end| *end <= at) as f64
    };
    let from = (began + (ended - began) / 5).max(*ends.first()?);
    let (parts, samples, span) = (4, 8, ended.checked_sub(from)?);
    let part = |part: u64| {
        mean((1..=samples).map(|at| outstanding(from + span / (parts * samples) * (part * samples + at))))
    };
    let levels: Vec<f64> = (0..parts).filter_map(part).collect();
    let [first, second, third, last] = levels[..] else { return None };
    let grows = last - first >= first.sqrt().max(3.0) && third > first && last > second.max(third);

    let until = step.timeline.cut_at().or(ends.last().copied())?;
    let done = ends.iter().filter(|end| **end > from).count();
    let sustained_per_s = done as f64 / to_seconds(until.checked_sub(from).filter(|span| *span > 0)?);
    // What was cut off or timed out took at least its age.
    let latency =
        |records: &[&Record]| median(records.iter().map(|r| to_ms(r.end_us.saturating_sub(r.planned_us))));
    let size = (arrivals.len() / 8).max(3);
    let early_ms = latency(&arrivals[..size])?;
    let late_ms = most(arrivals[arrivals.len() / 3..].chunks_exact(size).filter_map(latency))?;
    (grows && sustained_per_s < 0.93 * offered_per_s && late_ms >= 1.5 * early_ms).then(|| Backlog {
        step,
        offered_per_s,
        sustained_per_s,
        early_ms,
        late_ms,
        requests: outstanding(ended),
    })
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{closed, codes, request, wording};
    use crate::analysis::run::Run;
    use crate::data::plan::Pattern;
    use crate::data::units::Rate;

    /// Two requests a second, each of which ends at `end_ms(its number)`.
    fn at_rate(end_ms: fn(u64) -> u64) -> Run {
        let mut plan = closed(1, 100, 2);
        plan.load.pattern = Pattern::Rate { rate: Rate::each_second(2.0), burstiness: None };
        Run::of(vec![(plan, (0..60).map(|n| request(500 * n, 100, [end_ms(n) - 50, end_ms(n)])).collect())])
    }

    #[test]
    fn a_growing_backlog_gives_the_sustained_rate() {
        insta::assert_snapshot!(wording(&at_rate(|n| 1000 + 800 * n)));
    }

    #[test]
    fn long_answers_and_a_backlog_that_levels_off_are_no_overload() {
        assert_eq!(codes(&at_rate(|n| 500 * n + 9000)), [""; 0]);
        assert_eq!(codes(&at_rate(|n| 500 * n + 1000 + 200 * n.min(10))), [""; 0]);
    }
}
