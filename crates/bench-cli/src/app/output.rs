//! Writes files outside a run folder, and never over a user's own.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use crate::data::exit::{Failure, Result};

/// More than any chart or page has, and a result's mark is among its first keys.
const MARK_WITHIN: u64 = 16 << 20;

/// Fails if there is a file at `path` that is neither empty nor an earlier output, which `mark` tells it by.
pub fn check_replaceable(path: &Path, mark: &str, flag: &str) -> Result<()> {
    let mut start = Vec::new();
    let read = path.is_file().then(|| File::open(path)?.take(MARK_WITHIN).read_to_end(&mut start));
    if read.is_none_or(|read| read.is_ok_and(|bytes| bytes == 0))
        || String::from_utf8_lossy(&start).contains(mark)
    {
        return Ok(());
    }
    Err(Failure::usage(format!(
        "{} is not an earlier output of this kind, so it is not replaced; move it, or choose another {flag}",
        path.display()
    )))
}

/// Writes each file, given by its name and content, or none if one of them would replace a user's. Gives their paths.
pub fn write_all(folder: &Path, files: &[(String, String)], mark: &str, flag: &str) -> Result<Vec<String>> {
    files.iter().try_for_each(|(name, _)| check_replaceable(&folder.join(name), mark, flag))?;
    let write = |(name, content): &(String, String)| fs::write(folder.join(name), content);
    fs::create_dir_all(folder).and_then(|()| files.iter().try_for_each(write)).map_err(|error| {
        Failure::usage(format!("cannot write in {}: {error}; choose another {flag}", folder.display()))
    })?;
    Ok(files.iter().map(|(name, _)| folder.join(name).display().to_string()).collect())
}
