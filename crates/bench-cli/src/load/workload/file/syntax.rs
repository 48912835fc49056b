//! Tells JSON, tables and plain text apart by their start.

use std::path::Path;

use serde::de::IgnoredAny;

use super::lines::line_end;
use super::names::{self, meaning};
use super::open::READABLE;
use super::options::{Container, DatasetFormat};

/// How far down a table's header is looked for, below titles and notes.
const HEADER_LINES: usize = 30;
/// ASCII's unit separator, which no text holds. In a single column, a comma is part of the text.
const NO_DELIMITER: u8 = 0x1f;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Syntax {
    /// An array, or objects that span lines.
    Json,
    JsonLines,
    Table {
        delimiter: u8,
        header_line: u64,
    },
    Text,
}

/// The content decides. The file's name only settles what the content leaves open.
pub fn syntax(head: &str, path: &Path, format: Option<DatasetFormat>) -> Result<Syntax, String> {
    let name = path.to_string_lossy().to_lowercase();
    let is_named = |endings: &[&str]| endings.iter().any(|end| name.trim_end_matches(".gz").ends_with(end));
    let lines: Vec<&str> = head.split(line_end(head) as char).take(HEADER_LINES).collect();
    let no_header = || format!("no header row names a known column; {}", names::EXPECTED);
    match format.map(|format| format.container) {
        Some(Container::Text) => return Ok(Syntax::Text),
        Some(Container::Table) => return table(&lines, Expect::Table).ok_or_else(no_header),
        Some(Container::Json) => return Ok(json(head).unwrap_or(Syntax::Json)),
        Some(Container::Parquet) => return Err("it is not Parquet, which --dataset-format says".into()),
        Some(Container::Structured) | None => {}
    }
    if let Some(json) = json(head) {
        return Ok(json);
    }
    refuse_other_formats(&lines, is_named(&[".yaml", ".yml"]))?;
    if format.is_some() || is_named(&[".csv", ".tsv"]) {
        return table(&lines, Expect::Table).ok_or_else(no_header);
    }
    let is_named_text = is_named(&[".txt"]);
    let found = table(&lines, if is_named_text { Expect::Text } else { Expect::Either });
    match found {
        Some(Syntax::Table { header_line, .. }) => log::info!(
            "note: reading {} as a table with its header on line {header_line}; for a prompt a line, add \
             --dataset-format text",
            path.display()
        ),
        _ if is_named_text || head.trim().is_empty() => {}
        _ if is_named(&[".json", ".jsonl", ".ndjson", ".parquet"]) => {
            return Err("it is not what its name says; for a prompt a line, add --dataset-format text".into());
        }
        _ => log::info!("note: reading {} as plain text, a prompt a line", path.display()),
    }
    Ok(found.unwrap_or(Syntax::Text))
}

fn json(head: &str) -> Option<Syntax> {
    let start = head.trim_start();
    let next = start.get(1..)?.trim_start().chars().next()?;
    let first_line = start.split(['\n', '\r']).next()?.trim_end();
    let is_one_line = || serde_json::from_str::<IgnoredAny>(first_line).is_ok();
    match (start.chars().next()?, next) {
        ('{', '"' | '}' | '\'') if is_one_line() => Some(Syntax::JsonLines),
        ('{', '"' | '}' | '\'') | ('[', '{' | '[' | '"' | ']') => Some(Syntax::Json),
        _ => None,
    }
}

/// Read as prompts, the lines of these files would be sent without a warning.
fn refuse_other_formats(lines: &[&str], is_named_yaml: bool) -> Result<(), String> {
    let starts_with =
        |line: &str, marks: &[&str]| marks.iter().any(|mark| line.trim_start().starts_with(mark));
    let is_content = |line: &&str| !line.trim().is_empty() && !starts_with(line, &["#", "//", "```"]);
    let Some(place) = lines.iter().position(is_content) else { return Ok(()) };
    let first = lines[place].trim().to_lowercase();
    if starts_with(&first, &["{\"", "[{"]) || matches!(&*first, "[" | "{") {
        Err(format!("its JSON begins on line {}, below a comment or code fence; remove those", place + 1))
    } else if first.starts_with("version https://git-lfs") {
        Err("it is a Git LFS pointer, not the data; run `git lfs pull`".into())
    } else if starts_with(&first, &["<!doctype html", "<html", "<?xml"]) {
        Err(format!("it is HTML or XML, perhaps a download's web page; {READABLE}"))
    } else if is_named_yaml {
        Err(format!("it is YAML; {READABLE}"))
    } else {
        Ok(())
    }
}

/// What the file's name or `--dataset-format` suggests.
#[derive(Clone, Copy, PartialEq)]
enum Expect {
    Table,
    Text,
    Either,
}

fn table(lines: &[&str], expect: Expect) -> Option<Syntax> {
    let first_filled = lines.iter().position(|line| !line.trim().is_empty())?;
    lines.iter().enumerate().find_map(|(place, line)| {
        let is_header = |delimiter: &u8| {
            let names: Vec<&str> = line.split(*delimiter as char).collect();
            (names.len() == 1) == (*delimiter == NO_DELIMITER)
                && names.iter().any(|name| is_telling(name))
                && (expect == Expect::Table || is_clearly_a_header(&names, place == first_filled, expect))
        };
        let delimiter = [b',', b';', b'\t', b'|', NO_DELIMITER].into_iter().find(is_header)?;
        Some(Syntax::Table { delimiter, header_line: place as u64 + 1 })
    })
}

/// The name of a column of prompts, of their lengths, or of the ids of spans or rounds.
fn is_telling(name: &str) -> bool {
    names::PROMPTS.contains(&meaning(name).names)
        || names::is_among(name, "span_id context.span_id trace_id round_index")
}

/// A prompt too may have the word "text" between two commas.
fn is_clearly_a_header(names: &[&str], is_first_line: bool, expect: Expect) -> bool {
    const MOST_WORDS: usize = 3;
    let is_name =
        |name: &&str| name.split_whitespace().count() <= MOST_WORDS && !name.trim().ends_with(['.', '?']);
    let is_spaced_like_prose = names.iter().skip(1).all(|name| name.starts_with(' '))
        && !names.iter().any(|name| name.trim().eq_ignore_ascii_case("prompt"));
    match names {
        [_] => is_first_line,
        _ if !names.iter().all(is_name) => false,
        _ if names.iter().any(|name| names::LENGTHS.contains(&meaning(name).names)) => true,
        _ => !is_spaced_like_prose && (is_first_line || expect == Expect::Either),
    }
}
