//! Charts of a comparison's checks.

use super::chart::{ALARM, Axis, Chart, Mark, NEUTRAL, PALETTE, Scale, Series, Shape};
use super::group::spaced;
use crate::analysis::compare::{Comparison, FigureCheck};

use crate::report::comparison::sentence;

const MOST_POINTS: usize = 8;

/// For each point, every change with its interval, and the repeats behind it.
pub fn charts(comparison: &Comparison) -> Vec<Chart> {
    let places: Vec<usize> = (0..comparison.pairs.len()).collect();
    let of_pair = |pair: &usize| {
        let is_ratio = |check: &&FigureCheck| check.pair == *pair && !check.metric.is_share();
        let checks: Vec<&FigureCheck> = comparison.checks.iter().filter(is_ratio).collect();
        let title = &comparison.pairs[*pair].title;
        [intervals(title, &checks, comparison.confidence), repeats(title, &checks)]
    };
    spaced(&places, MOST_POINTS).flat_map(of_pair).collect()
}

fn percent(ratio: f64) -> f64 {
    (ratio.min(100.0) - 1.0) * 100.0
}

fn rows(checks: &[&FigureCheck]) -> Axis {
    Axis::new("", Scale::Rows(checks.iter().map(|check| check.name()).collect()))
}

fn intervals(title: &str, checks: &[&FigureCheck], confidence: f64) -> Chart {
    let ends = [-0.5, checks.len() as f64 - 0.5].map(|y| Mark::with_tip(0.0, y, "no change".into()));
    let mut series =
        vec![Series::new("", NEUTRAL, Shape::Line, ends.into_iter().filter(|_| !checks.is_empty()))];
    for (check, row) in checks.iter().zip(0_u32..) {
        let at = |ratio: f64| Mark::at(percent(ratio), row.into());
        let colour = match check.outcome() {
            "fail" | "worse" => ALARM,
            "pass" | "better" => PALETTE[2],
            "inconclusive" => PALETTE[1],
            _ => PALETTE[0],
        };
        let estimate = check.change.map(|change| Mark { tip: Some(sentence(check)), ..at(change) });
        let limit = check.limit.map(|share| at(check.metric.off_scale(check.metric.shift_of(share))));
        series.extend([
            Series::new(
                check.outcome(),
                colour,
                Shape::Bars(0.12),
                check.interval.into_iter().flatten().map(at),
            ),
            Series::new(check.outcome(), colour, Shape::Curve, estimate),
            Series::new("limit", NEUTRAL, Shape::Ticks, limit),
        ]);
    }
    Chart {
        title: format!("Changes at {title}"),
        caption: format!("The candidate against the baseline, with {:.0}% intervals.", confidence * 100.0),
        x: Axis::new("change, %", Scale::Tight),
        y: rows(checks),
        series,
        rules: Vec::new(),
    }
}

fn repeats(title: &str, checks: &[&FigureCheck]) -> Chart {
    const MOST_REPEATS: usize = 60;
    let side = |side: usize, name: &str| {
        let marks = checks.iter().zip(0_u32..).flat_map(|(check, row)| {
            spaced(&check.repeats[side], MOST_REPEATS).filter_map(move |value| {
                let tip = format!("{} {} {}", check.metric, crate::data::text::figure(*value), check.unit);
                Some(Mark::with_tip(
                    percent(value / check.baseline?),
                    f64::from(row) + 0.3 * side as f64 - 0.15,
                    tip,
                ))
            })
        });
        Series::new(name, PALETTE[side], Shape::Dots, marks)
    };
    Chart {
        title: format!("Repeats at {title}"),
        caption: "Each dot is a repeat, which is one sample of the comparison.".into(),
        x: Axis::new("against the baseline's mean, %", Scale::Tight),
        y: rows(checks),
        series: vec![side(0, "baseline"), side(1, "candidate")],
        rules: Vec::new(),
    }
}
