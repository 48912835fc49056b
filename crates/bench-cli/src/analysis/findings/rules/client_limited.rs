//! `client-limited`: llmbench itself ran late enough to distort a step's figures.

use crate::analysis::findings::prelude::*;

rule!("client-limited", WholeRun(judge), harms: &[Figures, Waits, Pace, Gaps]);

fn judge(run: &Run) -> Vec<Finding> {
    run.steps.iter().filter(|step| step.client.is_limited()).map(finding).collect()
}

fn finding(step: &Step) -> Finding {
    let (client, starved) = (&step.client, step.client.starved);
    let mut advice = "Give llmbench cores that the server does not use, lower the load, or split it over machines with \
                      --shard. `llmbench selftest` shows what this machine can carry.";
    let [idle, behind] = [client.idle_share, client.saturated].map(|share| 100.0 * share);
    let seen = if starved > 0 {
        advice = "Raise the hard limit on open files (ulimit -Hn), or bound the requests in flight with --max-concurrency.";
        format!("{starved} requests failed because this machine ran out of descriptors or ports")
    } else if client.is_saturated() {
        format!("llmbench could not keep up with the streams for {behind:.0}% of the step")
    } else if let Some(worst) = highest(&client.error_bounds, |one| one.error_ms / one.measured_ms) {
        let [measured, error] = [worst.measured_ms, worst.error_ms].map(milliseconds);
        let (metric, statistic) = (worst.metric.name().to_uppercase(), worst.statistic);
        format!("the load generator lagged: {metric} {statistic} ({measured}) may be off by {error}")
    } else {
        format!("the load generator lagged: its users stood idle for {idle:.0}% of their time")
    };
    let (title, unreliable) = (step.plan.title(), client.unreliable.join(", "));
    let message = format!("At {title}, {seen}. Unreliable in this step: {unreliable}.");
    Finding::new(message, advice, json!(client), &[step])
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    #[test]
    fn the_largest_error_is_named() {
        let late = Record { start_us: 4_000, ..Record::streamed_at(0, [50, 1000]) };
        let findings = super::judge(&Run::of(vec![(Default::default(), vec![late])]));
        assert_snapshot!(findings[0].message, @"At concurrency 1, the load generator lagged: TTFT p50 (50.00 ms) may be off by 4.00 ms. Unreliable in this step: ttft.");
    }
}
