//! `poor-overlap`: the shards of a step did not run at the same time, so the server never met their whole load.

use serde_json::json;

use crate::analysis::findings::outcome::{Details, Severity};
use crate::analysis::findings::scope::numbers;
use crate::analysis::run::Run;
use crate::analysis::stats::Step;
use crate::data::text::milliseconds;

pub fn judge(run: &Run) -> Vec<Details> {
    worst(run).into_iter().collect()
}

fn worst(run: &Run) -> Option<Details> {
    let poor: Vec<&Step> = run.steps.iter().filter(|step| step.summary.overlaps_poorly()).collect();
    let overlaps = poor.iter().filter_map(|step| Some((step, step.summary.overlap?)));
    let (step, overlap) = overlaps.min_by(|a, b| a.1.share.total_cmp(&b.1.share))?;
    let began_apart = 4.0 * overlap.start_skew_ms >= overlap.apart_ms;
    let cause = if began_apart {
        format!(
            "Shard {} began {} after the first",
            overlap.last_to_begin,
            milliseconds(overlap.start_skew_ms)
        )
    } else {
        "They began together, and some finished long before the others".into()
    };
    let advice = match (began_apart, run.plan().timetable.is_some()) {
        (false, _) => {
            "End the steps by --duration, not by --requests, so that a slower shard ends with the rest."
        }
        (true, false) => "Give every shard the same --start-at, far enough ahead for all to be ready.",
        (true, true) => {
            "Give every shard the same --start-at, far enough ahead for all to be ready, and check their \
             clocks. If a step overran its time, raise --step-time or use --duration."
        }
    };
    Some(Details {
        severity: Severity::Warning,
        message: format!(
            "At {}, the shards overlap for only {:.0}% of the step. {cause}. For the rest the server had a part of \
             the load, so latency and throughput both read too low.",
            step.plan.title(),
            overlap.share * 100.0
        ),
        evidence: json!(overlap),
        advice: advice.into(),
        steps: numbers(&poor),
    })
}
