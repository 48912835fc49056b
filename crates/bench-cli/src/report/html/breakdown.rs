//! Charts of where each step's TTFT and TPOT go: a bar a step, in parts.

use super::chart::{Axis, Chart, Mark, PALETTE, Scale, Series, Shape};
use super::group::spaced;
use crate::analysis::run::Run;
use crate::data::model::Breakdown;
use crate::data::text::milliseconds;
use crate::report::model::{tpot_parts, ttft_parts};
use crate::report::words;

const MOST_ROWS: usize = 12;

type Parts = Vec<(&'static str, f64)>;

pub fn charts(run: &Run) -> [Chart; 2] {
    [
        chart(
            run,
            "TTFT",
            "Overhead is the way to the scheduler and back, with the rest of the step that was under way.",
            |parts| Some(ttft_parts(parts.ttft?).into()),
        ),
        chart(
            run,
            "TPOT",
            "Base is what the request would take alone. Pauses are what the model leaves over.",
            |parts| Some(tpot_parts(parts.tpot?).into()),
        ),
    ]
}

fn chart(run: &Run, metric: &str, caption: &str, of: fn(Breakdown) -> Option<Parts>) -> Chart {
    let steps = run.steps.iter().zip(&run.model_fit().breakdowns).filter(|_| !run.plan().is_diagnosis());
    let steps: Vec<_> = steps.filter_map(|(step, breakdown)| Some((step, of((*breakdown)?)?))).collect();
    let (mut rows, mut series) = (Vec::new(), Vec::new());
    for ((step, parts), row) in spaced(&steps, MOST_ROWS).zip(0_u32..) {
        let (title, total, mut from) =
            (words::step(&step.plan), parts.iter().map(|(_, ms)| ms).sum::<f64>(), 0.0);
        for ((name, ms), colour) in parts.iter().zip(PALETTE).filter(|((_, ms), _)| *ms > 0.0) {
            let tip =
                format!("{title}\n{name}: {}, {:.0}% of {metric}", milliseconds(*ms), ms / total * 100.0);
            let ends = [Mark::at(from, row.into()), Mark::with_tip(from + ms, row.into(), tip)];
            series.push(Series::new(*name, colour, Shape::Bars(0.6), ends));
            from += ms;
        }
        rows.push(title);
    }
    Chart {
        title: format!("Where {metric} goes"),
        caption: caption.into(),
        x: Axis::new(format!("mean {metric}, ms"), Scale::FromZero),
        y: Axis::new("", Scale::Rows(rows)),
        series,
        ..Chart::default()
    }
}
