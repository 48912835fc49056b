//! Opens a saved run and computes its figures anew from the records.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use serde::de::DeserializeOwned;

use super::{REQUESTS, RUN, TIMELINE};
use crate::data::exit::{Failure, Result};
use crate::data::header::{FORMAT, Header, Recording};
use crate::data::record::Record;
use crate::data::timeline::Entry;

/// Above the record of the longest answer that is accepted, sent a byte at a time.
const LONGEST_LINE: u64 = 256 << 20;

/// Takes the folder, or its `run.json`.
pub fn read(path: &Path) -> Result<Recording> {
    let folder =
        if path.is_file() && path.ends_with(RUN) { path.with_file_name("") } else { path.to_owned() };
    let header = read_header(&folder)?;
    let planned = header.plan.steps.len();
    let known =
        |step: usize| if step < planned { Ok(()) } else { Err(format!("step {step} is not in the plan")) };
    let (mut records, mut entries) = (Vec::new(), Vec::new());
    read_lines(&folder.join(REQUESTS), |record: Record| known(record.step).map(|()| records.push(record)))?;
    read_lines(&folder.join(TIMELINE), |entry: Entry| known(entry.step).map(|()| entries.push(entry)))?;
    Ok(Recording { header, records, entries })
}

pub fn holds_a_run(folder: &Path) -> bool {
    folder.join(RUN).is_file()
}

fn read_header(folder: &Path) -> Result<Header> {
    let path = folder.join(RUN);
    let bad = |cause: String| Failure::usage(format!("{}: {cause}", path.display()));
    let text = std::fs::read_to_string(&path).map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => Failure::usage(format!(
            "{} is not a run folder: it has no {RUN}; name the folder that was printed after \"Saved in\"",
            folder.display()
        )),
        _ => bad(error.to_string()),
    })?;
    let json: serde_json::Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| bad(error.to_string()))?;
    match json["format"].as_u64() {
        Some(format) if format == u64::from(FORMAT) => {
            serde_json::from_value(json).map_err(|error| bad(error.to_string()))
        }
        Some(format) => Err(bad(format!(
            "it has format {format}, and this llmbench reads format {FORMAT}; upgrade llmbench"
        ))),
        None => Err(bad("it has no format number, so llmbench did not write it".into())),
    }
}

/// A last line without its end was cut by a crash or a full disk and is left out; any other damage is an error.
fn read_lines<T: DeserializeOwned>(path: &Path, mut take: impl FnMut(T) -> Result<(), String>) -> Result<()> {
    let unreadable = |error: std::io::Error| Failure::usage(format!("{}: {error}", path.display()));
    let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
    let mut line = Vec::new();
    for number in 1_u64.. {
        line.clear();
        if file.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).map_err(unreadable)? == 0 {
            break;
        }
        let damaged = |cause: String| {
            Failure::usage(format!(
                "{}, line {number}: {cause}; the file is damaged, so copy it again or delete that line",
                path.display()
            ))
        };
        match serde_json::from_slice(&line) {
            Ok(item) => take(item).map_err(damaged)?,
            Err(_) if line.trim_ascii().is_empty() => {}
            Err(_) if !line.ends_with(b"\n") && (line.len() as u64) < LONGEST_LINE => {
                log::info!("note: {} ends in a torn line, which is left out", path.display());
            }
            Err(error) => return Err(damaged(error.to_string())),
        }
    }
    Ok(())
}
