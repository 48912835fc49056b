//! Reads gateways' logs for `explain`. No prompt is kept, and no key or address.

mod columns;
mod groups;
mod row;
mod spans;

use std::fs::File;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use rayon::prelude::*;
use serde::de::value::MapDeserializer;
use serde_json::Value;

use super::datasets::files_of;
use super::fields::Field;
use super::lines::{BadRow, Lines};
use super::open::{Opened, open};
use super::options::{Container, DatasetFormat};
use super::syntax::{Syntax, syntax};
use super::{agents, json, parquet, table};
use crate::data::exit::{Failure, Result};
use crate::data::observed::{Labels, Log, Logged, Moment};
use columns::Columns;
use groups::Groups;
use row::{Entry, Row};

/// They take 1.8 GB.
const MOST_REQUESTS: usize = 50_000_000;

/// A date, or Unix time in any unit.
pub fn moment(text: &str) -> Result<Moment, String> {
    agents::moment(&Field::new("the time".into(), text.into()))
}

#[derive(Default)]
struct Reader {
    requests: Vec<Logged>,
    groups: Groups,
    columns: Columns,
    columns_by_thread: Vec<Columns>,
    row: Row,
    /// Whether the file's rows are spans, once its first has told.
    holds_spans: Option<bool>,
    left_out: u64,
}

pub fn read_logs(paths: &[PathBuf]) -> Result<Log> {
    let mut reader = Reader::default();
    for path in paths {
        let files = files_of(path, &[".json", ".jsonl", ".csv", ".parquet"]);
        for file in files.map_err(|error| Failure::usage(format!("{}: {error}", path.display())))? {
            reader.read_file(&file)?;
        }
    }
    if reader.left_out > 0 {
        log::info!(
            "note: {} records are no call that a model answered with text, and are left out",
            reader.left_out
        );
    }
    // Some gateways write zero whatever the server had cached.
    let counts_hits = reader.requests.iter().any(|request| request.cached_tokens > 0);
    reader.requests.sort_unstable_by_key(|request| (request.start, request.end(), request.input_tokens));
    merge_repeats(&mut reader.requests, &mut reader.groups);
    let log = Log { requests: reader.requests, counts_hits, ..reader.groups.into_log() };
    let mut answered =
        log.requests.iter().map(|request| log.labels_of(request)).filter(|own| !own.has_failed);
    if answered.clone().next().is_none() {
        return Err(Failure::usage(format!(
            "no request in the log succeeded and has its end and its token counts; {}",
            row::EXPECTED
        )));
    }
    if !answered.any(|labels| labels.has_first_token) {
        return Err(Failure::usage(format!(
            "no request in the log has the time of its first token, apart from its end; {}",
            row::FIRST_TOKEN_ADVICE
        )));
    }
    Ok(log)
}

impl Reader {
    fn read_file(&mut self, path: &Path) -> Result<()> {
        let bad = |cause: String| Failure::usage(format!("{}: {cause}", path.display()));
        let (opened, mut counted) = (open(path).map_err(|error| bad(error.to_string()))?, "line");
        self.holds_spans = None;
        let read = match opened {
            Opened::Parquet(file) => {
                counted = "row";
                self.read_parquet(&file)
            }
            Opened::Text(file) if file.head.trim().is_empty() => Ok(()),
            Opened::Text(file) => {
                let format = DatasetFormat { name: "", container: Container::Structured, time_unit: None };
                let syntax = syntax(&file.head, path, Some(format)).map_err(|cause| {
                    bad(if cause.starts_with("no header") {
                        format!("no header row names a log's columns; {}", row::EXPECTED)
                    } else {
                        cause
                    })
                });
                match syntax? {
                    Syntax::Table { delimiter, header_line } => {
                        table::read_cells(Lines::new(file), delimiter, header_line, &mut |_, names, cells| {
                            self.take_cells(names, cells)
                        })
                    }
                    Syntax::JsonLines => self.read_lines(Lines::new(file)),
                    _ => json::read(file, &mut |_, item| self.take_item(&item)).map(drop),
                }
            }
        };
        read.map_err(|(place, cause)| {
            Failure::usage(format!("{}, {counted} {place}: {cause}", path.display()))
        })
    }

    /// Most of a gateway's table is prompts, which a plain row does not need.
    fn read_parquet(&mut self, file: &File) -> Result<(), BadRow> {
        let Some(first) = parquet::first_row(file)? else { return Ok(()) };
        if !agents::records_in(&first).is_empty() {
            return parquet::read(file, &mut |_, item| self.take_item(&item));
        }
        parquet::read_columns(file, &columns::is_used, &mut |_, cells| {
            let cells = MapDeserializer::new(cells.into_iter());
            self.columns.fill(&mut self.row, cells).map_err(|error| error.to_string())?;
            self.take_row().map(ControlFlow::Continue)
        })
    }

    fn read_lines(&mut self, mut lines: Lines) -> Result<(), BadRow> {
        /// Enough for every core to have a share that is worth handing over.
        const BATCH_BYTES: usize = 2 << 20;
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some((number, line)) = lines.next()? {
            bytes += line.len();
            batch.extend((!line.trim().is_empty()).then(|| (number, line.to_owned())));
            if bytes >= BATCH_BYTES || self.holds_spans.is_none() {
                self.take_lines(&std::mem::take(&mut batch))?;
                bytes = 0;
            }
        }
        self.take_lines(&batch)
    }

