//! `llmbench report`: a saved run in another form.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use crate::analysis::document::RunDocument;
use crate::analysis::run::Run;
use crate::app::{output, terminal};
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::{ObservedRun, SavedRun};
use crate::data::observed::Incident;
use crate::data::price::Price;
use crate::report::IncidentFormat;
use crate::report::export::requests;
use crate::report::{self, Format};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench report runs/baseline
  llmbench report runs/baseline --format csv > steps.csv
  llmbench report runs/baseline --format parquet > requests.parquet")]
pub struct Report {
    /// A run folder
    run: PathBuf,
    #[arg(long, default_value = "table", ignore_case = true)]
    format: ReportFormat,
    /// What one replica costs, such as 3/h [default: the price that the run was measured with]
    #[arg(long)]
    price: Option<Price>,
    /// Save each chart as an SVG file in this folder, and list the files
    #[arg(long, value_name = "DIR", conflicts_with = "format")]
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
        if let Some(observed) = ObservedRun::open(&self.run)? {
            return self.of_incident(&observed.incident);
        }
        let saved = SavedRun::open(&self.run)?;
        if matches!(self.format, ReportFormat::Parquet) && std::io::stdout().is_terminal() {
            return Err(Failure::usage("Parquet is binary, so send it to a file: > requests.parquet"));
        }
        let mut header = saved.header.clone();
        header.plan.price_per_hour = self.price.or(header.plan.price_per_hour);
        // A damaged folder is refused here, before any row is written.
        let run = Run::replay(header, saved.events()?)?;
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
                let json = serde_json::to_string_pretty(&RunDocument::new(&run, None)).unwrap_or_default();
                return terminal::print(&(json + "\n")).map(|()| Exit::Success);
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
    output::write_all(folder, &charts, MARK, "--charts")?;
    let paths: String = charts.iter().map(|(name, _)| format!("{}\n", folder.join(name).display())).collect();
    terminal::print(&paths).map(|()| Exit::Success)
}
