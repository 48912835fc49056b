//! Reads one of a run folder's two files of events, a line at a time.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;

use flate2::read::MultiGzDecoder;

use crate::data::event::{Entry, Event};
use crate::data::exit::{Failure, Result};
use crate::data::record::Record;

/// Above the record of the longest answer that is accepted, sent a byte at a time.
const LONGEST_LINE: u64 = 256 << 20;

pub type Parse = fn(&[u8]) -> Result<Entry, String>;

pub fn parse_event(line: &[u8]) -> Result<Entry, String> {
    serde_json::from_slice(line).map_err(|error| error.to_string())
}

pub fn parse_request(line: &[u8]) -> Result<Entry, String> {
    let record: Box<Record> = serde_json::from_slice(line).map_err(|error| error.to_string())?;
    // Every key has a default, so that any object would otherwise pass for a success.
    if record.is_ok() && record.chunks_us.is_empty() {
        return match parse_event(line) {
            Ok(entry) if entry.event == Event::Unknown => Ok(entry),
            _ => Err("it is not the record of a request".into()),
        };
    }
    Ok(Entry { step: record.step, event: Event::Request(record) })
}

/// A last line without its end was cut by a crash or a full disk and is left out; any other damage is an error.
pub struct Lines {
    path: PathBuf,
    file: BufReader<Box<dyn Read + Send>>,
    parse: Parse,
    planned_steps: usize,
    /// Whether to say that a torn line is left out. A file may be read several times.
    notes_torn_line: bool,
    line: Vec<u8>,
    number: u64,
    step: usize,
}

impl Lines {
    pub fn open(path: PathBuf, parse: Parse, planned_steps: usize, notes_torn_line: bool) -> Result<Self> {
        let file =
            File::open(&path).map_err(|error| Failure::usage(format!("{}: {error}", path.display())))?;
        let is_packed = path.extension().is_some_and(|end| end == "gz");
        let file = BufReader::new(if is_packed {
            Box::new(MultiGzDecoder::new(file)) as _
        } else {
            Box::new(file) as _
        });
        Ok(Self { path, file, parse, planned_steps, notes_torn_line, line: Vec::new(), number: 0, step: 0 })
    }

    fn read(&mut self) -> Result<Option<Entry>, String> {
        loop {
            self.line.clear();
            self.number += 1;
            let read = self.file.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut self.line);
            let length = read.map_err(|error| error.to_string())? as u64;
            match (self.parse)(&self.line) {
                _ if length == 0 => return Ok(None),
                Ok(entry) if entry.event == Event::Unknown => {}
                Ok(Entry { step, .. }) if step >= self.planned_steps => {
                    return Err(format!("step {step} is not in the plan"));
                }
                Ok(Entry { step, .. }) if step < self.step => {
                    return Err(format!("step {step} comes again after step {}", self.step));
                }
                Ok(entry) => {
                    self.step = entry.step;
                    return Ok(Some(entry));
                }
                Err(_) if self.line.trim_ascii().is_empty() => {}
                Err(_) if !self.line.ends_with(b"\n") && length < LONGEST_LINE => {
                    if self.notes_torn_line {
                        log::info!("note: {} ends in a torn line, which is left out", self.path.display());
                    }
                }
                Err(cause) => return Err(cause),
            }
        }
    }
}

impl Iterator for Lines {
    type Item = Result<Entry>;

    fn next(&mut self) -> Option<Self::Item> {
        let entry = self.read().transpose()?;
        Some(entry.map_err(|cause| {
            Failure::usage(format!(
                "{}, line {}: {cause}; the file is damaged, so copy it again or delete that line",
                self.path.display(),
                self.number
            ))
        }))
    }
}