    /// A plain row is never built whole, since most of it is not needed.
    fn take_lines(&mut self, lines: &[(u64, String)]) -> Result<(), BadRow> {
        if self.holds_spans == Some(true) {
            let read: Vec<_> =
                lines.par_iter().map(|(_, line)| json::line(line).and_then(|item| calls_in(&item))).collect();
            return lines.iter().zip(read).try_for_each(|((number, _), calls)| {
                calls.and_then(|calls| self.take_calls(calls)).map_err(|cause| (*number, cause))
            });
        }
        let pick = |(columns, lines): (&mut Columns, &[(u64, String)])| {
            let mut row = Row::default();
            let entry = |(_, line): &(u64, String)| {
                let mut json = serde_json::Deserializer::from_str(line);
                columns
                    .fill(&mut row, &mut json)
                    .and_then(|()| json.end())
                    .ok()
                    .filter(|()| !row.is_empty())?;
                Some(row.entry())
            };
            lines.iter().map(entry).collect::<Vec<_>>()
        };
        let mut picked = Vec::new();
        if self.holds_spans == Some(false) {
            self.columns_by_thread.resize_with(rayon::current_num_threads(), Columns::default);
            let shares = lines.par_chunks(lines.len().div_ceil(self.columns_by_thread.len()).max(1));
            picked = self.columns_by_thread.par_iter_mut().zip(shares).map(pick).collect();
        }
        let mut picked = picked.into_iter().flatten();
        lines.iter().try_for_each(|(number, line)| {
            let taken = match picked.next().flatten() {
                Some(entry) => entry.and_then(|entry| self.take_entry(entry)),
                None => json::line(line).and_then(|item| self.take_item(&item)),
            };
            taken.map_err(|cause| (*number, cause))
        })
    }

    fn take_cells(&mut self, names: &csv::StringRecord, cells: &csv::StringRecord) -> Result<(), String> {
        if self.holds_spans != Some(false) {
            return self.take_item(&table::as_object(names, cells));
        }
        self.columns.fill_from_cells(&mut self.row, names, cells);
        self.take_row()
    }

    fn take_item(&mut self, item: &Value) -> Result<(), String> {
        if *self.holds_spans.get_or_insert_with(|| !agents::records_in(item).is_empty()) {
            return self.take_calls(calls_in(item)?);
        }
        self.columns.fill(&mut self.row, item).map_err(|_| "it is not an object".to_owned())?;
        match item["data"].as_array().filter(|_| self.row.is_empty()) {
            // A page of LiteLLM's API.
            Some(rows) => rows.iter().try_for_each(|row| self.take_item(row)),
            None => self.take_row(),
        }
    }

    fn take_calls(&mut self, calls: Vec<Option<Entry>>) -> Result<(), String> {
        self.left_out += u64::from(calls.is_empty());
        calls.into_iter().try_for_each(|call| self.take_entry(call))
    }

    fn take_row(&mut self) -> Result<(), String> {
        self.row.entry().and_then(|entry| self.take_entry(entry))
    }

    fn take_entry(&mut self, entry: Option<Entry>) -> Result<(), String> {
        let Some(entry) = entry else {
            self.left_out += 1;
            return Ok(());
        };
        if self.requests.len() >= MOST_REQUESTS {
            return Err(format!(
                "the logs have over {MOST_REQUESTS} requests, which is the limit; give fewer days"
            ));
        }
        self.requests.push(Logged { labels: self.groups.place(&entry), ..entry.request });
        Ok(())
    }
}

/// An entry for each of the item's spans that is a call to a model.
fn calls_in(item: &Value) -> Result<Vec<Option<Entry>>, String> {
    agents::records_in(item).into_iter().map(|(layout, span)| spans::row(span, layout).entry()).collect()
}

/// Exports overlap, and a client and a server may each trace one call. The earlier record stands for both.
fn merge_repeats(requests: &mut Vec<Logged>, groups: &mut Groups) {
    const FEWEST_TO_SWEEP: usize = 1024;
    let (mut open, mut sweep_at, mut kept) = (HashMap::<_, usize>::default(), FEWEST_TO_SWEEP, 0);
    for place in 0..requests.len() {
        let request = requests[place];
        let earlier = request.id.and_then(|id| open.get(&id).copied());
        match earlier.filter(|earlier| requests[*earlier].end() >= request.start) {
            Some(earlier) => requests[earlier] = joined(requests[earlier], request, groups),
            None => {
                requests[kept] = request;
                open.extend(request.id.map(|id| (id, kept)));
                kept += 1;
            }
        }
        if open.len() > sweep_at {
            open.retain(|_, place| requests[*place].end() >= request.start);
            sweep_at = FEWEST_TO_SWEEP.max(2 * open.len());
        }
    }
    if kept < requests.len() {
        log::info!("note: {} records repeat a call, which counts once", requests.len() - kept);
    }
    requests.truncate(kept);
}

/// A retry that succeeded stands for its failure.
fn joined(mut earlier: Logged, later: Logged, groups: &mut Groups) -> Logged {
    let [own, other] = [earlier.labels, later.labels].map(|place| groups.labels(place));
    if own.has_failed {
        return later;
    }
    if other.has_first_token && !own.has_first_token {
        earlier.ttft_ms = ((later.first_token() - earlier.start) as f32 / 1e3).min(earlier.e2e_ms);
    }
    let all = std::array::from_fn(|kind| own.groups[kind].or(other.groups[kind]));
    let labels = groups.place_of(Labels {
        groups: all,
        has_first_token: own.has_first_token || other.has_first_token,
        ..own
    });
    Logged { labels, cached_tokens: earlier.cached_tokens.max(later.cached_tokens), ..earlier }
}
