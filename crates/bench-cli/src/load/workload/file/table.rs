//! The rows of a CSV file or its like, as objects.

use std::io::{self, Cursor, Read};

use csv::StringRecord;
use itertools::Itertools;
use serde_json::Value;

use super::lines::{BadRow, LARGEST_ROW, Lines, OnItem, too_large};
use super::names::{DELAY, END, TIME, meaning};

/// Receives each row's line, the header, and the row's cells.
type OnCells<'a> = dyn FnMut(u64, &StringRecord, &StringRecord) -> Result<(), String> + 'a;

pub fn read(lines: Lines, delimiter: u8, header_line: u64, on_item: &mut OnItem) -> Result<(), BadRow> {
    read_cells(lines, delimiter, header_line, &mut |line, names, cells| {
        on_item(line, as_object(names, cells))
    })
}

pub fn as_object(names: &StringRecord, cells: &StringRecord) -> Value {
    names.iter().zip(cells).filter(|(_, cell)| !cell.is_empty()).collect()
}

pub fn read_cells(
    mut lines: Lines,
    delimiter: u8,
    header_line: u64,
    on_cells: &mut OnCells,
) -> Result<(), BadRow> {
    for _ in 1..header_line {
        lines.next()?;
    }
    let mut table = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .terminator(csv::Terminator::Any(b'\n'))
        .has_headers(false)
        .flexible(true)
        .from_reader(LineFeed { lines, line: Cursor::default(), row: None, error: None });
    let (mut names, mut cells) = (StringRecord::new(), StringRecord::new());
    let Some(line) = next_row(&mut table, &mut names)? else { return Ok(()) };
    if let Some(name) = names.iter().filter(|name| !meaning(name).names.is_empty()).duplicates().next() {
        return Err((line, format!("two columns are called `{name}`; rename or remove one")));
    }
    // Semicolons come from places where a point may part the thousands, until a time shows that it does not.
    let mut times_in_doubt: Vec<usize> = names
        .iter()
        .positions(|name| {
            delimiter == b';' && ([TIME, END, DELAY].contains(&meaning(name).names) || name.ends_with("_ms"))
        })
        .collect();
    while let Some(line) = next_row(&mut table, &mut cells)? {
        // Exports that were joined end to end repeat their header.
        if cells.iter().all(str::is_empty) || cells == names {
            continue;
        }
        if cells.iter().skip(names.len()).any(|cell| !cell.is_empty()) {
            let counts = format!("it has {} cells and the header has {}", cells.len(), names.len());
            return Err((line, format!("{counts}; quote a cell that holds the separator")));
        }
        let with_points =
            times_in_doubt.iter().filter_map(|place| Some((&names[*place], cells.get(*place)?)));
        match with_points
            .filter(|(_, cell)| cell.contains('.'))
            .min_by_key(|(_, cell)| may_be_thousands(cell))
        {
            Some((name, cell)) if may_be_thousands(cell) => {
                let cause =
                    format!("in `{name}`, the point of {cell} may be a decimal one or part the thousands");
                return Err((
                    line,
                    format!("{cause}; save the numbers without grouping, or with commas between the columns"),
                ));
            }
            Some(_) => times_in_doubt.clear(),
            None => {}
        }
        on_cells(line, &names, &cells).map_err(|cause| (line, cause))?;
    }
    Ok(())
}

fn may_be_thousands(cell: &str) -> bool {
    let is_group = |digits: &str| digits.len() == 3 && digits.bytes().all(|byte| byte.is_ascii_digit());
    cell.split_once('.')
        .is_some_and(|(whole, rest)| matches!(whole.parse(), Ok(1..1000_u32)) && is_group(rest))
}

fn next_row(table: &mut csv::Reader<LineFeed>, cells: &mut StringRecord) -> Result<Option<u64>, BadRow> {
    let read = table.read_record(cells);
    // Trimming builds the record anew, and few need it.
    if cells.iter().any(|cell| cell.trim() != cell) {
        cells.trim();
    }
    let feed = table.get_mut();
    let line = feed.row.take().map_or(0, |(line, _)| line);
    match read {
        Ok(is_row) => Ok(is_row.then_some(line)),
        Err(error) => Err(feed.error.take().unwrap_or_else(|| (line, error.to_string()))),
    }
}

/// Hands csv a line at a time, so that a row's line is known. By itself csv would also take the rest of the file
/// for one cell after a quotation mark that is never closed.
struct LineFeed {
    lines: Lines,
    line: Cursor<Vec<u8>>,
    /// The first line and the size of the row that is being read.
    row: Option<(u64, usize)>,
    error: Option<BadRow>,
}

impl LineFeed {
    fn advance(&mut self) -> Result<(), BadRow> {
        while let Some((number, line)) = self.lines.next()? {
            if self.row.is_some() || !line.trim().is_empty() {
                let (first_line, size) = self.row.get_or_insert((number, 0));
                *size += line.len() + 1;
                self.line = Cursor::new([line.as_bytes(), b"\n"].concat());
                return if *size > LARGEST_ROW { Err((*first_line, too_large())) } else { Ok(()) };
            }
        }
        self.row.map_or(Ok(()), |(line, _)| Err((line, "a quotation mark is never closed".into())))
    }
}

impl Read for LineFeed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.line.position() == self.line.get_ref().len() as u64
            && let Err(error) = self.advance()
        {
            self.error = Some(error);
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.line.read(buffer)
    }
}
