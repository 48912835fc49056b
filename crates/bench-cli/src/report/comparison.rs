//! What the table, Markdown and HTML reports say about a comparison.

use super::content::{describe, optional};
use super::document::{Block, Document, Section};
use super::grid::Grid;
use crate::analysis::compare::{Comparison, FigureCheck};
use crate::analysis::point::Point;
use crate::data::metric::Figure;
use crate::data::verdict::Verdict;

pub fn document(comparison: &Comparison) -> Document {
    let title = match comparison.verdict {
        Some(verdict) => format!("llmbench gate: {}", verdict.name()),
        None => "llmbench comparison".into(),
    };
    let mut sections: Vec<Section> =
        (0..comparison.pairs.len()).map(|pair| changes(comparison, pair)).collect();
    let differences = comparison.differences.iter().map(|difference| Block::Text(format!("{difference}.")));
    sections.push(Section::new("Other settings", differences));
    sections.push(Section::new("Method", method(comparison).into_iter().map(Block::Text)));
    let lead = [verdict(comparison), sides(comparison)].concat();
    Document { title, lead, findings: comparison.findings.clone(), sections }
}

fn verdict(comparison: &Comparison) -> Vec<String> {
    let Some(verdict) = comparison.verdict else {
        return comparison.obstacles.iter().map(|obstacle| format!("Warning: {obstacle}.")).collect();
    };
    let checks =
        comparison.checks.iter().map(|check| (check.metric.to_string(), &check.point, check.verdict));
    let slos = comparison.slos.iter().map(|slo| (slo.slo.to_string(), &slo.point, Some(slo.verdict)));
    let mut causes: Vec<String> = (checks.chain(slos).filter(|(.., own)| *own == Some(verdict)))
        .map(|(name, point, _)| format!("{name} at {point}"))
        .collect();
    let count = causes.len();
    if count > 4 {
        causes.splice(3.., [format!("{} more", count - 3)]);
    }
    let mut lines = vec![match verdict {
        Verdict::Pass => "PASS: every check is within its limit.".to_owned(),
        Verdict::Fail => format!("FAIL: {}.", causes.join("; ")),
        Verdict::Inconclusive if count > 0 => format!("INCONCLUSIVE: {}.", causes.join("; ")),
        Verdict::Inconclusive if comparison.obstacles.is_empty() => {
            "INCONCLUSIVE: no check applies.".to_owned()
        }
        Verdict::Inconclusive => {
            "INCONCLUSIVE: no check failed, but the measurements are unreliable.".to_owned()
        }
    }];
    lines.extend(comparison.obstacles.iter().map(|obstacle| format!("The gate cannot pass: {obstacle}.")));
    lines.extend(comparison.advice());
    lines
}

fn sides(comparison: &Comparison) -> Vec<String> {
    let Some(pair) = comparison.pairs.first() else { return Vec::new() };
    let line = |role: &str, name: &str, point: &Point| {
        let name = if comparison.is_in_turns() { String::new() } else { format!("{name}, ") };
        let repeats =
            if point.steps.len() == 1 { "1 repeat".into() } else { format!("{} repeats", point.steps.len()) };
        let command = point.target.and_then(|target| target.serve.as_ref());
        let command = command.map(|command| format!(", started by {command}")).unwrap_or_default();
        format!("{role}: {name}{repeats} of {}{command}", point.target.map(describe).unwrap_or_default())
    };
    let baselines = comparison.baselines.iter().zip(&pair.baselines);
    let baselines = baselines.map(|(baseline, point)| line("Baseline", baseline.name, point));
    baselines.chain([line("Candidate", comparison.candidate.name, &pair.candidate)]).collect()
}

