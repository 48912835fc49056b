//! `client-limited`: llmbench itself ran late enough to distort a step's figures.

use crate::analysis::findings::prelude::*;

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_run("client-limited", judge).harms(&[Figures, Waits, Pace, Gaps]);

fn judge(run: &Run) -> Vec<Finding> {
    run.steps.iter().filter(|step| step.summary.client.is_limited()).map(finding).collect()
}

fn finding(step: &Step) -> Finding {
    let client = &step.summary.client;
    let worst = client
        .error_bounds
        .iter()
        .max_by(|a, b| (a.error_ms / a.measured_ms).total_cmp(&(b.error_ms / b.measured_ms)));
    let mut advice = "Give llmbench cores that the server does not use, lower the load, or split it over machines with \
                      --shard. `llmbench selftest` shows what this machine can carry.";
    let [idle, behind] = [client.idle_share, client.saturated].map(|share| 100.0 * share);
    let seen = match worst {
        _ if client.starved > 0 => {
            advice = "Raise the hard limit on open files (ulimit -Hn), or bound the requests in flight with --max-concurrency.";
            format!("{} requests failed because this machine ran out of descriptors or ports", client.starved)
        }
        _ if client.is_saturated() => {
            format!("llmbench could not keep up with the streams for {behind:.0}% of the step")
        }
        Some(bound) => {
            let (metric, [measured, error]) =
                (bound.metric.name().to_uppercase(), [bound.measured_ms, bound.error_ms].map(milliseconds));
            format!(
                "the load generator lagged: {metric} {} ({measured}) may be off by {error}",
                bound.statistic
            )
        }
        None => format!("the load generator lagged: its users stood idle for {idle:.0}% of their time"),
    };
    let message = format!(
        "At {}, {seen}. Unreliable in this step: {}.",
        step.plan.title(),
        client.unreliable.join(", ")
    );
    Finding::new(message, advice, json!(client), &[step])
}

#[cfg(test)]
mod tests {
    use crate::analysis::findings::fixtures::*;

    #[test]
    fn the_largest_error_is_named() {
        let late = Record { start_us: 4_000, ..Record::streamed_at(0, [50, 1000]) };
        let findings = super::judge(&Run::of(vec![(Default::default(), vec![late])]));
        insta::assert_snapshot!(findings[0].message, @"At concurrency 1, the load generator lagged: TTFT p50 (50.00 ms) may be off by 4.00 ms. Unreliable in this step: ttft.");
    }
}
