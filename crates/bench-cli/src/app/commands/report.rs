//! `llmbench report`: a saved run in another form.

use std::path::PathBuf;

use crate::app::terminal;
use crate::data::exit::{Exit, Result};
use crate::data::folder;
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
    format: Format,
}

impl Report {
    pub fn execute(self) -> Result<Exit> {
        terminal::print(&report::render(
            &folder::read(&self.run)?.into_run(),
            self.format,
            terminal::colour(),
        ))
        .map(|()| Exit::Success)
    }
}
