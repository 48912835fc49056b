//! Cuts a file into items, one at a time, whether it is a JSON array, JSON lines, a table or plain text.

use std::io::{BufRead, Read};

use serde_json::{Map, Value};

use super::decode::Decoded;
use super::fields;

/// The most that one row may hold: far more than the longest context.
const LARGEST_ROW: usize = 32 << 20;

/// What is wrong, and on which line.
pub type BadRow = (u64, String);
/// Receives each item with the number of its first line.
pub type OnItem<'a> = dyn FnMut(Value) -> Result<(), String> + 'a;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// An array, or indented objects one after another.
    Json,
    JsonLines,
    Table {
        delimiter: u8,
        header_line: u64,
    },
    Text,
}

/// By content. `is_named_a_table` only makes a table without a known column an error, not a list of prompts.
pub fn layout(head: &str, is_named_a_table: bool) -> Result<Layout, String> {
    let start = head.trim_start();
    let next = start.get(1..).and_then(|rest| rest.trim_start().chars().next());
    match (start.chars().next(), next) {
        (Some('['), Some('{' | '[' | '"' | ']')) => return Ok(Layout::Json),
        (Some('{'), Some('"' | '}' | '\'')) => {
            let first_line = start.split(['\n', '\r']).next().unwrap_or_default();
            return Ok(if first_line.trim_end() == "{" { Layout::Json } else { Layout::JsonLines });
        }
        _ => {}
    }
    let lines: Vec<&str> = head.split(line_end(head) as char).take(30).collect();
    // Read as prompts, the lines of such a file would be sent without a word of warning.
    let is_decoration = |line: &&str| {
        line.trim().is_empty() || ["#", "//", "```"].iter().any(|mark| line.trim_start().starts_with(mark))
    };
    if let Some(place) = lines.iter().position(|line| !is_decoration(line))
        && (["{\"", "[{"].iter().any(|json| lines[place].trim_start().starts_with(json))
            || matches!(lines[place].trim(), "[" | "{"))
    {
        return Err(format!(
            "its JSON begins on line {}, below a comment or code fence; remove those",
            place + 1
        ));
    }
    let first_filled = lines.iter().position(|line| !line.trim().is_empty());
    for (place, line) in lines.iter().enumerate() {
        for delimiter in [b',', b';', b'\t', b'|'] {
            let names: Vec<&str> = line.split(delimiter as char).collect();
            // A sentence may have the word "text" between two commas.
            let is_header = match names.len() {
                1 => delimiter == b'|' && (is_named_a_table || Some(place) == first_filled),
                _ => {
                    is_named_a_table
                        || names
                            .iter()
                            .all(|name| name.split_whitespace().count() <= 3 && !name.contains(['.', '?']))
                }
            };
            if is_header && names.iter().any(|name| fields::is_prompt_column(name)) {
                // In a single column, a comma is part of the text.
                let delimiter = if names.len() == 1 { 0x1f } else { delimiter };
                return Ok(Layout::Table { delimiter, header_line: place as u64 + 1 });
            }
        }
    }
    if is_named_a_table {
        Err(format!("no header row names a known column; {}", fields::EXPECTED))
    } else {
        Ok(Layout::Text)
    }
}

fn line_end(head: &str) -> u8 {
    if head.contains('\r') && !head.contains('\n') { b'\r' } else { b'\n' }
}

pub fn read(file: Decoded, layout: Layout, on_item: &mut OnItem) -> Result<(), BadRow> {
    let mut lines = Lines { end: line_end(&file.head), reader: file.reader, number: 0, line: Vec::new() };
    match layout {
        Layout::Json => read_json(lines.reader, on_item),
        Layout::Table { delimiter, header_line } => read_table(lines, delimiter, header_line, on_item),
        Layout::JsonLines | Layout::Text => {
            while let Some((number, line)) = lines.next()? {
                match (line.trim().trim_start_matches('\u{feff}'), layout) {
                    ("", _) => {}
                    (text, Layout::Text) => on_item(text.into()).map_err(|cause| (number, cause))?,
                    (json, _) => hand_over_json(json.trim_end_matches(',').as_bytes(), number, on_item)?,
                }
            }
            Ok(())
        }
    }
}

fn too_large(line: u64) -> BadRow {
    (
        line,
        format!(
            "the row is over the limit of {} MiB; is a quotation mark or bracket not closed?",
            LARGEST_ROW >> 20
        ),
    )
}

struct Lines {
    reader: Box<dyn BufRead>,
    end: u8,
    number: u64,
    line: Vec<u8>,
}

impl Lines {
    fn next(&mut self) -> Result<Option<(u64, &str)>, BadRow> {
        self.line.clear();
        self.number += 1;
        match self.reader.by_ref().take(LARGEST_ROW as u64).read_until(self.end, &mut self.line) {
            Ok(0) => Ok(None),
            Ok(LARGEST_ROW) => Err(too_large(self.number)),
            Ok(_) => match str::from_utf8(&self.line) {
                Ok(line) => Ok(Some((self.number, line))),
                Err(_) => Err((self.number, "it is not valid UTF-8; save the file as UTF-8".into())),
            },
            Err(error) => Err((self.number, error.to_string())),
        }
    }
}

