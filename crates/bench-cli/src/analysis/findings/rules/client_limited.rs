//! `client-limited`: llmbench itself ran late enough to distort a step's figures.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Severity};
use crate::analysis::run::Run;
use crate::analysis::stats::Step;
use crate::data::text::milliseconds;

pub fn judge(run: &Run) -> Vec<Details> {
    run.steps.iter().filter(|step| step.summary.client.is_limited()).map(finding).collect()
}

fn finding(step: &Step) -> Details {
    let client = &step.summary.client;
    let worst = client
        .error_bounds
        .iter()
        .max_by(|a, b| (a.error_ms / a.measured_ms).total_cmp(&(b.error_ms / b.measured_ms)));
    let seen = match worst {
        _ if client.starved > 0 => {
            format!("{} requests failed because this machine ran out of descriptors or ports", client.starved)
        }
        Some(bound) if !client.is_saturated() => format!(
            "the load generator lagged: {} {} ({}) may be off by {}",
            bound.metric.name().to_uppercase(),
            bound.statistic,
            milliseconds(bound.measured_ms),
            milliseconds(bound.error_ms)
        ),
        None if !client.is_saturated() => format!(
            "the load generator lagged: its users stood idle for {:.0}% of their time",
            client.idle_share * 100.0
        ),
        _ => format!(
            "llmbench could not keep up with the streams for {:.0}% of the step",
            client.saturated * 100.0
        ),
    };
    let advice = if client.starved > 0 {
        "Raise the hard limit on open files (ulimit -Hn), or bound the requests in flight with --max-concurrency."
    } else {
        "Give llmbench cores that the server does not use, lower the load, or split it over machines with --shard. \
         `llmbench selftest` shows what this machine can carry."
    };
    Details {
        severity: Severity::Warning,
        message: format!(
            "At {}, {seen}. Unreliable in this step: {}.",
            step.plan.title(),
            client.unreliable.join(", ")
        ),
        evidence: json!(client),
        advice: advice.into(),
        steps: vec![step.summary.step],
    }
}

#[cfg(test)]
mod tests {
    use crate::analysis::run::Run;
    use crate::data::record::Record;

    #[test]
    fn the_largest_error_is_named() {
        let late = Record { start_us: 4_000, ..Record::streamed_at(0, [50, 1000]) };
        let findings = super::judge(&Run::of(vec![(Default::default(), vec![late])]));
        insta::assert_snapshot!(findings[0].message, @"At concurrency 1, the load generator lagged: TTFT p50 (50.00 ms) may be off by 4.00 ms. Unreliable in this step: ttft.");
    }
}
