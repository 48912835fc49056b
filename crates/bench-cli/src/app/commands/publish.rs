//! How a command hands over a run that has ended, or the plan of one that it will not begin.

use serde_json::json;

use crate::analysis::run::Run;
use crate::app::terminal;
use crate::data::exit::{Exit, Result};
use crate::data::folder::Documents;
use crate::data::plan::StepPlan;
use crate::data::{secrets, text};
use crate::report::{self, Colour, Format, RunFile};

pub fn save(run: &Run, documents: &Documents) -> Result<()> {
    documents.save_run(&RunFile::of(run))?;
    documents.save_report(&report::render(run, Format::Html, Colour::Off))
}

pub fn print(run: &Run) -> Result<()> {
    terminal::answer(|| report::render(run, Format::Table, terminal::colour()), || RunFile::of(run))
}

/// The answer to `--dry-run`. `steps` are those that are known beforehand.
pub fn dry_run(description: &str, steps: &[StepPlan]) -> Result<Exit> {
    let description = text::printable(&secrets::redact(description));
    let json = || json!({"dry_run": true, "answer": description, "plan": {"steps": steps}});
    terminal::answer(|| description.clone(), json).map(|()| Exit::Success)
}
