//! `client-limited`: llmbench itself ran late enough to bend a step's figures.

use serde_json::json;

use super::{Finding, Severity};
use crate::analysis::run::{Run, Step};
use crate::data::text::milliseconds;

pub fn find(run: &Run) -> Vec<Finding> {
    run.steps.iter().filter(|step| step.summary.client.is_limited()).map(finding).collect()
}

fn finding(step: &Step) -> Finding {
    let client = &step.summary.client;
    let worst = client
        .bends
        .iter()
        .max_by(|a, b| (a.bend_ms / a.measured_ms).total_cmp(&(b.bend_ms / b.measured_ms)));
    let seen = match worst {
        _ if client.starved > 0 => {
            format!("{} requests failed because this machine ran out of descriptors or ports", client.starved)
        }
        Some(bend) if !client.is_saturated() => format!(
            "llmbench ran late enough to move {}.{} ({}) by up to {}",
            bend.metric,
            bend.statistic,
            milliseconds(bend.measured_ms),
            milliseconds(bend.bend_ms)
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
    Finding {
        code: "client-limited",
        severity: Severity::Warning,
        message: format!(
            "At {}, {seen}. Do not hold the server to this step's {}.",
            step.plan.title(),
            client.voided.join(", ")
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
    fn the_worst_bend_is_named() {
        let late = Record { start_us: 4_000, ..Record::streamed_at(0, [50, 1000]) };
        let findings = super::find(&Run::of(vec![(Default::default(), vec![late])]));
        insta::assert_snapshot!(findings[0].message, @"At concurrency 1, llmbench ran late enough to move ttft.p50 (50.00 ms) by up to 4.00 ms. Do not hold the server to this step's ttft.");
    }
}
