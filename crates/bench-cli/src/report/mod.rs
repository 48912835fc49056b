//! Reports of a run. Each format is a pure function of the run.

mod comparison;
mod content;
mod csv;
mod document;
pub mod export;
mod gpu;
mod grid;
mod html;
mod junit;
mod markdown;
mod model;
mod table;
pub mod vllm;
mod workloads;

use crate::analysis::compare::{Comparison, Terms};
use crate::analysis::run::Run;
pub use grid::Grid;
pub use table::Colour;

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
    match format {
        Format::Table => table::render(&content::document(run), table::latency_chart(run), colour),
        Format::Html => html::of_run(run),
        Format::Markdown => markdown::render(&content::document(run)),
        Format::Csv => csv::render(run),
        Format::Junit => junit::of_run(run),
    }
}

pub fn render_comparison(comparison: &Comparison, format: ComparisonFormat, colour: Colour) -> String {
    match format {
        ComparisonFormat::Table => table::render(&comparison::document(comparison), String::new(), colour),
        ComparisonFormat::Html => html::of_comparison(comparison),
        ComparisonFormat::Markdown => markdown::render(&comparison::document(comparison)),
        ComparisonFormat::Csv => csv::of_comparison(comparison),
        ComparisonFormat::Junit => junit::of_comparison(comparison),
        ComparisonFormat::Json => serde_json::to_string_pretty(comparison).unwrap_or_default() + "\n",
    }
}
