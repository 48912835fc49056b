//! What a report says about the GPUs.

use itertools::Itertools;

use super::document::{Block, Section};
use super::grid::Grid;
use crate::analysis::run::Run;
use crate::data::text::brief;

pub fn section(run: &Run) -> Section {
    let mut grid = Grid::new(&["#"], &["watts", "J/token", "busy", "GiB", "°C", "throttled"]);
    let steps = || run.steps.iter().filter_map(|step| Some((step, step.summary.energy.gpu.as_ref()?)));
    let or_dash = |value: Option<String>| value.unwrap_or("-".into());
    let percent = |share: f64| format!("{:.0}%", share * 100.0);
    for (step, gpu) in steps() {
        let figures = [
            gpu.mean_power_w.map(brief),
            step.summary.energy.joules_per_output_token.map(brief),
            gpu.mean_utilization.map(percent),
            gpu.max_memory_used_mib.map(|used| format!("{:.1}", used / 1024.0)),
            gpu.max_temperature_c.map(|celsius| format!("{celsius:.0}")),
            gpu.throttled_share.map(percent),
        ];
        grid.row([step.summary.step.to_string()].into_iter().chain(figures.map(or_dash)));
    }
    let withheld =
        steps().filter_map(|(step, gpu)| Some((step.summary.step, gpu.withheld.as_ref()?))).collect_vec();
    let note = withheld.first().map(|(first, why)| {
        let steps = withheld.iter().map(|(step, _)| format!("#{step}")).join(" ");
        Block::Text(format!("{steps}: joules a token are withheld. In #{first}, {why}."))
    });
    Section::new("GPUs", [Block::Table(grid)].into_iter().chain(note)).titled()
}
