//! `llmbench report`: a saved run in another form.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use super::saved::Source;
use crate::app::{output, terminal};
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::ObservedRun;
use crate::data::observed::Incident;
use crate::data::price::Price;
use crate::report::IncidentFormat;
use crate::report::export::requests;
use crate::report::{self, Format, RunFile};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench report runs/baseline
  llmbench report runs/baseline --format csv > steps.csv
  llmbench report runs/baseline --format parquet > requests.parquet")]
pub struct Report {
    /// A run folder, or a result file of `vllm bench serve`
    run: PathBuf,
    /// The form of the report
    #[arg(long, default_value = "table", ignore_case = true)]
    format: ReportFormat,
    /// What one replica costs, such as 3/h [default: the price that the run was measured with]
    #[arg(long)]
    price: Option<Price>,
    /// Save each chart as an SVG file in this folder, and list the files
    #[arg(long, value_name = "DIR")]
    charts: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ReportFormat {
    Table,
    Html,
    Markdown,
    /// A row a step
    Csv,
    /// A row a request
    RequestsCsv,
    /// A row a request
    Parquet,
    /// run.json, computed anew from the records
    Json,
    /// The result JSON of `vllm bench serve`, a line a step
    Vllm,
    Junit,
}

impl Report {
    pub fn execute(self) -> Result<Exit> {
        if self.charts.is_some() && !matches!(self.format, ReportFormat::Table | ReportFormat::Json) {
            return Err(Failure::usage(
                "--charts saves files and lists them, so its only other --format is json",
            ));
        }
        if let Some(observed) = ObservedRun::open(&self.run)? {
            return self.of_incident(&observed.incident);
        }
        let saved = Source::open(&self.run)?;
        if matches!(self.format, ReportFormat::Parquet | ReportFormat::RequestsCsv | ReportFormat::Vllm) {
            saved.check_has_requests()?;
        }
        if matches!(self.format, ReportFormat::Parquet) && std::io::stdout().is_terminal() {
            return Err(Failure::usage("Parquet is binary, so send it to a file: > requests.parquet"));
        }
        // A damaged folder is refused here, before any row is written.
        let run = saved.run(|plan| plan.price_per_hour = self.price.or(plan.price_per_hour))?;
        if let Some(folder) = &self.charts {
            return save_charts(report::charts(&run), folder);
        }
        let format = match self.format {
            ReportFormat::Table => Format::Table,
            ReportFormat::Html => Format::Html,
            ReportFormat::Markdown => Format::Markdown,
            ReportFormat::Csv => Format::Csv,
            ReportFormat::Junit => Format::Junit,
            ReportFormat::RequestsCsv | ReportFormat::Parquet => {
                let events = saved.events()?;
                let write = if matches!(self.format, ReportFormat::Parquet) {
                    requests::parquet
                } else {
                    requests::csv
                };
                return terminal::print_with(|out| write(out, &run.header, events)).map(|()| Exit::Success);
            }
            ReportFormat::Json => {
                return terminal::print(&report::json(&RunFile::of(&run))).map(|()| Exit::Success);
            }
            // It lists every request, and so reads them again as it writes.
            ReportFormat::Vllm => {
                let options = report::vllm::Options::default();
                return terminal::print_with(|out| {
                    report::vllm::write(out, &run, &options, || saved.events())
                })
                .map(|()| Exit::Success);
            }
        };
        terminal::print(&report::render(&run, format, terminal::colour())).map(|()| Exit::Success)
    }

    fn of_incident(&self, incident: &Incident) -> Result<Exit> {
        let format = match (self.format, &self.charts) {
            (_, Some(folder)) => return save_charts(report::incident_charts(incident), folder),
            (ReportFormat::Table, _) => IncidentFormat::Table,
            (ReportFormat::Html, _) => IncidentFormat::Html,
            (ReportFormat::Markdown, _) => IncidentFormat::Markdown,
            (ReportFormat::Json, _) => IncidentFormat::Json,
            _ => {
                return Err(Failure::usage(
                    "an observed run keeps no requests; its formats are table, html, markdown and json",
                ));
            }
        };
        terminal::print(&report::render_incident(incident, format, terminal::colour()))
            .map(|()| Exit::Success)
    }
}

fn save_charts(charts: Vec<(String, String)>, folder: &Path) -> Result<Exit> {
    const MARK: &str = "<!-- Drawn by llmbench, which may replace this file. -->\n";
    let charts: Vec<_> = charts.into_iter().map(|(name, svg)| (name, svg + MARK)).collect();
    let paths = output::write_all(folder, &charts, MARK, "--charts")?;
    let lines = || paths.iter().map(|path| format!("{path}\n")).collect();
    terminal::answer(lines, || serde_json::json!({"files": paths})).map(|()| Exit::Success)
}
