//! Opens a file of results, and tells JSON from a table.

use std::io::Read;
use std::path::Path;

use super::measured::Measured;
use super::{table, vllm};
use crate::data::exit::{Failure, Result};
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
    let counted = loads.and_then(|loads| match loads.len() {
        0 => Err("it holds no measured load".to_owned()),
        count if count > MOST_LOADS => Err(format!("it holds {count} loads, and the limit is {MOST_LOADS}")),
        _ => Ok(loads),
    });
    counted.map_err(|cause| Failure::usage(format!("{}: {cause}", path.display())))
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
