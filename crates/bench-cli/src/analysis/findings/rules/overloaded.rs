//! `overloaded`: requests arrive faster than the server finishes them, so latency grows as long as the step lasts.

use super::{cache_eviction, kv_pressure, queueing};
use crate::analysis::findings::prelude::*;
use crate::analysis::findings::signals::backlog::Backlog;

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_load("overloaded", judge).harms(&[Waits, Pace]);

fn judge(scope: &Scope) -> Outcome {
    let backlogs: Vec<Backlog> = scope.of(&[GivenLoad]).into_iter().filter_map(Backlog::of).collect();
    let first = backlogs.iter().min_by(|a, b| a.offered_per_s.total_cmp(&b.offered_per_s));
    let &Backlog { step, offered_per_s, sustained_per_s, latency_ms, requests, by_first_tokens } =
        first.ok_or("no rate left a growing backlog")?;
    rule_out_lag(&[step], |step| was_late(step, latency_ms[1] - latency_ms[0]))?;
    let (verb, latency, key) = if by_first_tokens {
        ("began only", "the wait for a first token", "ttft_ms")
    } else {
        ("finished", "latency", "e2e_ms")
    };
    let cap = step.plan.load.max_concurrency.filter(|cap| step.summary.peak_in_flight >= u64::from(*cap));
    let server =
        cap.map_or("the server".into(), |cap| format!("the server, held to --max-concurrency {cap},"));
    // Whoever sends a spike expects a backlog, and asks how large it gets.
    let (severity, during, consequence) = match step.plan.load.pattern.shape() {
        Some(_) => (Severity::Warning, " during the spike", ""),
        None => (
            Severity::Error,
            "",
            " The queue keeps growing, so the percentiles depend on how long the test runs.",
        ),
    };
    let ([offered, sustained], [early, late]) =
        ([offered_per_s, sustained_per_s].map(figure), latency_ms.map(milliseconds));
    let message = format!(
        "At {}, {offered} requests arrived a second{during} and {server} {verb} {sustained}. The backlog grew to \
         {requests:.0} requests and {latency} from {early} to {late}.{consequence}",
        step.plan.title()
    );
    let steps: Vec<&Step> = backlogs.iter().map(|backlog| backlog.step).collect();
    let is_cause = |limit: &Finding| {
        limit.severity > Severity::Info && steps.iter().any(|own| limit.is_in_any_of(&[own.summary.step]))
    };
    let limits = [&queueing::RULE, &kv_pressure::RULE, &cache_eviction::RULE].map(|rule| scope.outcome(rule));
    let stay = format!("below {sustained} requests a second ({:.0} a minute)", sustained_per_s * 60.0);
    let advice = match limits.into_iter().flatten().find(is_cause) {
        Some(limit) => format!("{} Until then, stay {stay}.", limit.advice),
        None => format!(
            "Stay {stay}, or add capacity. `llmbench search` finds the highest rate that meets your SLOs."
        ),
    };
    let evidence = json!({"offered_per_s": offered_per_s, "sustained_per_s": sustained_per_s, "backlog": requests, key: latency_ms});
    Ok(Finding { severity, ..Finding::new(message, advice, evidence, &steps) }
        .costing(1.0 - latency_ms[0] / latency_ms[1], latency))
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;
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
    fn the_rate_that_was_sent_counts_and_a_trace_has_one_too() {
        for pattern in [
            Pattern::Rate { rate: Rate::each_second(1.0), burstiness: Some(1.0) },
            Pattern::Trace { speed: 1.0 },
        ] {
            let mut run = at_rate(|n| 1000 + 800 * n);
            run.steps[0].plan.load.pattern = pattern;
            assert_eq!(run.findings()[0].evidence["offered_per_s"], 2.0);
        }
    }

    #[test]
    fn an_overload_so_heavy_that_every_answer_is_slow_shows_in_the_first_tokens() {
        let mut plan = closed(1, 100, 2);
        plan.load.pattern = Pattern::Rate { rate: Rate::each_second(10.0), burstiness: None };
        let records = (0..100).map(|n| request(100 * n, 100, [400 + 400 * n, 20_000 + 400 * n]));
        let finding = Run::of(vec![(plan, records.collect())]).findings().remove(0);
        assert_eq!(finding.code, "overloaded");
        assert!((2.3..2.6).contains(&finding.evidence["sustained_per_s"].as_f64().unwrap()));
    }

    #[test]
    fn a_spike_that_the_server_cannot_keep_up_with_is_no_riddle() {
        let mut plan = closed(1, 100, 2);
        plan.load.pattern =
            Pattern::Shape { shape: "1/s:10s,20/s:5s,1/s:20s".parse().unwrap(), burstiness: None };
        let arrivals = (0..10).map(|n| 1000 * n).chain((0..100).map(|n| 10_000 + 50 * n));
        let arrivals = arrivals.chain((15..35).map(|n| 1000 * n));
        // It begins five answers a second.
        let records = arrivals.scan(0, |free_at, at| {
            *free_at = at.max(*free_at) + 200;
            Some(request(at, 100, [*free_at, *free_at + 50]))
        });
        let run = Run::of(vec![(plan, records.collect())]);
        assert_eq!(codes(&run), ["overloaded", "queueing"]);
        assert!((4.5..6.0).contains(&run.findings()[0].evidence["sustained_per_s"].as_f64().unwrap()));
    }

    #[test]
    fn long_answers_and_a_backlog_that_levels_off_are_no_overload() {
        assert_eq!(codes(&at_rate(|n| 500 * n + 9000)), [""; 0]);
        assert_eq!(codes(&at_rate(|n| 500 * n + 1000 + 200 * n.min(10))), [""; 0]);
    }
}
