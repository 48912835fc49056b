//! What the reports say about any number of runs side by side.

use itertools::Itertools;

use super::csv::{cell, text_cell, write};
use super::document::{Answer, Block, Document, Role, Section};
use super::grid::Grid;
use super::words::{self, change, figure_name, with_unit};
use crate::analysis::compare::{LoadRanking, Ranking, Standing};
use crate::analysis::point::Point;
use crate::data::metric::{Figure, Metric, Statistic};
use crate::data::text::{brief, date};

/// Of the lines below the headline.
const MOST_LINES: usize = 6;
const TTFT: Figure = Figure::Latency(Metric::Ttft, Statistic::P50);
const TPOT: Figure = Figure::Latency(Metric::Tpot, Statistic::P50);
const E2E: Figure = Figure::Latency(Metric::E2e, Statistic::P50);

pub fn document(ranking: &Ranking) -> Document {
    let standings = || ranking.loads.iter().flat_map(|load| &load.runs);
    let doubts =
        standings().filter_map(|standing| Some((standing.doubt?, standing.run))).unique().into_group_map();
    let doubts = doubts.into_iter().sorted().map(|(doubt, runs)| format!("{}: {doubt}.", runs.join(", ")));
    let figures = ranking.loads.iter().filter_map(ranked_by).unique().join(" or ");
    let method = (!figures.is_empty()).then(|| {
        format!(
            "Runs are ranked by {figures} (--by), and share a rank where they are within noise. Each repeat is one \
             sample, and {}% is assumed between runs (--noise).",
            (ranking.noise * 1e4).round() / 100.0
        )
    });
    let runs = ranking.runs.iter().map(|named| {
        let servers = named.run.plan().targets.iter().map(words::server).unique().join("; ");
        let commit =
            named.run.header.commit.as_deref().map(|name| format!(", commit {}", words::commit(name)));
        let findings = named.run.findings().iter().map(|finding| finding.code).unique().join(", ");
        let findings = if findings.is_empty() { findings } else { format!(" Findings: {findings}.") };
        let began = date(named.run.header.origin_unix_us);
        Block::Item(format!(
            "{}: {servers}, {began} UTC{}.{findings}",
            named.name,
            commit.unwrap_or_default()
        ))
    });
    let differences = ranking.differences.iter().map(|difference| Block::Item(format!("{difference}.")));
    let sections = vec![
        Section::new("Capacity and loads", [capacities(ranking), loads(ranking)]).with_role(Role::Answer),
        Section::new("Runs", runs).titled(),
        Section::new("Differences", differences).titled(),
        Section::new("Notes", doubts.chain(method).map(Block::Text)).with_role(Role::Notes),
    ];
    Document { title: "llmbench comparison".into(), answer: answer(ranking), sections, ..Document::default() }
}

/// The figure that decides at a load, in words.
pub fn ranked_by(load: &LoadRanking) -> Option<String> {
    Some(figure_name(load.ranked_by?) + if load.per_token { " a token" } else { "" })
}

fn firsts<'a>(load: &'a LoadRanking) -> Vec<&'a str> {
    load.runs.iter().filter(|standing| standing.rank == Some(1)).map(|standing| standing.run).collect()
}

fn answer(ranking: &Ranking) -> Answer {
    let ranked: Vec<&LoadRanking> = ranking.loads.iter().filter(|load| load.ranked_by.is_some()).collect();
    let highest: Vec<&str> =
        ranking.capacities.iter().filter(|it| it.rank == Some(1)).map(|it| it.run).collect();
    let always_first: Vec<&str> = (ranking.runs.iter().map(|named| named.name))
        .filter(|name| ranked.iter().all(|load| firsts(load).contains(name)))
        .collect();
    let everywhere = if ranked.len() > 1 { " at every load" } else { "" };
    let headline = match (&highest[..], &always_first[..]) {
        ([only], _) => format!("{only} has the highest capacity."),
        ([_, ..], _) => {
            format!("{} have the same capacity, as far as the searches tell.", words::listed(&highest))
        }
        _ if ranked.is_empty() && ranking.differences.is_empty() => {
            "The runs are shown side by side, without a verdict.".into()
        }
        _ if ranked.is_empty() => {
            "The runs were not asked the same, so they are shown side by side, without a verdict.".into()
        }
        _ if ranked.iter().all(|load| firsts(load).is_empty()) => {
            "No run did the work, so none is ranked.".into()
        }
        (_, []) => "No run is first at every load.".into(),
        (_, [only]) if ranked.iter().all(|load| firsts(load).len() == 1) => {
            format!("{only} is first{everywhere}.")
        }
        (_, [only]) => format!("{only} is first, or within noise of the first, at every load."),
        (_, several) => format!("{} share first place{everywhere}, within noise.", words::listed(several)),
    };
    let line = |load: &&LoadRanking| {
        let (figure, first) = (load.ranked_by?, load.runs.first().filter(|first| first.rank.is_some())?);
        let behind = |other: &Standing| Some(format!("{} {}", other.run, change(other.ratio?)));
        let own = format!("{} {}", first.run, with_unit(figure, first.value?));
        let all =
            [own].into_iter().chain(load.runs[1..].iter().filter_map(behind).take(MOST_LINES)).join(", ");
        Some(format!("At {}, {}: {all}.", words::load(first.point.plan), ranked_by(load)?))
    };
    let mut lines: Vec<String> = ranked.iter().filter_map(line).take(MOST_LINES).collect();
    if ranked
        .iter()
        .flat_map(|load| &load.runs)
        .any(|standing| standing.ratio.is_some() && standing.interval.is_none())
    {
        lines.push("Without intervals the order may be chance; measure with --repeats 5.".into());
    }
    let is_alone =
        |name: &&str| !ranked.iter().flat_map(|load| &load.runs).any(|standing| standing.run == *name);
    let alone = ranking.runs.iter().map(|named| named.name).filter(is_alone).join(", ");
    if !ranked.is_empty() && !alone.is_empty() {
        lines.push(format!("Not ranked, as no other run was asked the same: {alone}."));
    }
    lines.extend(ranking.warnings.iter().map(|warning| format!("Warning: {warning}.")));
    Answer {
        headline,
        lines,
        facts: words::workloads(ranking.runs.iter().map(|named| named.run)),
        ..Answer::default()
    }
}

