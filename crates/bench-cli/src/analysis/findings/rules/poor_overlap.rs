//! `poor-overlap`: the shards of a step did not run at the same time, so the server never met their whole load.

use crate::analysis::findings::prelude::*;

#[distributed_slice(RULES)]
pub static RULE: Rule = Rule::of_run("poor-overlap", judge).harms(&[Figures]);

fn judge(run: &Run) -> Vec<Finding> {
    let poor: Vec<&Step> = run.steps.iter().filter(|step| step.summary.overlaps_poorly()).collect();
    let overlaps = poor.iter().filter_map(|step| Some((step, step.summary.overlap?)));
    let Some((step, overlap)) = overlaps.min_by(|a, b| a.1.share.total_cmp(&b.1.share)) else {
        return Vec::new();
    };
    let mut cause = format!(
        "Shard {} began {} after the first",
        overlap.last_to_begin,
        milliseconds(overlap.start_skew_ms)
    );
    let advice = match run.plan().timetable {
        _ if overlap.start_skew_ms < QUICK * overlap.apart_ms => {
            cause = "They began together, and some finished long before the others".into();
            "End the steps by --duration, not by --requests, so that a slower shard ends with the rest."
        }
        None => "Give every shard the same --start-at, far enough ahead for all to be ready.",
        Some(_) => {
            "Give every shard the same --start-at, far enough ahead for all to be ready, and check their clocks. If a \
             step overran its time, raise --step-time or use --duration."
        }
    };
    let (title, percent) = (step.plan.title(), overlap.share * 100.0);
    let message = format!(
        "At {title}, the shards overlap for only {percent:.0}% of the step. {cause}. For the rest the server had a \
         part of the load, so latency and throughput both read too low."
    );
    vec![Finding::new(message, advice, json!(overlap), &poor)]
}
