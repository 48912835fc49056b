//! `llmbench report`: a saved run in another form.

use std::path::PathBuf;

use crate::analysis::run::Run;
use crate::app::terminal;
use crate::data::exit::{Exit, Result};
use crate::data::folder::SavedRun;
use crate::report::{self, Format};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  llmbench report runs/baseline
  llmbench report runs/baseline --format csv > steps.csv")]
pub struct Report {
    /// A run folder
    run: PathBuf,
    #[arg(long, default_value = "table", ignore_case = true)]
    format: ReportFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ReportFormat {
    Table,
    Html,
    Markdown,
    Csv,
    /// The result JSON of `vllm bench serve`, a line a step
    Vllm,
    Junit,
}

impl Report {
    pub fn execute(self) -> Result<Exit> {
        let saved = SavedRun::open(&self.run)?;
        let run = Run::replay(saved.header.clone(), saved.events()?)?;
        let format = match self.format {
            ReportFormat::Table => Format::Table,
            ReportFormat::Html => Format::Html,
            ReportFormat::Markdown => Format::Markdown,
            ReportFormat::Csv => Format::Csv,
            ReportFormat::Junit => Format::Junit,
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
}
