//! The folder that `explain` leaves. It has windows in place of requests, since a log may have millions.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::names::{RUN, SERVER};
use super::read::{Outline, folder_of};
use crate::data::exit::{Failure, Result};
use crate::data::observed::{Incident, ObservedServer};

pub struct ObservedRun {
    pub incident: Incident,
    folder: PathBuf,
}

fn read<Content: DeserializeOwned>(path: &Path) -> Result<Content> {
    let bad = |cause: String| Failure::usage(format!("{}: {cause}", path.display()));
    let text = std::fs::read_to_string(path).map_err(|error| bad(error.to_string()))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| bad(error.to_string()))
}

impl ObservedRun {
    /// Absent for any other kind of folder.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let folder = folder_of(path);
        match read::<Outline>(&folder.join(RUN)) {
            Ok(outline) if outline.observed && outline.is_readable() => {
                Ok(Some(Self { incident: read(&folder.join(RUN))?, folder }))
            }
            _ => Ok(None),
        }
    }

    pub fn server(&self) -> Result<ObservedServer> {
        match self.incident.server_model {
            Some(_) => read(&self.folder.join(SERVER)),
            None => Err(Failure::usage(format!(
                "{} had too little calm to learn a model from",
                self.folder.display()
            ))),
        }
    }
}