fn changes(comparison: &Comparison, pair: usize) -> Section {
    let title = &comparison.pairs[pair].title;
    let checks = || comparison.checks.iter().filter(|check| check.pair == pair);
    let interval = format!("{:.0}% interval", comparison.confidence * 100.0);
    let last: &[&str] = if comparison.verdict.is_some() { &["limit", "verdict"] } else { &["change"] };
    let mut grid = Grid::new(&["figure"], &[&["baseline", "candidate", "ratio", &interval], last].concat());
    for check in checks() {
        let name = if check.metric.is_share() {
            check.metric.to_string()
        } else {
            format!("{} {}", check.metric, check.unit)
        };
        let figures =
            [name, level(check, check.baseline), level(check, check.candidate), change(check), ends(check)];
        grid.row(figures.into_iter().chain(limit(check)).chain([check.outcome().to_owned()]));
    }
    let mut blocks = vec![Block::Table(grid)];
    let mut doubts: Vec<&str> = checks().filter_map(|check| check.doubt).collect();
    doubts.sort_unstable();
    doubts.dedup();
    for doubt in doubts {
        let names: Vec<String> =
            checks().filter(|check| check.doubt == Some(doubt)).map(|c| c.metric.to_string()).collect();
        blocks.push(Block::Item(format!("{}: {doubt}", names.join(", "))));
    }
    for check in checks().filter(|check| check.left_out > 0 && check.doubt.is_none()) {
        blocks.push(Block::Item(format!(
            "{}: {} repeats are left out, in which the load generator could not keep up",
            check.metric, check.left_out
        )));
    }
    let slos = comparison.slos.iter().filter(|slo| slo.point == *title);
    blocks.extend(slos.map(|slo| Block::Item(format!("{} {}: {}", slo.verdict.name(), slo.slo, slo.detail))));
    Section { shows_title: true, ..Section::new(format!("At {title}"), blocks) }
}

fn level(check: &FigureCheck, value: Option<f64>) -> String {
    match (check.metric, value) {
        (Figure::Errors | Figure::Valid, Some(share)) => format!("{:.2}%", share * 100.0),
        _ => optional(value),
    }
}

/// A ratio, or a difference in percentage points.
fn ratio(check: &FigureCheck, value: f64) -> String {
    match check.metric {
        Figure::Errors | Figure::Valid => format!("{:+.2}", value * 100.0 + 0.0),
        _ if value < 10.0 => format!("{value:.3}"),
        _ if value < 1e4 => format!("{value:.0}"),
        _ => format!("{value:.0e}"),
    }
}

fn change(check: &FigureCheck) -> String {
    let unit = if check.metric.is_share() { "pt" } else { "" };
    check.change.map_or("-".into(), |change| ratio(check, change) + unit)
}

fn ends(check: &FigureCheck) -> String {
    check.interval.map_or("-".into(), |ends| ends.map(|end| ratio(check, end)).join(".."))
}

fn limit(check: &FigureCheck) -> Option<String> {
    check.limit.map(|share| ratio(check, check.metric.off_scale(check.metric.shift_of(share))))
}

/// A check in one line.
pub fn sentence(check: &FigureCheck) -> String {
    let unit = if check.metric.is_share() { String::new() } else { format!(" {}", check.unit) };
    format!(
        "{} to {}{unit}: {}, interval {}{}{}",
        level(check, check.baseline),
        level(check, check.candidate),
        change(check),
        ends(check),
        limit(check).map(|limit| format!(", limit {limit}")).unwrap_or_default(),
        check.doubt.map(|doubt| format!("; {doubt}")).unwrap_or_default()
    )
}

fn method(comparison: &Comparison) -> Option<String> {
    let noise = format!("{}%", (comparison.noise * 1e4).round() / 100.0);
    let source = match comparison.baselines.len() {
        0 => return None,
        _ if comparison.is_in_turns() => {
            "Baseline and candidate were measured alternately, and any linear drift is removed.".to_owned()
        }
        1 => format!("One baseline cannot show the noise between runs, so {noise} is assumed (--noise)."),
        2 => format!(
            "The noise between runs is the two baselines' spread, and is assumed to be at least {noise} (--noise)."
        ),
        count => format!("The noise between runs is the spread of the {count} baselines."),
    };
    Some(format!(
        "Ratios are candidate over baseline, and errors differ in points. Each repeat is one sample. {source}"
    ))
}