fn level(point: Option<&Point>, figure: Figure) -> String {
    let value = point.and_then(|point| point.level(figure));
    value.map_or("-".into(), |value| {
        if figure == Figure::Throughput { brief(value) } else { with_unit(figure, value) }
    })
}

fn rank(rank: Option<usize>) -> String {
    rank.map_or("-".into(), |rank| rank.to_string())
}

fn capacities(ranking: &Ranking) -> Block {
    let mut grid = Grid::new(&["rank", "run"], &["capacity", "too much", "tok/s", "TTFT p50", "TPOT p50"]);
    for standing in &ranking.capacities {
        let load = |load: Option<f64>| match load {
            Some(rate) if standing.is_rate => format!("{}/s", brief(rate)),
            Some(users) => words::counted(users as usize, "user"),
            None => "-".into(),
        };
        let figures = [Figure::Throughput, TTFT, TPOT].map(|figure| level(standing.point.as_ref(), figure));
        grid.row(
            [rank(standing.rank), standing.run.into(), load(standing.capacity), load(standing.missed_at)]
                .into_iter()
                .chain(figures),
        );
    }
    Block::Table(grid)
}

fn loads(ranking: &Ranking) -> Block {
    let standings = || ranking.loads.iter().flat_map(|load| &load.runs);
    let deciding: Vec<Figure> = ranking.loads.iter().filter_map(|load| load.ranked_by).collect();
    let streams = standings().any(|standing| standing.point.level(TTFT).is_some());
    let usual = if streams { vec![Figure::Throughput, TTFT, TPOT] } else { vec![Figure::Requests, E2E] };
    let has_lapses = |figure: &Figure| {
        let flawless = f64::from(figure.more_is_better());
        standings().any(|standing| standing.point.level(*figure).is_some_and(|share| share != flawless))
    };
    let lapses = [Figure::Errors, Figure::Valid].into_iter().filter(has_lapses).collect::<Vec<_>>();
    // A terminal has room for three.
    let speeds = deciding.iter().copied().chain(usual).unique_by(ToString::to_string).take(3 - lapses.len());
    let figures: Vec<Figure> = speeds.chain(lapses).unique_by(ToString::to_string).collect();
    let per_token = |load: &LoadRanking, figure| load.per_token && load.ranked_by == Some(figure);
    let names: Vec<String> = figures
        .iter()
        .map(|figure| if *figure == Figure::Throughput { "tok/s".into() } else { figure_name(*figure) })
        .collect();
    let verdict: &[&str] = if deciding.is_empty() { &[] } else { &["rank", "vs first", "95% interval"] };
    let mut grid = Grid::new(
        &["load", "run"],
        &[&names.iter().map(String::as_str).collect::<Vec<_>>()[..], verdict].concat(),
    );
    for load in &ranking.loads {
        for standing in &load.runs {
            let label = standing.point.plan.label.as_ref().filter(|label| load.point.starts_with(*label));
            let name = label.map(|label| format!("{label}, ")).unwrap_or_default()
                + &words::load(standing.point.plan);
            let interval = standing
                .interval
                .map(|ends| ends.map(|end| format!("{:+.0}", (end - 1.0) * 100.0)).join("..") + "%");
            let against = [
                rank(standing.rank),
                standing.ratio.map(change).unwrap_or_default(),
                interval.unwrap_or_default(),
            ];
            let levels =
                figures.iter().map(|figure| match standing.value.filter(|_| per_token(load, *figure)) {
                    Some(value) => with_unit(*figure, value) + "/tok",
                    None => level(Some(&standing.point), *figure),
                });
            grid.row(
                [name, standing.run.into()]
                    .into_iter()
                    .chain(levels)
                    .chain(against.into_iter().take(verdict.len())),
            );
        }
    }
    Block::Table(grid)
}

/// A row for each run at each load, and for each capacity.
pub fn csv(ranking: &Ranking) -> String {
    let row = |point: &str,
               run: &str,
               rank: Option<usize>,
               standing: Option<&Standing>,
               capacity: Option<f64>,
               at: Option<&Point>| {
        let interval = standing.and_then(|standing| standing.interval);
        let own = [
            ("point", text_cell(Some(point))),
            ("run", text_cell(Some(run))),
            ("rank", cell(rank)),
            ("ratio", cell(standing.and_then(|standing| standing.ratio))),
            ("low", cell(interval.map(|[low, _]| low))),
            ("high", cell(interval.map(|[_, high]| high))),
            ("capacity", cell(capacity)),
        ];
        let figures =
            Figure::SHOWN.map(|figure| (figure.to_string(), cell(at.and_then(|point| point.level(figure)))));
        own.into_iter().map(|(name, cell)| (name.to_owned(), cell)).chain(figures).collect()
    };
    let capacities = ranking
        .capacities
        .iter()
        .map(|it| row("capacity", it.run, it.rank, None, it.capacity, it.point.as_ref()));
    let standings =
        ranking.loads.iter().flat_map(|load| load.runs.iter().map(move |standing| (load, standing)));
    write(capacities.chain(
        standings.map(|(load, it)| row(&load.point, it.run, it.rank, Some(it), None, Some(&it.point))),
    ))
}
