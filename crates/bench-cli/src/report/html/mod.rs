//! The report as one HTML file. Charts are SVG inside it, so it needs no network, and a script only for tooltips.

mod changes;
mod chart;
mod group;
mod load;
mod requests;

use serde_json::{Value, json};

use super::content::{CAPACITY, CHECKLIST};
use super::document::{Block, Document, Section};
use super::grid::Grid;
use super::markup::Escaped;
use crate::analysis::compare::{Comparison, Point};
use crate::analysis::findings::Finding;
use crate::analysis::run::Run;
use crate::data::slo::Slo;
use chart::Chart;
use group::{Group, spaced};

/// Rows of one table and paragraphs of one section; the CSV report has no such limit.
const MOST_ROWS: usize = 2000;

pub fn of_run(run: &Run) -> String {
    let groups = Group::of_run(run);
    // The steps of a diagnosis differ in more than load, so they form no curve.
    let mut overview = load::curves(if run.plan().is_diagnosis() { &[] } else { &groups }, &run.plan().slos);
    overview.push(load::streaming(run));
    page(&super::content::document(run), ("Load", overview), &groups, &[("", run)])
}

pub fn of_comparison(comparison: &Comparison) -> String {
    let groups = Group::of_comparison(comparison);
    let mut slos: Vec<Slo> = Vec::new();
    for check in &comparison.slos {
        slos.extend(Some(check.slo.clone()).filter(|slo| !slos.contains(slo)));
    }
    let mut overview = changes::charts(comparison);
    overview.extend(load::curves(&groups, &slos));
    let sides = comparison.baselines.iter().chain([&comparison.candidate]);
    let runs: Vec<(&str, &Run)> = if comparison.is_in_turns() {
        vec![("", comparison.candidate.run)]
    } else {
        sides.map(|side| (side.name, side.run)).collect()
    };
    page(&super::comparison::document(comparison), ("Changes", overview), &groups, &runs)
}

fn page(
    document: &Document,
    overview: (&str, Vec<Chart>),
    groups: &[Group],
    runs: &[(&str, &Run)],
) -> String {
    let title = Escaped(&document.title);
    let mut page = format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" \
         content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'\">\n\
         <title>{title}</title>\n<style>\n{}</style>\n</head>\n<body>\n<header>\n<h1>{title}</h1>\n",
        include_str!("page.css")
    );
    page.extend(document.lead.iter().map(|line| format!("<p>{}</p>\n", Escaped(line))));
    page += "</header>\n<main>\n<section>\n<h2>Findings</h2>\n";
    page.extend(document.findings.iter().take(MOST_ROWS).map(finding));
    page += if document.findings.is_empty() { "<p>None.</p>\n</section>\n" } else { "</section>\n" };
    let (answers, figures): (Vec<&Section>, Vec<&Section>) =
        document.sections().partition(|section| [CAPACITY, CHECKLIST].contains(&section.title.as_str()));
    page.extend(answers.into_iter().map(section));
    charts(&mut page, overview.0, overview.1);
    page += "<div class=\"tables\">\n";
    page.extend(figures.into_iter().map(section));
    page += "</div>\n";
    charts(&mut page, "Over time", requests::over_time(groups));
    charts(&mut page, "By request order", requests::by_order(groups));
    charts(&mut page, "Waterfall", requests::waterfalls(groups));
    charts(&mut page, "Distributions", requests::distributions(groups));
    page.extend(runs.iter().map(|(name, run)| settings(name, run)));
    page += concat!("</main>\n<script>\n", include_str!("tooltips.js"), "</script>\n</body>\n</html>\n");
    page
}

fn finding(finding: &Finding) -> String {
    format!(
        "<article class=\"finding {0}\">\n<h3><span>{0}</span> {1}</h3>\n<p>{2}</p>\n<p><b>Try:</b> {3}</p>\n</article>\n",
        finding.severity.name(),
        finding.code,
        Escaped(&finding.message),
        Escaped(&finding.advice)
    )
}

