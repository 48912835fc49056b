//! `poor-overlap`: the shards of a step did not run at the same time, so the server never met their whole load.

use crate::analysis::findings::prelude::*;

rule!("poor-overlap", WholeRun(judge), harms: &[Figures]);

fn judge(run: &Run) -> Vec<Finding> {
    let poor = run.steps.iter().filter(|step| step.overlaps_poorly()).collect_vec();
    let worst = lowest(poor.each(|step| Some((step, step.overlap?))), |(_, overlap)| overlap.share);
    let Some((step, overlap)) = worst else { return Vec::new() };
    let (shard, skew) = (overlap.last_to_begin, milliseconds(overlap.start_skew_ms));
    let mut cause = format!("Shard {shard} began {skew} after the first");
    let advice = if overlap.start_skew_ms < QUICK * overlap.apart_ms {
        cause = "They began together, and some finished long before the others".into();
        "End the steps by --duration, not by --requests, so that a slower shard ends with the rest."
    } else if run.plan().timetable.is_none() {
        "Give every shard the same --start-at, far enough ahead for all to be ready."
    } else {
        "Give every shard the same --start-at, far enough ahead for all to be ready, and check their clocks. If a \
         step overran its time, raise --step-time or use --duration."
    };
    let (title, percent) = (step.plan.title(), overlap.share * 100.0);
    let message = format!(
        "At {title}, the shards overlap for only {percent:.0}% of the step. {cause}. For the rest the server had a \
         part of the load, so latency and throughput both read too low."
    );
    vec![Finding::new(message, advice, json!(overlap), &poor)]
}
