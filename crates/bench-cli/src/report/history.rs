//! What the reports say about a series of builds.

use itertools::Itertools;

use super::csv::{cell, text_cell, write};
use super::document::{Answer, Block, Document, Role, Section};
use super::grid::Grid;
use super::words::{self, counted, figure_name};
use crate::analysis::history::{Build, History, LevelChange, Series};
use crate::data::text::{brief, date, printable, sparkline};
use crate::data::verdict::Verdict;

/// Of the changes that the answer spells out.
const MOST_LINES: usize = 8;
/// The figures that fit beside a build's name, commit and date.
const COLUMNS: usize = 3;

pub fn document(history: &History) -> Document {
    let odd =
        history.series.iter().flat_map(|series| series.outliers.iter().map(move |build| (*build, series)));
    let odd = odd.into_group_map().into_iter().sorted_by_key(|(build, _)| *build).map(|(build, series)| {
        let figures = series.iter().map(|series| figure_name(series.metric)).unique().join(", ");
        format!(
            "{} stands out in {figures}, but the next build does not, so it is no change.",
            history.builds[build].run
        )
    });
    let incomplete = history.builds.iter().filter(|build| !build.complete).map(|build| &build.run).join(", ");
    let incomplete = (!incomplete.is_empty())
        .then(|| format!("Incomplete, so only their finished steps count: {incomplete}."));
    let is_partial = history.series.iter().any(|series| series.values.contains(&None));
    let gaps = is_partial
        .then(|| "Not every build measured the same. Each is held only against those that did.".to_owned());
    let sections = vec![
        Section::new("Builds", builds(history)),
        Section::new("Notes", odd.chain(incomplete).chain(gaps).map(Block::Text)).with_role(Role::Notes),
    ];
    Document { title: "llmbench history".into(), answer: answer(history), sections, ..Document::default() }
}

pub fn name(build: &Build) -> String {
    let commit = build.commit.as_deref().map(|commit| format!("commit {}, ", words::commit(commit)));
    format!("{} ({}{})", build.run, commit.unwrap_or_default(), date(build.origin_unix_us))
}

pub fn level(series: &Series, value: f64) -> String {
    if series.metric.is_share() {
        format!("{:.1}%", value * 100.0)
    } else {
        format!("{} {}", brief(value), series.unit)
    }
}

pub fn sentence(history: &History, change: &LevelChange) -> String {
    let series = &history.series[change.series];
    let size = change.ratio.zip(change.interval).map(|(ratio, [low, high])| {
        format!(", {} ({} to {})", words::change(ratio), words::change(low), words::change(high))
    });
    let [before, after] = [change.before, change.after].map(|value| level(series, value));
    format!(
        "{} at {}: {before} to {after}{}",
        figure_name(change.metric),
        change.point,
        size.unwrap_or_default()
    )
}

/// The series that are worth a look: not an error rate that stays at none.
pub fn shown(history: &History) -> impl Iterator<Item = (usize, &Series)> {
    history
        .series
        .iter()
        .enumerate()
        .filter(|(_, series)| series.values.iter().flatten().any(|value| *value != 0.0))
}

fn answer(history: &History) -> Answer {
    let (changes, count) = (&history.changes, counted(history.builds.len(), "build"));
    let worse: Vec<usize> =
        changes.iter().filter(|change| change.worse).map(|change| change.build).dedup().collect();
    let sensitivity = history
        .series
        .iter()
        .filter(|series| !series.metric.is_share())
        .filter_map(|series| series.detectable);
    let sensitivity = sensitivity.minmax().into_option();
    let gap = |build: &Build| {
        let broken = build.broken_work.first().map(|defect| format!("In {}, {defect}.", build.run));
        let unlike = || {
            Some(format!(
                "{} cannot be held against the builds before it: {}.",
                build.run,
                build.not_compared.as_ref()?
            ))
        };
        broken.or_else(unlike)
    };
    let mut gaps: Vec<String> = history.builds.iter().rev().filter_map(gap).take(MOST_LINES).collect();
    let newest = history.builds.last().filter(|newest| gap(newest).is_some());
    let (verdict, headline) = match (&worse[..], changes.first()) {
        _ if let Some(newest) = newest => {
            let is_worse = !worse.is_empty() || newest.broken_work.iter().any(|defect| defect.kind.fails());
            (if is_worse { Verdict::Fail } else { Verdict::Inconclusive }, gaps.remove(0))
        }
        ([only], _) => (Verdict::Fail, format!("Worse from {}.", name(&history.builds[*only]))),
        ([.., last], _) => (
            Verdict::Fail,
            format!("Worse {} times, last from {}.", worse.len(), name(&history.builds[*last])),
        ),
        _ if !gaps.is_empty() => (
            Verdict::Inconclusive,
            "No build is worse than those measured alike, but not all can be compared.".into(),
        ),
        (_, Some(first)) => {
            (Verdict::Pass, format!("Never worse, and better from {}.", name(&history.builds[first.build])))
        }
        _ if sensitivity.is_none() => {
            (Verdict::Inconclusive, "Too few builds were measured alike to tell a change from noise.".into())
        }
        _ => (Verdict::Pass, format!("No change in {count}.")),
    };
    let line = |change: &LevelChange| {
        let alone = if change.builds_since == 1 { "; only this build shows it" } else { "" };
        let way = if change.worse { "worse" } else { "better" };
        format!("{}, {way}: {}{alone}.", change.run, sentence(history, change))
    };
    let mut lines: Vec<String> =
        changes[changes.len().saturating_sub(MOST_LINES)..].iter().map(line).collect();
    lines.extend(
        (changes.len() > MOST_LINES).then(|| format!("--format json lists all {} changes.", changes.len())),
    );
    lines.extend(gaps);
    if let Some(LevelChange { previous_commit: Some(good), commit: Some(bad), .. }) =
        changes.iter().rfind(|change| change.worse)
        && good != bad
    {
        let [good, bad] = [good, bad].map(|commit| words::commit(commit));
        lines.push(format!("To search the commits between: llmbench bisect --good {good} --bad {bad} …"));
    }
    lines.extend(sensitivity.filter(|_| changes.is_empty()).map(|(least, most)| {
        format!(
            "Depending on the figure, a step of {:.0}% to {:.0}% would have shown.",
            least * 100.0,
            most * 100.0
        )
    }));
    let dates = history.builds.iter().map(|build| build.origin_unix_us).minmax().into_option();
    let facts = words::facts_of(
        "Builds",
        dates.map(|(first, last)| format!("{count}, from {} to {} UTC", date(first), date(last))),
    );
    Answer { verdict: Some(verdict), headline, lines, facts, ..Answer::default() }
}