fn hand_over_json(json: &[u8], line: u64, on_item: &mut OnItem) -> Result<(), BadRow> {
    let item = serde_json::from_slice(json).map_err(|error| {
        let cause = error.to_string();
        let cause = cause.split(" at line ").next().unwrap_or_default();
        (
            line + (error.line() as u64).saturating_sub(1),
            format!("not valid JSON: {cause} (column {})", error.column()),
        )
    })?;
    on_item(item).map_err(|cause| (line, cause))
}

/// Finds where each element ends and leaves the rest to serde_json, which cannot tell an element's line.
fn read_json(reader: impl BufRead, on_item: &mut OnItem) -> Result<(), BadRow> {
    let (mut item, mut line, mut item_line) = (Vec::new(), 1, 1);
    let (mut depth, mut in_string, mut escaped, mut in_array) = (0_usize, false, false, false);
    for byte in reader.bytes() {
        let byte = byte.map_err(|error| (line, error.to_string()))?;
        line += u64::from(byte == b'\n');
        if item.is_empty() {
            match byte {
                b' ' | b'\t' | b'\r' | b'\n' | b',' => continue,
                b'[' | b']' if in_array == (byte == b']') => {
                    in_array = !in_array;
                    continue;
                }
                b'{' | b'[' | b'"' => item_line = line,
                _ => return Err((line, "not valid JSON: expected an object or a string".into())),
            }
        }
        item.push(byte);
        match byte {
            _ if escaped => escaped = false,
            b'\\' if in_string => escaped = true,
            b'"' => in_string = !in_string,
            b'{' | b'[' if !in_string => depth += 1,
            b'}' | b']' if !in_string => depth = depth.saturating_sub(1),
            _ if item.len() > LARGEST_ROW => return Err(too_large(item_line)),
            _ => {}
        }
        if depth == 0 && !in_string {
            hand_over_json(&item, item_line, on_item)?;
            item.clear();
        } else if depth > 128 {
            return Err((line, "it is nested deeper than the limit of 128".into()));
        }
    }
    if !item.is_empty() {
        hand_over_json(&item, item_line, on_item)?;
    }
    if in_array {
        Err((line, "the file ends before its array does; is it cut short?".into()))
    } else {
        Ok(())
    }
}

fn read_table(mut lines: Lines, delimiter: u8, header_line: u64, on_item: &mut OnItem) -> Result<(), BadRow> {
    for _ in 1..header_line {
        lines.next()?;
    }
    let mut header: Option<Vec<String>> = None;
    let mut splitter = Splitter::new(delimiter);
    while let Some((line, cells)) = splitter.next_row(&mut lines)? {
        let Some(names) = &header else {
            header = Some(cells);
            continue;
        };
        // Exports that were joined end to end repeat their header.
        if cells.iter().all(String::is_empty) || cells == *names {
            continue;
        }
        if cells.iter().skip(names.len()).any(|cell| !cell.is_empty()) {
            return Err((
                line,
                format!(
                    "it has {} cells and the header has {}; quote a cell that holds the separator",
                    cells.len(),
                    names.len()
                ),
            ));
        }
        let filled = names.iter().zip(cells).filter(|(_, cell)| !cell.is_empty());
        on_item(Value::Object(filled.map(|(name, cell)| (name.clone(), cell.into())).collect::<Map<_, _>>()))
            .map_err(|cause| (line, cause))?;
    }
    Ok(())
}

/// csv's own reader would hold an unclosed quotation, and so the rest of the file, in memory, and accept it.
struct Splitter {
    parser: csv_core::Reader,
    cell: Vec<u8>,
}

impl Splitter {
    fn new(delimiter: u8) -> Self {
        Self { parser: csv_core::ReaderBuilder::new().delimiter(delimiter).build(), cell: Vec::new() }
    }

    fn next_row(&mut self, lines: &mut Lines) -> Result<Option<(u64, Vec<String>)>, BadRow> {
        let (mut cells, mut first_line, mut size) = (Vec::new(), None, 0);
        while let Some((number, line)) = lines.next()? {
            if first_line.is_none() && line.trim().is_empty() {
                continue;
            }
            let first_line = *first_line.get_or_insert(number);
            size += line.len();
            if size > LARGEST_ROW {
                return Err(too_large(first_line));
            }
            let line = format!("{}\n", line.trim_end_matches(['\r', '\n']));
            let (mut rest, mut output) = (line.as_bytes(), vec![0; line.len()]);
            while !rest.is_empty() {
                let (result, read, written) = self.parser.read_field(rest, &mut output);
                self.cell.extend_from_slice(&output[..written]);
                rest = &rest[read..];
                if let csv_core::ReadFieldResult::Field { record_end } = result {
                    cells.push(String::from_utf8_lossy(&std::mem::take(&mut self.cell)).trim().to_owned());
                    if record_end {
                        return Ok(Some((first_line, cells)));
                    }
                }
            }
        }
        first_line.map_or(Ok(None), |line| Err((line, "a quotation mark is never closed".into())))
    }
}
