//! Reports of a run. Each format is a pure function of the run.

mod answer;
mod classes;
mod comparison;
mod content;
mod csv;
mod document;
mod doubts;
pub mod export;
mod gpu;
mod grid;
mod history;
mod html;
mod incident;
mod junit;
mod markdown;
mod model;
mod ranking;
mod run_file;
mod schema;
mod slos;
mod table;
mod tuning;
pub mod vllm;
mod what_if;
mod words;
mod workloads;

use crate::analysis::compare::{Comparison, Ranking, Terms};
use crate::analysis::history::History;
use crate::analysis::run::Run;
use crate::data::observed::Incident;
pub use grid::Grid;
use run_file::Answered;
pub use run_file::RunFile;
pub use schema::schema;
pub use table::Colour;
pub use words::offered;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Table,
    Html,
    Markdown,
    Csv,
    Junit,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ComparisonFormat {
    #[default]
    Table,
    Html,
    Markdown,
    Csv,
    Junit,
    Json,
}

/// Of a ranking or a history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum OverviewFormat {
    Table,
    Html,
    Markdown,
    Csv,
    Json,
}

/// A run in which two servers were measured alternately is shown as their comparison.
pub fn render(run: &Run, format: Format, colour: Colour) -> String {
    let as_comparison = match format {
        Format::Table => Some(ComparisonFormat::Table),
        Format::Html => Some(ComparisonFormat::Html),
        Format::Markdown => Some(ComparisonFormat::Markdown),
        Format::Junit => Some(ComparisonFormat::Junit),
        _ => None,
    };
    if let Some((comparison, format)) = Comparison::within(run, &Terms::of(run)).zip(as_comparison) {
        return render_comparison(&comparison, format, colour);
    }
    let tuning = run.header.tuning.as_ref();
    match format {
        Format::Table => {
            let latencies =
                || if run.deployments().len() > 1 { String::new() } else { table::latency_chart(run) };
            table::render(&content::document(run), tuning.map_or_else(latencies, tuning::chart), colour)
        }
        Format::Html => html::of_run(run).render(),
        Format::Markdown => markdown::render(&content::document(run)),
        Format::Csv => tuning.map_or_else(|| csv::render(run), tuning::csv),
        Format::Junit => junit::of_run(run),
    }
}

pub fn render_comparison(comparison: &Comparison, format: ComparisonFormat, colour: Colour) -> String {
    match format {
        ComparisonFormat::Table => table::render(&comparison::document(comparison), String::new(), colour),
        ComparisonFormat::Html => html::of_comparison(comparison).render(),
        ComparisonFormat::Markdown => markdown::render(&comparison::document(comparison)),
        ComparisonFormat::Csv => csv::of_comparison(comparison),
        ComparisonFormat::Junit => junit::of_comparison(comparison),
        ComparisonFormat::Json => json(&Answered::new(comparison::document(comparison), comparison)),
    }
}

pub fn render_ranking(ranking: &Ranking, format: OverviewFormat, colour: Colour) -> String {
    match format {
        OverviewFormat::Table => table::render(&ranking::document(ranking), String::new(), colour),
        OverviewFormat::Html => html::of_ranking(ranking).render(),
        OverviewFormat::Markdown => markdown::render(&ranking::document(ranking)),
        OverviewFormat::Csv => ranking::csv(ranking),
        OverviewFormat::Json => json(&Answered::new(ranking::document(ranking), ranking)),
    }
}

pub fn render_history(history: &History, format: OverviewFormat, colour: Colour) -> String {
    match format {
        OverviewFormat::Table => table::render(&history::document(history), history::chart(history), colour),
        OverviewFormat::Html => html::of_history(history).render(),
        OverviewFormat::Markdown => markdown::render(&history::document(history)),
        OverviewFormat::Csv => history::csv(history),
        OverviewFormat::Json => json(&Answered::new(history::document(history), history)),
    }
}

/// Of an observed run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum IncidentFormat {
    Table,
    Html,
    Markdown,
    Json,
}

pub fn render_incident(incident: &Incident, format: IncidentFormat, colour: Colour) -> String {
    match format {
        IncidentFormat::Table => {
            table::render(&incident::document(incident), incident::chart(incident), colour)
        }
        IncidentFormat::Html => html::of_incident(incident).render(),
        IncidentFormat::Markdown => markdown::render(&incident::document(incident)),
        IncidentFormat::Json => json(incident),
    }
}

pub fn incident_charts(incident: &Incident) -> Vec<(String, String)> {
    html::of_incident(incident).chart_files()
}

/// The charts of a run's HTML report, each as the name and the content of an SVG file.
pub fn charts(run: &Run) -> Vec<(String, String)> {
    match Comparison::within(run, &Terms::of(run)) {
        Some(comparison) => html::of_comparison(&comparison).chart_files(),
        None => html::of_run(run).chart_files(),
    }
}

pub fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(value).unwrap_or_default() + "\n"
}
