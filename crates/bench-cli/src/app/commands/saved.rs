//! Saved runs as the command line names them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::analysis::compare::Named;
use crate::analysis::run::Run;
use crate::data::event::Entry;
use crate::data::exit::{Failure, Result};
use crate::data::folder::SavedRun;
use crate::data::imported::Imported;
use crate::data::plan::Plan;
use crate::load::results;

/// What a run is computed from.
pub enum Source {
    Folder(SavedRun),
    VllmResults(Imported),
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_file() && !path.ends_with("run.json") {
            results::import(path).map(Self::VllmResults)
        } else {
            SavedRun::open(path).map(Self::Folder)
        }
    }

    /// `ask` may change the plan's SLOs, gate and price, which decide what is computed from the records.
    pub fn run(&self, ask: impl FnOnce(&mut Plan)) -> Result<Run> {
        let mut header = match self {
            Self::Folder(saved) => saved.header.clone(),
            Self::VllmResults(imported) => imported.header.clone(),
        };
        ask(&mut header.plan);
        match self {
            Self::Folder(saved) => Run::replay(header, saved.events()?),
            Self::VllmResults(imported) => Ok(Run::of_imported(header, &imported.steps)),
        }
    }

    pub fn events(&self) -> Result<Box<dyn Iterator<Item = Result<Entry>> + '_>> {
        Ok(match self {
            Self::Folder(saved) => Box::new(saved.events()?),
            Self::VllmResults(imported) => Box::new(imported.entries().map(Ok)),
        })
    }

    pub fn check_has_requests(&self) -> Result<()> {
        match self {
            Self::VllmResults(imported) if imported.steps.iter().any(|step| step.records.is_empty()) => {
                Err(Failure::usage(
                    "this format lists each request, and the result file has only totals; vLLM writes the rest with --save-detailed",
                ))
            }
            _ => Ok(()),
        }
    }
}

/// A run folder, or `NAME=FOLDER`.
#[derive(Clone)]
pub struct RunArgument {
    pub name: Option<String>,
    pub path: PathBuf,
}

impl From<OsString> for RunArgument {
    fn from(argument: OsString) -> Self {
        let is_named = |(name, _): &(&str, &str)| {
            !name.is_empty() && !name.contains('/') && !Path::new(&argument).exists()
        };
        match argument.to_str().and_then(|text| text.split_once('=')).filter(is_named) {
            Some((name, path)) => Self { name: Some(name.into()), path: path.into() },
            None => Self { name: None, path: argument.into() },
        }
    }
}

/// Names each run that has no name by its folder alone, unless two would then share one.
pub fn shorten_names(runs: &mut [RunArgument]) {
    let short =
        |run: &RunArgument| run.name.clone().or(Some(run.path.file_name()?.to_string_lossy().into_owned()));
    let names: Vec<Option<String>> = runs.iter().map(short).collect();
    if itertools::Itertools::all_unique(&mut names.iter()) {
        runs.iter_mut().zip(names).for_each(|(run, name)| run.name = name);
    }
}

pub struct Saved {
    pub name: String,
    pub run: Run,
}

impl Saved {
    pub fn open(argument: &RunArgument, ask: impl FnOnce(&mut Plan)) -> Result<Self> {
        let run = Source::open(&argument.path)?.run(ask)?;
        let name = argument.name.clone().unwrap_or_else(|| argument.path.display().to_string());
        if run.header.tuning.is_some() {
            return Err(Failure::usage(format!(
                "{name} holds a tuning; its runs are in {}",
                argument.path.join("settings").display()
            )));
        }
        Ok(Self { name, run })
    }

    /// As one side of a comparison.
    pub fn side(&self) -> Result<Named<'_>> {
        if self.run.plan().gate.turns.is_some() {
            return Err(Failure::usage(format!(
                "{0} holds both sides of a comparison already; judge it alone with: llmbench gate {0}",
                self.name
            )));
        }
        Ok(Named { name: &self.name, run: &self.run })
    }

    /// The same, where a prediction will not do.
    pub fn measured(&self) -> Result<Named<'_>> {
        match self.run.header.prediction {
            Some(_) => Err(Failure::usage(format!(
                "{} is a prediction, and a history is of measurements",
                self.name
            ))),
            None => self.side(),
        }
    }
}
