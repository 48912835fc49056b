//! What the table, Markdown and HTML reports say about a comparison.

use super::content::optional;
use super::document::{Answer, Block, Document, Role, Section};
use super::grid::Grid;
use super::{doubts, words};
use crate::analysis::compare::{Comparison, FigureCheck, SHARED_MACHINE_NOISE};
use crate::analysis::point::Point;
use crate::analysis::stats::mean;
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
    let (findings, lag) = doubts::set_apart(comparison.candidate.run, comparison.findings.clone());
    let notes = lag.into_iter().chain(method(comparison)).map(Block::Text);
    sections.push(Section::new("Notes", notes).with_role(Role::Notes));
    let (mut lines, candidate) = (verdict(comparison), comparison.candidate.run);
    let headline = lines.remove(0);
    lines.extend(deciding(comparison));
    lines.extend(cache_hits(comparison));
    lines.extend(comparison.outdated_baselines.clone());
    let facts = [words::workloads([candidate]), sides(comparison), words::date(candidate)].concat();
    let answer = Answer { verdict: comparison.verdict, headline, lines, facts, ..Answer::default() };
    Document { title, answer, findings, sections }
}

/// The point at which the sides' hit rates lie furthest apart, if that is far enough to move TTFT.
fn cache_hits(comparison: &Comparison) -> Option<String> {
    const NOTICEABLE_GAP: f64 = 0.05;
    let rate = |points: &[Point]| {
        mean(points.iter().flat_map(|point| &point.steps).filter_map(|step| step.summary.cache_hit_rate))
    };
    let rates = comparison.pairs.iter().filter_map(|pair| {
        Some((&pair.title, rate(&pair.baselines)?, rate(std::slice::from_ref(&pair.candidate))?))
    });
    let (title, before, after) = rates.max_by(|a, b| (a.1 - a.2).abs().total_cmp(&(b.1 - b.2).abs()))?;
    ((after - before).abs() >= NOTICEABLE_GAP).then(|| {
        format!(
            "At {title}, the prefix cache hit rate went from {:.0}% to {:.0}%.",
            100.0 * before,
            100.0 * after
        )
    })
}

/// The checks that failed, or without a gate the largest changes.
fn deciding(comparison: &Comparison) -> Vec<String> {
    const MOST: usize = 4;
    let size = |check: &FigureCheck| check.change.map_or(0.0, |change| check.metric.to_scale(change).abs());
    let mut checks: Vec<&FigureCheck> = comparison
        .checks
        .iter()
        .filter(|check| ["fail", "worse", "better"].contains(&check.outcome()))
        .collect();
    checks.sort_by(|a, b| size(b).total_cmp(&size(a)));
    let line = |check: &&FigureCheck| {
        let [before, after] = [check.baseline, check.candidate].map(|value| level(check, value));
        let ratio = check.change.filter(|_| !check.metric.is_share());
        let size =
            ratio.map(|ratio| format!(" {}, {}", check.unit, words::change(ratio))).unwrap_or_default();
        format!(
            "{} at {}: {before} to {after}{size}.",
            words::figure_of(check.class.as_deref(), check.metric),
            check.point
        )
    };
    checks.iter().take(MOST).map(line).collect()
}

fn without_a_gate(comparison: &Comparison) -> String {
    let count = |outcome: &str| comparison.checks.iter().filter(|check| check.outcome() == outcome).count();
    let (name, all) = (comparison.candidate.name, comparison.checks.len());
    let ratios = || comparison.checks.iter().filter(|check| !check.metric.is_share());
    match (count("worse"), count("better")) {
        _ if comparison.has_broken_work() => {
            "The runs did not both do the work, so neither is the better.".into()
        }
        (0, 0) if ratios().all(|check| check.outcome() == "unknown") => {
            "The runs cannot show whether their differences are noise; see the table.".into()
        }
        (0, 0) => "No figure differs beyond noise.".into(),
        (worse, 0) => format!("{name} is worse in {worse} of {all} figures."),
        (0, better) => format!("{name} is better in {better} of {all} figures."),
        (worse, better) => format!("{name} is worse in {worse} of {all} figures, and better in {better}."),
    }
}

/// The headline, and what qualifies it.
fn verdict(comparison: &Comparison) -> Vec<String> {
    let Some(verdict) = comparison.verdict else {
        let warnings = comparison.broken_work.iter().chain(&comparison.obstacles);
        let warnings = warnings.map(|obstacle| format!("Warning: {obstacle}."));
        return [without_a_gate(comparison)].into_iter().chain(warnings).collect();
    };
    let checks = comparison.checks.iter().map(|check| (check.name(), &check.point, check.verdict));
    let slos = comparison.slos.iter().map(|slo| (slo.slo.to_string(), &slo.point, Some(slo.verdict)));
    let mut causes: Vec<String> = (checks.chain(slos).filter(|(.., own)| *own == Some(verdict)))
        .map(|(name, point, _)| format!("{name} at {point}"))
        .collect();
    causes.splice(..0, comparison.broken_work.iter().cloned());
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

fn sides(comparison: &Comparison) -> Vec<(String, String)> {
    let Some(pair) = comparison.pairs.first() else { return Vec::new() };
    let line = |role: &str, name: &str, point: &Point| {
        let name = if comparison.is_in_turns() { String::new() } else { format!("{name}, ") };
        let repeats =
            if point.steps.len() == 1 { "1 repeat".into() } else { format!("{} repeats", point.steps.len()) };
        let command = point.target.and_then(|target| target.serve.as_ref());
        let command = command.map(|command| format!(", started by {command}")).unwrap_or_default();
        (
            role.to_owned(),
            format!("{name}{repeats} of {}{command}", point.target.map(words::server).unwrap_or_default()),
        )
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
        let name =
            if check.metric.is_share() { check.name() } else { format!("{} {}", check.name(), check.unit) };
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
            checks().filter(|check| check.doubt == Some(doubt)).map(|c| c.name()).collect();
        blocks.push(Block::Item(format!("{}: {doubt}", names.join(", "))));
    }
    for check in checks().filter(|check| check.left_out > 0 && check.doubt.is_none()) {
        blocks.push(Block::Item(format!(
            "{}: {} repeats are left out, in which the load generator could not keep up",
            check.name(),
            check.left_out
        )));
    }
    let slos = comparison.slos.iter().filter(|slo| slo.point == *title);
    blocks.extend(slos.map(|slo| Block::Item(format!("{} {}: {}", slo.verdict.name(), slo.slo, slo.detail))));
    Section::new(format!("At {title}"), blocks).titled()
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
        count => format!(
            "The noise between runs is the spread of the {count} baselines, pooled with an assumed {noise} (--noise)."
        ),
    };
    let is_cautious =
        comparison.verdict.is_some() && !comparison.noise_is_stated && !comparison.is_in_turns();
    let caution =
        is_cautious.then(|| format!(" Runs on a shared machine can differ by {:.0}%, so a figure that is only a little past its limit is inconclusive. On a quiet machine, --noise 1% settles it.", SHARED_MACHINE_NOISE * 100.0));
    let source = source + &caution.unwrap_or_default();
    Some(format!(
        "Ratios are candidate over baseline, and errors differ in points. Each repeat is one sample. {source}"
    ))
}
