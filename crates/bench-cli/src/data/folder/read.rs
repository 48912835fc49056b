//! Opens a saved run, and plays its events again without holding them.

use std::cell::Cell;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde::Deserialize;

use super::lines::{Lines, parse_event, parse_request};
use super::names::{PACKED_REQUESTS, REQUESTS, RUN, TIMELINE};
use super::totals::{Checked, StepTotal};
use crate::data::event::{Entry, Event, comes_first};
use crate::data::exit::{Failure, Result};
use crate::data::experiment::Experiment;
use crate::data::header::{FORMAT, Header};

pub struct SavedRun {
    pub header: Header,
    folder: PathBuf,
    totals: Vec<StepTotal>,
    was_read: Cell<bool>,
}

/// Read first, since a later format may have changed all else.
#[derive(Deserialize)]
pub(super) struct Outline {
    format: Option<serde_json::Value>,
    #[serde(default)]
    pub observed: bool,
}

impl Outline {
    pub fn is_readable(&self) -> bool {
        self.format == Some(FORMAT.into())
    }
}

pub(super) fn folder_of(path: &Path) -> PathBuf {
    if path.is_file() && path.ends_with(RUN) { path.with_file_name("") } else { path.to_owned() }
}

#[derive(Deserialize)]
struct Figures {
    #[serde(default)]
    steps: Vec<StepTotal>,
}

pub fn holds_a_run(folder: &Path) -> bool {
    folder.join(RUN).is_file()
}

impl SavedRun {
    /// Takes the folder, or its `run.json`.
    pub fn open(path: &Path) -> Result<Self> {
        let folder = folder_of(path);
        let path = folder.join(RUN);
        let bad = |cause: String| Failure::usage(format!("{}: {cause}", path.display()));
        let text = std::fs::read_to_string(&path).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => Failure::usage(format!(
                "{} is not a run folder: it has no {RUN}; name the folder that was printed after \"Saved in\"",
                folder.display()
            )),
            _ => bad(error.to_string()),
        })?;
        let text = text.trim_start_matches('\u{feff}');
        let outline: Outline = serde_json::from_str(text).map_err(|error| bad(error.to_string()))?;
        match outline.format.as_ref().and_then(|format| format.as_u64()) {
            _ if outline.is_readable() && outline.observed => {
                return Err(Failure::usage(format!(
                    "{} was observed and not measured, so it passes no gate and is compared with nothing; \
                     `report` and `predict` take it",
                    folder.display()
                )));
            }
            _ if outline.is_readable() => {}
            Some(format) => {
                return Err(bad(format!(
                    "it has format {format}, and this llmbench reads format {FORMAT}; upgrade llmbench"
                )));
            }
            None => return Err(bad("it has no format number, so llmbench did not write it".into())),
        }
        let header = serde_json::from_str(text).map_err(|error| bad(error.to_string()))?;
        let figures: Figures = serde_json::from_str(text).map_err(|error| bad(error.to_string()))?;
        let mut run = Self { header, folder, totals: figures.steps, was_read: Cell::new(false) };
        run.complete_plan()?;
        run.totals.truncate(run.header.plan.steps.len());
        Ok(run)
    }

    /// Adds the steps that a killed run planned after its last save, and the experiments that 0.1.0 left out.
    fn complete_plan(&mut self) -> Result<()> {
        let plan = &mut self.header.plan;
        if !self.header.complete {
            for entry in Lines::open(self.folder.join(TIMELINE), parse_event, usize::MAX, false)? {
                if let Entry { step, event: Event::Planned { plan: added, .. } } = entry?
                    && step == plan.steps.len()
                {
                    plan.steps.push(*added);
                }
            }
        }
        if plan.is_diagnosis() {
            for step in plan.steps.iter_mut().filter(|step| step.experiment.is_none()) {
                step.experiment = step.label.as_deref().and_then(Experiment::from_label);
            }
        }
        Ok(())
    }

    /// Every saved event, step by step and about in the order of time.
    pub fn events(&self) -> Result<impl Iterator<Item = Result<Entry>> + use<>> {
        let (steps, is_first_pass) = (self.header.plan.steps.len(), !self.was_read.replace(true));
        let [plain, packed] = [REQUESTS, PACKED_REQUESTS].map(|name| self.folder.join(name));
        let path = if packed.exists() && !plain.exists() { packed } else { plain };
        let requests = Lines::open(path.clone(), parse_request, steps, is_first_pass)?;
        let timeline = Lines::open(self.folder.join(TIMELINE), parse_event, steps, is_first_pass)?;
        Ok(Checked::new(timeline.merge_by(requests, comes_first), self.totals.clone(), path))
    }
}
