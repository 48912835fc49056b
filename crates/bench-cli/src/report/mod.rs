//! Reports of a run. Each format is a pure function of the run.

mod comparison;
mod content;
mod csv;
mod document;
mod grid;
mod html;
mod junit;
mod markdown;
mod markup;
mod table;
mod vllm;

use std::io::IsTerminal;

use crate::analysis::compare::{Comparison, Terms};
use crate::analysis::run::Run;
pub use grid::Grid;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Html,
    Markdown,
    Csv,
    /// The result JSON of `vllm bench serve`, a line a step
    Vllm,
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

/// A run in which two servers took turns is shown as their comparison.
pub fn render(run: &Run, format: Format) -> String {
    let as_comparison = match format {
        Format::Table => Some(ComparisonFormat::Table),
        Format::Html => Some(ComparisonFormat::Html),
        Format::Markdown => Some(ComparisonFormat::Markdown),
        Format::Junit => Some(ComparisonFormat::Junit),
        _ => None,
    };
    if let Some((comparison, format)) = Comparison::within(run, &Terms::of(run)).zip(as_comparison) {
        return render_comparison(&comparison, format);
    }
    match format {
        Format::Table => table::render(&content::document(run), table::latency_chart(run), in_colour()),
        Format::Html => html::of_run(run),
        Format::Markdown => markdown::render(&content::document(run)),
        Format::Csv => csv::render(run),
        Format::Vllm => vllm::render(run),
        Format::Junit => junit::of_run(run),
    }
}

pub fn render_comparison(comparison: &Comparison, format: ComparisonFormat) -> String {
    match format {
        ComparisonFormat::Table => {
            table::render(&comparison::document(comparison), String::new(), in_colour())
        }
        ComparisonFormat::Html => html::of_comparison(comparison),
        ComparisonFormat::Markdown => markdown::render(&comparison::document(comparison)),
        ComparisonFormat::Csv => csv::of_comparison(comparison),
        ComparisonFormat::Junit => junit::of_comparison(comparison),
        ComparisonFormat::Json => serde_json::to_string_pretty(comparison).unwrap_or_default() + "\n",
    }
}

fn in_colour() -> bool {
    let is_wanted = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    cfg!(not(test)) && is_wanted && std::io::stdout().is_terminal() && console::colors_enabled()
}