fn charts(page: &mut String, title: &str, mut charts: Vec<Chart>) {
    charts.retain(|chart| !chart.is_empty());
    if !charts.is_empty() {
        *page += &format!("<section>\n<h2>{title}</h2>\n<div class=\"charts\">\n");
        charts.iter().for_each(|chart| chart.write(page));
        *page += "</div>\n</section>\n";
    }
}

fn section(section: &Section) -> String {
    let blocks = section.blocks.iter().take(MOST_ROWS).map(|block| match block {
        Block::Text(text) => format!("<p>{}</p>\n", Escaped(text)),
        Block::Item(text) => format!("<p class=\"item\">{}</p>\n", Escaped(text)),
        Block::Table(grid) => table(grid),
    });
    let (title, rest) = (Escaped(&section.title), left_off(section.blocks.len()));
    format!("<section>\n<h2>{title}</h2>\n{}{rest}</section>\n", blocks.collect::<String>())
}

fn left_off(rows: usize) -> String {
    match rows.saturating_sub(MOST_ROWS) {
        0 => String::new(),
        more => format!("<p>{more} more are in run.json.</p>\n"),
    }
}

fn table(grid: &Grid) -> String {
    let row = |tag: &str, cells: &[String]| {
        let cell = |(column, text): (usize, &String)| {
            let class = match text.as_str() {
                _ if column < grid.word_columns => " class=\"words\"",
                "fail" | "worse" => " class=\"bad\"",
                "pass" | "better" => " class=\"good\"",
                _ => "",
            };
            format!("<{tag}{class}>{}</{tag}>", Escaped(text))
        };
        format!("<tr>{}</tr>\n", cells.iter().enumerate().map(cell).collect::<String>())
    };
    let body: String = grid.body().iter().take(MOST_ROWS).map(|cells| row("td", cells)).collect();
    let (head, rest) = (row("th", grid.head()), left_off(grid.body().len()));
    format!(
        "<div class=\"scroll\"><table>\n<thead>{head}</thead>\n<tbody>\n{body}</tbody>\n</table></div>\n{rest}"
    )
}

fn settings(name: &str, run: &Run) -> String {
    const MOST_POINTS: usize = 50;
    let plan = run.plan();
    let words = plan.command.iter().map(|word| shlex::try_quote(word).unwrap_or_default());
    let command = words.collect::<Vec<_>>().join(" ");
    let began = i64::try_from(run.header.origin_unix_us)
        .ok()
        .and_then(|us| jiff::Timestamp::from_microsecond(us).ok());
    let began = began.map(|began| began.strftime("%Y-%m-%d %H:%M UTC").to_string()).unwrap_or_default();
    let mut lines = format!("slos: {}\ngate: {}\n", flat(&json!(plan.slos)), flat(&json!(plan.gate)));
    lines.extend(
        plan.targets
            .iter()
            .enumerate()
            .map(|(at, target)| format!("\ntarget {at}: {}\n", flat(&json!(target)))),
    );
    let points = Point::all(run);
    lines.extend(
        spaced(&points, MOST_POINTS)
            .map(|point| format!("\n{}: {}\n", point.title(), flat(&json!(point.plan)))),
    );
    format!(
        "<section>\n<h2>Command and settings{}{}</h2>\n<pre>{}</pre>\n<p>llmbench {}, {began}</p>\n<pre class=\"settings\">{}</pre>\n</section>\n",
        if name.is_empty() { "" } else { " of " },
        Escaped(name),
        Escaped(&command),
        Escaped(&run.header.llmbench),
        Escaped(&lines)
    )
}

/// JSON on one line, with room to wrap.
fn flat(value: &Value) -> String {
    match value {
        Value::Object(fields) => {
            let fields = fields.iter().filter(|(_, value)| !value.is_null());
            format!(
                "{{{}}}",
                fields.map(|(key, value)| format!("{key}: {}", flat(value))).collect::<Vec<_>>().join(", ")
            )
        }
        other => crate::data::text::excerpt(&other.to_string(), 2000),
    }
}
