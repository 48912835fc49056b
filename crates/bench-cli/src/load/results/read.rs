//! Opens a file of results, and tells JSON from a table.

use std::io::Read;
use std::path::Path;

use super::measured::Measured;
use super::{table, vllm};
use crate::data::exit::{Failure, Result};
use crate::data::imported::Imported;
use crate::data::text::decode;
use crate::load::workload::{Opened, open};

/// A detailed result of 50,000 answers of 200 tokens.
const LARGEST_FILE: u64 = 256 << 20;
/// Far more than anyone measures on one server.
const MOST_LOADS: usize = 500;

pub fn read(path: &Path) -> Result<Vec<Measured>> {
    let loads = text(path).and_then(|text| {
        if text.trim_start().starts_with(['{', '[']) { vllm::read(&text) } else { table::read(&text) }
    });
    named(path, loads.and_then(|loads| check_count(loads.len()).map(|()| loads)))
}

/// A result file of vLLM's as a run.
pub fn import(path: &Path) -> Result<Imported> {
    let imported = text(path).and_then(|text| match text.trim_start().starts_with(['{', '[']) {
        true => vllm::import(&text, &path.display().to_string()),
        false => Err("it is not a run folder, and no result of `vllm bench serve --save-result`".into()),
    });
    named(path, imported.and_then(|imported| check_count(imported.steps.len()).map(|()| imported)))
}

fn check_count(loads: usize) -> Result<(), String> {
    match loads {
        0 => Err("it holds no measured load".to_owned()),
        1..=MOST_LOADS => Ok(()),
        _ => Err(format!("it holds {loads} loads, and the limit is {MOST_LOADS}")),
    }
}

fn named<T>(path: &Path, read: Result<T, String>) -> Result<T> {
    read.map_err(|cause| Failure::usage(format!("{}: {cause}", path.display())))
}

fn text(path: &Path) -> Result<String, String> {
    let Opened::Text(file) = open(path).map_err(|error| error.to_string())? else {
        return Err("it is Parquet; save the table as CSV".into());
    };
    let mut bytes = Vec::new();
    file.reader.take(LARGEST_FILE + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    if bytes.len() as u64 > LARGEST_FILE {
        Err(format!("it is over the limit of {} MiB", LARGEST_FILE >> 20))
    } else {
        decode(&bytes)
    }
}
