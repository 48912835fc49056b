//! Saves a run as it goes, so that whatever ends it, what was measured is kept.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::{REPORT, REQUESTS, RUN, TIMELINE};
use crate::data::exit::{Failure, Result};
use crate::data::record::Record;
use crate::data::timeline::Entry;

pub struct Folder {
    path: PathBuf,
    requests: File,
    timeline: File,
}

impl Folder {
    /// Refuses an `--out` that cannot be used, before time is spent on a server.
    pub fn check(out: Option<&Path>) -> Result<()> {
        match out {
            Some(path) if [RUN, REQUESTS, TIMELINE].iter().any(|file| path.join(file).exists()) => {
                Err(taken(path))
            }
            Some(path) if path.exists() && !path.is_dir() => {
                Err(Failure::usage(format!("--out {} is a file, not a folder", path.display())))
            }
            _ => Ok(()),
        }
    }

    /// Without `out`, a new folder below `runs/`, named by the time in UTC.
    pub fn create(out: Option<&Path>) -> Result<Self> {
        Self::check(out)?;
        for path in default_paths() {
            let path = out.map_or(path, Path::to_owned);
            let unusable = |error| {
                Failure::usage(format!(
                    "cannot create the run folder {}: {error}; choose another with --out",
                    path.display()
                ))
            };
            fs::create_dir_all(&path).map_err(unusable)?;
            // Creating the records file claims the folder, even against a run that starts at the same instant.
            match File::create_new(path.join(REQUESTS))
                .and_then(|requests| Ok((requests, File::create_new(path.join(TIMELINE))?)))
            {
                Ok((requests, timeline)) => return Ok(Self { path, requests, timeline }),
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(unusable(error)),
                Err(_) if out.is_some() => break,
                Err(_) => {}
            }
        }
        Err(taken(out.unwrap_or(Path::new("runs"))))
    }

    /// The folder that a run would get now without `--out`.
    pub fn unused_path() -> PathBuf {
        default_paths().find(|path| !path.exists()).unwrap_or_default()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn append(&mut self, records: &[Record], entries: &[Entry]) -> Result<()> {
        append_lines(&mut self.requests, records).map_err(|error| self.failure(REQUESTS, &error))?;
        append_lines(&mut self.timeline, entries).map_err(|error| self.failure(TIMELINE, &error))
    }

    pub fn save_run(&self, document: &impl Serialize) -> Result<()> {
        let json =
            serde_json::to_string_pretty(document).map_err(|error| self.failure(RUN, &error.into()))?;
        self.replace(RUN, &(json + "\n"))
    }

    pub fn save_report(&self, html: &str) -> Result<()> {
        self.replace(REPORT, html)
    }

    /// A reader sees the old content or the new, never a part.
    fn replace(&self, name: &str, content: &str) -> Result<()> {
        let draft = self.path.join(format!(".{name}.new"));
        let written = fs::write(&draft, content).and_then(|()| fs::rename(&draft, self.path.join(name)));
        written.map_err(|error| {
            let _ = fs::remove_file(&draft);
            self.failure(name, &error)
        })
    }

    fn failure(&self, name: &str, error: &io::Error) -> Failure {
        Failure::cannot_measure(format!(
            "cannot write {}: {error}\nWhat was saved until now opens with: llmbench report {}",
            self.path.join(name).display(),
            self.path.display()
        ))
    }
}

fn default_paths() -> impl Iterator<Item = PathBuf> {
    let stamp = jiff::Timestamp::now().strftime("%Y-%m-%d-%H%M%S").to_string();
    (1..).map(move |attempt| {
        Path::new("runs").join(if attempt == 1 { stamp.clone() } else { format!("{stamp}-{attempt}") })
    })
}

fn taken(path: &Path) -> Failure {
    Failure::usage(format!(
        "{} already holds a run, and no run is ever overwritten; choose another --out",
        path.display()
    ))
}

fn append_lines(file: &mut File, items: &[impl Serialize]) -> io::Result<()> {
    let mut lines = Vec::new();
    for item in items {
        serde_json::to_writer(&mut lines, item)?;
        lines.push(b'\n');
    }
    file.write_all(&lines)
}
