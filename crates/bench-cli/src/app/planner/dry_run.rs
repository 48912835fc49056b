//! What `--dry-run` prints.

use super::disk::disk_in_words;
use super::draft::DraftPlan;
use crate::data::plan::{Class, StepPlan};
use crate::load::location::Location;
use crate::report::Grid;

/// Call once the defaults are filled in.
pub fn describe(draft: &DraftPlan) -> String {
    let plan = draft.plan();
    let steps: Vec<StepPlan> = plan.steps.iter().map(|step| plan.share_of(step)).collect();
    format!("{}\n{}\n{}\n", describe_steps(draft), draft.duration_in_words(&[]), disk_in_words(&steps))
}

/// The targets and the steps, without what they will take.
pub fn describe_steps(draft: &DraftPlan) -> String {
    let mut text = String::new();
    for target in &draft.targets {
        let place = match &target.location {
            Location::Url(address) => [address]
                .into_iter()
                .chain(&target.replicas)
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(", "),
            started => started.command().unwrap_or_default(),
        };
        let api = target.api.map(|api| format!(", --api {api}")).unwrap_or_default();
        text += &format!("Target: {}{api}\n", crate::data::text::printable(&place));
    }
    let plan = draft.plan();
    if let Some(shard) = draft.shard {
        text += &format!("Shard {} of {}, with this share of each step:\n", shard.index, shard.count);
    }
    let mut grid = Grid::new(&["#", "step"], &["tokens in", "out", "warm-up", "requests", "duration"]);
    let steps: Vec<StepPlan> = plan.steps.iter().map(|step| plan.share_of(step)).collect();
    for (index, step) in steps.iter().enumerate() {
        let StepPlan { workload, load, .. } = step;
        let or_dash = |value: Option<String>| value.unwrap_or_else(|| "-".into());
        grid.row([
            index.to_string(),
            step.title(),
            or_dash(workload.input_tokens.map(|lengths| lengths.to_string())),
            or_dash(workload.output_tokens.map(|lengths| lengths.to_string())),
            load.warmup.to_string(),
            or_dash(load.requests.map(|requests| requests.to_string())),
            or_dash(load.duration.map(|duration| duration.to_string())),
        ]);
        for Class { name, share, workload } in &workload.classes {
            let lengths = [workload.input_tokens, workload.output_tokens]
                .map(|own| or_dash(own.map(|own| own.to_string())));
            grid.row([String::new(), format!("{:.0}% {name}", share * 100.0)].into_iter().chain(lengths));
        }
    }
    format!("{text}\n{}", grid.render())
}