fn builds(history: &History) -> Vec<Block> {
    let mut blocks = Vec::new();
    let all: Vec<(usize, &Series)> = shown(history).collect();
    for columns in
        all.chunk_by(|(_, a), (_, b)| a.point == b.point).flat_map(|at_one_load| at_one_load.chunks(COLUMNS))
    {
        let head = |(_, series): &(usize, &Series)| {
            if series.unit.ends_with("/s") { series.unit.to_owned() } else { figure_name(series.metric) }
        };
        let names: Vec<String> = columns.iter().map(head).chain(["change".into()]).collect();
        let mut grid =
            Grid::new(&["build", "commit", "date"], &names.iter().map(String::as_str).collect::<Vec<_>>());
        for (place, build) in history.builds.iter().enumerate() {
            let value = |series: &Series| {
                series.values[place].map(|value| {
                    if series.unit.ends_with("/s") { brief(value) } else { level(series, value) }
                })
            };
            let values: Vec<Option<String>> = columns.iter().map(|(_, series)| value(series)).collect();
            if values.iter().all(Option::is_none) {
                continue;
            }
            let here = |change: &&LevelChange| {
                change.build == place && columns.iter().any(|(series, _)| *series == change.series)
            };
            let way = history.changes.iter().filter(here).map(|change| change.worse).max();
            let way = way.map_or("", |is_worse| if is_worse { "worse" } else { "better" });
            let commit = build.commit.as_deref().map_or("-", words::commit);
            let day = date(build.origin_unix_us).split(' ').next().unwrap_or_default().to_owned();
            let values = values.into_iter().map(|value| value.unwrap_or("-".into()));
            grid.row([build.run.clone(), commit.into(), day].into_iter().chain(values).chain([way.into()]));
        }
        blocks.extend([Block::Text(format!("At {}:", columns[0].1.point)), Block::Table(grid)]);
    }
    blocks
}

/// A block for each of the latest builds. The scale spans at least a tenth, so that noise looks flat.
pub fn chart(history: &History) -> String {
    const MOST_BUILDS: usize = 40;
    const LEAST_SPAN: f64 = 0.1;
    let line = |(_, series): (usize, &Series)| {
        let values = &series.values[series.values.len().saturating_sub(MOST_BUILDS)..];
        let (low, high) = values.iter().flatten().copied().minmax().into_option()?;
        let name =
            crate::data::text::excerpt(&format!("{}, {}", figure_name(series.metric), series.point), 36);
        Some(format!(
            "{:38}{}\n",
            printable(&name),
            sparkline(values, low, high.max(low * (1.0 + LEAST_SPAN)))
        ))
    };
    shown(history).filter_map(line).collect()
}

/// A row for each figure of each build.
pub fn csv(history: &History) -> String {
    let row = |(number, series): (usize, &Series), place: usize| {
        let build = &history.builds[place];
        let change = history.changes.iter().find(|change| (change.build, change.series) == (place, number));
        let columns = [
            ("run", text_cell(Some(&build.run))),
            ("commit", text_cell(build.commit.as_deref())),
            ("date", date(build.origin_unix_us)),
            ("point", text_cell(Some(&series.point))),
            ("metric", series.metric.to_string()),
            ("unit", series.unit.to_owned()),
            ("value", series.values[place]?.to_string()),
            ("change", cell(change.and_then(|change| change.ratio))),
        ];
        Some(columns.map(|(name, cell)| (name.to_owned(), cell)).into())
    };
    write(
        history
            .series
            .iter()
            .enumerate()
            .cartesian_product(0..history.builds.len())
            .filter_map(|(series, place)| row(series, place)),
    )
}
