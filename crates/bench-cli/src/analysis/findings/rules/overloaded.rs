//! `overloaded`: requests arrive faster than the server finishes them, so latency grows as long as the step lasts.

use crate::analysis::findings::prelude::*;

rule!("overloaded", EachLoad(judge), harms: &[Waits, Pace]);

fn judge(scope: &Scope) -> Outcome {
    let all = scope.of(&[GivenLoad]).each(|step| Some((step, backlog(step)?)));
    let (step, first) = *lowest(&all, |(_, own)| own.rates[0]).ok_or("no rate left a growing backlog")?;
    let (Backlog { rates, latency_ms, requests, .. }, steps) = (first, all.each(|(step, _)| Some(step)));
    rule_out_lag(&[step], |step| was_late(step, latency_ms[1] - latency_ms[0]))?;
    let (verb, latency, key) = match first.by_first_tokens {
        true => ("began only", "the wait for a first token", "ttft_ms"),
        false => ("finished", "latency", "e2e_ms"),
    };
    let cap = step.plan.load.max_concurrency.filter(|cap| step.peak_in_flight >= u64::from(*cap));
    let held = cap.map_or(String::new(), |cap| format!(", held to --max-concurrency {cap},"));
    let (title, cost) = (step.plan.title(), 1.0 - latency_ms[0] / latency_ms[1]);
    // Whoever sends a spike expects a backlog, and asks how large it gets.
    let is_spike = step.plan.load.pattern.shape().is_some();
    let endless = " The queue keeps growing, so the percentiles depend on how long the test runs.";
    let (during, result) = if is_spike { (" during the spike", "") } else { ("", endless) };
    let ([offered, sustained], [early, late]) = (rates.map(figure), latency_ms.map(milliseconds));
    let message = format!(
        "At {title}, {offered} requests arrived a second{during} and the server{held} {verb} {sustained}. The backlog \
         grew to {requests:.0} requests and {latency} from {early} to {late}.{result}"
    );
    let evidence =
        json!({"offered_per_s": rates[0], "sustained_per_s": rates[1], "backlog": requests, key: latency_ms});
    let finding = Finding::new(message, "", evidence, &steps).costing(cost, latency);
    let limits = [&queueing::RULE, &kv_pressure::RULE, &cache_eviction::RULE].map(|own| scope.outcome(own));
    let stay = format!("below {sustained} requests a second ({:.0} a minute)", rates[1] * 60.0);
    let is_cause = |own: &Finding| own.severity > Severity::Info && own.is_in_any_of(&finding.steps);
    let search = "`llmbench search` finds the highest rate that meets your SLOs";
    let advice = match limits.into_iter().flatten().find(is_cause) {
        Some(limit) => format!("{} Until then, stay {stay}.", limit.advice),
        None => format!("Stay {stay}, or add capacity. {search}."),
    };
    Ok(Finding { severity: if is_spike { Severity::Warning } else { Severity::Error }, advice, ..finding })
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    fn sent(pattern: Pattern, records: impl Iterator<Item = Record>) -> Run {
        let load = Load { pattern, ..Load::default() };
        run_of([(StepPlan { load, ..closed(1, 100, 2) }, records.collect())])
    }

    fn rate(each_second: f64) -> Pattern {
        Pattern::Rate { rate: Rate::each_second(each_second), burstiness: None }
    }

    /// Two requests a second, each of which ends at `end_ms(its number)`.
    fn steady(pattern: Pattern, end_ms: fn(u64) -> u64) -> Run {
        sent(pattern, (0..60).map(|n| request(500 * n, 100, [end_ms(n) - 50, end_ms(n)])))
    }

    #[test]
    fn a_growing_backlog_gives_the_sustained_rate() {
        assert_snapshot!(wording(&steady(rate(2.0), |n| 1000 + 800 * n)));
        // Long answers, and a backlog that levels off, are no overload.
        assert_eq!(codes(&steady(rate(2.0), |n| 500 * n + 9000)), NOTHING);
        assert_eq!(codes(&steady(rate(2.0), |n| 500 * n + 1000 + 200 * n.min(10))), NOTHING);
        // The rate that was sent counts, and a trace has one too.
        for pattern in [rate(1.0), Pattern::Trace { speed: 1.0 }] {
            assert_eq!(steady(pattern, |n| 1000 + 800 * n).findings()[0].evidence["offered_per_s"], 2.0);
        }
    }

    #[test]
    fn an_overload_so_heavy_that_every_answer_is_slow_shows_in_the_first_tokens() {
        let run = sent(rate(10.0), (0..100).map(|n| request(100 * n, 100, [400 * (n + 1), 400 * (n + 50)])));
        assert!((2.3..2.6).contains(&run.findings()[0].evidence["sustained_per_s"].as_f64().unwrap()));
    }

    #[test]
    fn a_spike_that_the_server_cannot_keep_up_with_is_no_riddle() {
        let shape = "1/s:10s,20/s:5s,1/s:20s".parse().unwrap();
        let arrivals = (0..10).chain(15..35).map(|n| 1000 * n).merge((0..100).map(|n| 10_000 + 50 * n));
        // It begins five answers a second.
        let records = arrivals.scan(0, |free_at, at| {
            *free_at = at.max(*free_at) + 200;
            Some(request(at, 100, [*free_at, *free_at + 50]))
        });
        let run = sent(Pattern::Shape { shape, burstiness: None }, records);
        assert_eq!(codes(&run), ["overloaded", "queueing"]);
        assert!((4.5..6.0).contains(&run.findings()[0].evidence["sustained_per_s"].as_f64().unwrap()));
    }
}
