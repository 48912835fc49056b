//! A file's numbered lines, and what every reader of items has in common.

use std::io::{BufRead, Read};

use serde_json::Value;

use super::open::TextFile;
use crate::data::text::NOT_UTF_8;

/// The most that one row may hold: far more than the longest context.
pub const LARGEST_ROW: usize = 32 << 20;

/// On which line something is wrong, and what.
pub type BadRow = (u64, String);
/// Receives each item with the number of its first line.
pub type OnItem<'a> = dyn FnMut(u64, Value) -> Result<(), String> + 'a;

pub fn over_the_limit() -> String {
    format!("the row is over the limit of {} MiB", LARGEST_ROW >> 20)
}

pub fn too_large() -> String {
    over_the_limit() + "; is a quotation mark or bracket not closed?"
}

pub fn line_end(head: &str) -> u8 {
    if head.contains('\r') && !head.contains('\n') { b'\r' } else { b'\n' }
}

pub struct Lines {
    reader: Box<dyn BufRead>,
    end: u8,
    number: u64,
    line: Vec<u8>,
}

impl Lines {
    pub fn new(file: TextFile) -> Self {
        Self { end: line_end(&file.head), reader: file.reader, number: 0, line: Vec::new() }
    }

    /// Without its line end, or the byte order mark of a file that was joined on.
    pub fn next(&mut self) -> Result<Option<(u64, &str)>, BadRow> {
        self.line.clear();
        self.number += 1;
        match self.reader.by_ref().take(LARGEST_ROW as u64).read_until(self.end, &mut self.line) {
            Ok(0) => Ok(None),
            Ok(LARGEST_ROW) => Err((self.number, too_large())),
            Ok(_) => match str::from_utf8(&self.line) {
                Ok(line) => Ok(Some((
                    self.number,
                    line.trim_end_matches(['\r', '\n']).trim_start_matches('\u{feff}'),
                ))),
                Err(_) => Err((self.number, NOT_UTF_8.into())),
            },
            Err(error) => Err((self.number, error.to_string())),
        }
    }

    /// Makes an item of each line that is not blank.
    pub fn read(
        mut self,
        item: impl Fn(&str) -> Result<Value, String>,
        on_item: &mut OnItem,
    ) -> Result<(), BadRow> {
        while let Some((number, line)) = self.next()? {
            if !line.trim().is_empty() {
                item(line.trim()).and_then(|item| on_item(number, item)).map_err(|cause| (number, cause))?;
            }
        }
        Ok(())
    }
}
