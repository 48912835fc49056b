//! What reports say of traffic classes.

use super::document::{Block, Section};
use super::grid::Grid;
use super::words::figure_of;
use crate::analysis::run::Run;
use crate::analysis::stats::Step;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::model::Interference;
use crate::data::plan::Mode;
use crate::data::text::{brief_time, excerpt, figure};
use crate::data::verdict::Verdict;

pub fn section(run: &Run) -> Section {
    let streams = run.steps.iter().any(|step| step.plan.mode == Mode::Stream);
    let (first, second) = if streams { (Metric::Ttft, Metric::Tpot) } else { (Metric::E2e, Metric::E2e) };
    let figures = [(first, Statistic::P50), (first, Statistic::Percentile(90.0)), (second, Statistic::Mean)];
    let figures = figures.map(|(metric, statistic)| Figure::Latency(metric, statistic));
    let names = figures.map(|own| figure_of(None, own));
    let mut grid = Grid::new(&["#", "class"], &["ok/sent", "tok/s", &names[0], &names[1], &names[2], "SLOs"]);
    let mut lines = Vec::new();
    for step in &run.steps {
        for class in &step.summary.by_class {
            let requests = class.group.requests;
            let place = [
                step.summary.step.to_string(),
                excerpt(&class.group.name, 21),
                format!("{}/{}", requests.ok, requests.sent),
            ];
            let values =
                [Figure::Throughput].into_iter().chain(figures).map(|own| class.value(own).map(figure));
            let verdict = class.slo.as_ref().map(|slo| slo.verdict.name().to_owned());
            grid.row(place.into_iter().chain(values.chain([verdict]).map(|cell| cell.unwrap_or("-".into()))));
        }
        // A search has many steps, and only its last tells of the limit.
        if run.header.capacity.as_ref().is_none_or(|found| found.passing_step == Some(step.summary.step)) {
            lines.extend(
                interference(run, step).iter().map(|own| format!("#{} {}", step.summary.step, in_words(own))),
            );
        }
    }
    Section::new("By class", [Block::Table(grid)].into_iter().chain(lines.into_iter().map(Block::Text)))
}

/// Who hurts each class that missed an SLO.
pub fn behind_misses(run: &Run, step: &Step) -> Vec<String> {
    let has_missed = |own: &&Interference| {
        step.summary
            .class(&own.class)
            .and_then(|class| class.slo.as_ref())
            .is_some_and(|slo| slo.verdict == Verdict::Fail)
    };
    interference(run, step)
        .iter()
        .filter(has_missed)
        .map(|own| format!("By the model, {}", in_words(own)))
        .collect()
}

fn interference<'a>(run: &'a Run, step: &Step) -> &'a [Interference] {
    run.model_fit().interference.get(step.summary.step).map_or(&[], Vec::as_slice)
}

fn in_words(own: &Interference) -> String {
    let (name, [with, without]) =
        (figure_of(Some(&own.class), own.figure), [own.ms, own.ms_without].map(brief_time));
    format!("{name} is {with}; without {} it would be {without}.", own.without)
}
