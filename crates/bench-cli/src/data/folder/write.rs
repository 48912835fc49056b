//! Saves a run as it goes, so that whatever ends it, what was measured is kept.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;

use super::names::{PACKED_REQUESTS, REPORT, REQUESTS, RUN, SERVER, TIMELINE};
use crate::data::event::{Entry, Event, Observer};
use crate::data::exit::{Failure, Result};
use crate::data::units::Micros;

pub struct Folder {
    pub documents: Documents,
    requests: BufWriter<File>,
    packed: Option<BufWriter<GzEncoder<File>>>,
    timeline: BufWriter<File>,
}

/// The files of a folder that are replaced whole.
#[derive(Clone)]
pub struct Documents(PathBuf);

impl Folder {
    /// Refuses an `--out` that cannot be used, before time is spent on a server.
    pub fn check(out: Option<&Path>) -> Result<()> {
        match out {
            Some(path)
                if [RUN, REQUESTS, PACKED_REQUESTS, TIMELINE]
                    .iter()
                    .any(|file| is_there(&path.join(file))) =>
            {
                Err(taken(path))
            }
            Some(path)
                if let Some(name) = [REPORT.into(), SERVER.into(), draft_of(REPORT), draft_of(RUN)]
                    .iter()
                    .find(|name| is_there(&path.join(name))) =>
            {
                Err(Failure::usage(format!(
                    "{} already holds {name}, which the run would replace; move that file, or choose another --out",
                    path.display()
                )))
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
            if out.is_none() && Self::check(Some(&path)).is_err() {
                continue;
            }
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
                Ok((requests, timeline)) => {
                    let [requests, timeline] = [requests, timeline].map(BufWriter::new);
                    return Ok(Self { documents: Documents(path), requests, packed: None, timeline });
                }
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

    /// Removes the records, and the folder if it holds nothing else, so that it can be used again.
    pub fn discard(self) {
        let Self { documents: Documents(path), .. } = self;
        // What cannot be removed only blocks the folder, and says so when it does.
        let _ = [REQUESTS, PACKED_REQUESTS, TIMELINE].map(|name| fs::remove_file(path.join(name)));
        let _ = fs::remove_dir(path);
    }

    /// Leaves only the documents, for a run that has no records. Call once `run.json` claims the folder.
    pub fn remove_records(self) -> Documents {
        let _ = [REQUESTS, TIMELINE].map(|name| fs::remove_file(self.path().join(name)));
        self.documents
    }

    pub fn path(&self) -> &Path {
        &self.documents.0
    }

    /// Call before the first record. A packed file is whole only after `close`, so it does not suit a measurement.
    pub fn pack_requests(&mut self) -> Result<()> {
        /// The encoder's time goes by its calls too.
        const BUFFER_BYTES: usize = 256 << 10;
        let file = File::create_new(self.path().join(PACKED_REQUESTS));
        let file = file.and_then(|file| fs::remove_file(self.path().join(REQUESTS)).map(|()| file));
        let file = file.map_err(|error| self.documents.failure(PACKED_REQUESTS, &error))?;
        self.packed = Some(BufWriter::with_capacity(BUFFER_BYTES, GzEncoder::new(file, Compression::new(2))));
        Ok(())
    }

    pub fn close(&mut self) -> Result<()> {
        let packed = self.packed.take().map_or(Ok(()), |file| file.into_inner()?.finish().map(drop));
        packed.map_err(|error| self.documents.failure(PACKED_REQUESTS, &error)).and(self.flush())
    }

    /// The line may stay in a buffer until `flush`.
    pub fn append(&mut self, entry: &Entry) -> Result<()> {
        let (name, written) = match &entry.event {
            Event::Request(record) if let Some(packed) = &mut self.packed => {
                (PACKED_REQUESTS, write_line(packed, record))
            }
            Event::Request(record) => (REQUESTS, write_line(&mut self.requests, record)),
            Event::Sent { .. } | Event::Unknown => return Ok(()),
            _ => (TIMELINE, write_line(&mut self.timeline, entry)),
        };
        written.map_err(|error| self.documents.failure(name, &error))
    }

    pub fn flush(&mut self) -> Result<()> {
        self.requests.flush().map_err(|error| self.documents.failure(REQUESTS, &error))?;
        self.timeline.flush().map_err(|error| self.documents.failure(TIMELINE, &error))
    }
}

impl Observer for Folder {
    fn observe(&mut self, entries: &[Entry], _: Micros) -> Result<()> {
        entries.iter().try_for_each(|entry| self.append(entry))?;
        self.flush()
    }
}

impl Documents {
    /// Of a folder that exists.
    pub fn of(folder: &Path) -> Self {
        Self(folder.to_owned())
    }

    pub fn save_run(&self, document: &impl Serialize) -> Result<()> {
        self.replace(RUN, |file| {
            serde_json::to_writer_pretty(&mut *file, document)?;
            writeln!(file)
        })
    }

    pub fn save_server(&self, server: &impl Serialize) -> Result<()> {
        self.replace(SERVER, |file| write_line(file, server))
    }

    pub fn save_report(&self, html: &str) -> Result<()> {
        self.replace(REPORT, |file| file.write_all(html.as_bytes()))
    }

    /// A reader sees the old content or the new, never a part.
    fn replace(&self, name: &str, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<()> {
        let draft = self.0.join(draft_of(name));
        let written = File::create(&draft).map(BufWriter::new).and_then(|mut file| {
            write(&mut file)?;
            file.flush()?;
            fs::rename(&draft, self.0.join(name))
        });
        written.map_err(|error| {
            let _ = fs::remove_file(&draft);
            self.failure(name, &error)
        })
    }

    fn failure(&self, name: &str, error: &io::Error) -> Failure {
        Failure::cannot_measure(format!(
            "cannot write {}: {error}\nWhat was saved until now opens with: llmbench report {}",
            self.0.join(name).display(),
            self.0.display()
        ))
    }
}

fn draft_of(name: &str) -> String {
    format!(".{name}.new")
}

/// A link counts, even one that leads nowhere.
fn is_there(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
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

fn write_line(file: &mut impl Write, item: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *file, item)?;
    writeln!(file)
}
