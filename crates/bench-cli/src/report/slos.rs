//! The table of a run's SLOs: each one's own figure in each step.

use super::document::Block;
use super::grid::Grid;
use super::words::with_unit;
use crate::analysis::run::Run;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::slo::Slo;
use crate::data::text::figure;

/// More would not fit a terminal, so they go on in another table.
const SLOS_IN_A_TABLE: usize = 2;

/// What is shown of a latency besides its median: the SLO's own statistic where every window states it, else p99.
pub fn tail(slos: &[Slo], metric: Metric) -> Statistic {
    let is_of =
        |statistic: &Statistic| slos.iter().any(|slo| slo.figure == Figure::Latency(metric, *statistic));
    Statistic::USUAL
        .into_iter()
        .filter(|usual| *usual != Statistic::P50)
        .find(is_of)
        .unwrap_or(Statistic::P99)
}

pub fn blocks(run: &Run) -> Vec<Block> {
    let judged = || run.steps.iter().filter_map(|step| Some((&step.summary, step.summary.slo.as_ref()?)));
    let (slos, mut blocks) = (&run.plan().slos, Vec::new());
    for (part, number) in slos.chunks(SLOS_IN_A_TABLE).zip(1..) {
        let is_last = number == slos.len().div_ceil(SLOS_IN_A_TABLE);
        let names: Vec<String> = part.iter().map(ToString::to_string).collect();
        let totals: &[&str] = if is_last { &["attainment", "goodput/s", "SLOs"] } else { &[] };
        let mut grid =
            Grid::new(&["#"], &[&names.iter().map(String::as_str).collect::<Vec<_>>()[..], totals].concat());
        for (step, all) in judged() {
            let checks = || part.iter().map(|slo| all.checks.iter().find(|check| check.slo == *slo));
            let values =
                checks().map(|check| Some(with_unit(check?.slo.figure, step.value_for(&check?.slo)?)));
            let totals = [
                all.attainment.map(|share| format!("{:.1}%", share * 100.0)),
                all.goodput_per_s.map(figure),
                Some(all.verdict.name().into()),
            ];
            let cells =
                values.chain(totals.into_iter().filter(|_| is_last)).map(|cell| cell.unwrap_or("-".into()));
            grid.row([step.step.to_string()].into_iter().chain(cells));
            checks()
                .zip(1..)
                .for_each(|(check, column)| grid.judge(column, check.map(|check| check.verdict)));
        }
        blocks.push(Block::Table(grid));
    }
    // What the figure alone does not tell.
    for (step, all) in judged() {
        let is_plain =
            |detail: &str| detail.starts_with(|c: char| c.is_ascii_digit()) && detail.split(' ').count() <= 2;
        let explained = all.checks.iter().filter(|check| !is_plain(&check.detail));
        blocks.extend(explained.map(|check| {
            Block::Item(format!("#{} {} {}: {}", step.step, check.verdict.name(), check.slo, check.detail))
        }));
    }
    blocks
}
