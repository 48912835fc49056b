//! Datasets and traces. A file is read once, whole, before any load is sent; only a sample of it is kept.

mod decode;
mod fields;
mod items;
mod row;
mod sample;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use crate::data::data_file::{DataFile, SampleTotals};
use crate::data::exit::{Failure, Result};
use crate::data::units::{MILLISECOND, SECOND};
use items::Layout;
pub use row::{Input, Output, Row, RowTurn};
use sample::{MEMORY_LIMIT, Sampler};
pub use sample::{Order, stable_hash};

/// The rows of the files that a plan names.
#[derive(Clone, Default)]
pub struct Datasets(HashMap<u64, Arc<[Row]>>);

impl Datasets {
    pub fn extend(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    pub(super) fn rows(&self, file: &DataFile) -> Arc<[Row]> {
        self.0.get(&file.sample.id).cloned().unwrap_or_default()
    }

    pub fn read(&mut self, path: &Path, order: Order, most_rows: usize) -> Result<DataFile> {
        let bad = |cause: String| Failure::usage(format!("{}: {cause}", path.display()));
        let file = decode::open(path).map_err(|error| bad(error.to_string()))?;
        let name = path.to_string_lossy().to_lowercase();
        let is_named_a_table =
            [".csv", ".tsv"].iter().any(|ending| name.trim_end_matches(".gz").ends_with(ending));
        let layout = items::layout(&file.head, is_named_a_table).map_err(bad)?;
        let time_unit = if matches!(layout, Layout::Table { .. }) { SECOND } else { MILLISECOND };

        let (mut sampler, mut digest) =
            (Sampler::new(order, most_rows), flate2::CrcWriter::new(std::io::sink()));
        let (mut requests, mut skipped) = (0, 0_u64);
        let mut take = |item| {
            let row = Row::parse(item, time_unit)?;
            if row.asks_nothing() {
                skipped += 1;
                return Ok(());
            }
            requests += row.turns.len() as u64;
            serde_json::to_writer(&mut digest, &row).map_err(|error| error.to_string())?;
            sampler.offer(row)
        };
        items::read(file, layout, &mut take)
            .map_err(|(line, cause)| Failure::usage(format!("{}, line {line}: {cause}", path.display())))?;

        if requests == 0 {
            return Err(bad("it holds no request".into()));
        }
        if skipped > 0 {
            log::info!(
                "note: {skipped} rows of {} have no user's turn or a length of 0, and are left out",
                path.display()
            );
        }
        let hit_memory_limit = sampler.hit_memory_limit;
        let rows = sampler.finish();
        if hit_memory_limit {
            let which = if order == Order::ByTime { "the first" } else { "a sample of" };
            log::info!(
                "note: using {which} {} rows of {}, the {} MiB that are held at most",
                rows.len(),
                path.display(),
                MEMORY_LIMIT >> 20
            );
        }
        let fingerprint = format!("{:08x}", digest.crc().sum());
        let id = sample::stable_hash(&format!("{fingerprint} {order:?} {most_rows}"));
        let (kept, sample) = (rows.len() as u64, totals(id, &rows));
        self.0.insert(id, rows.into());
        Ok(DataFile { path: path.display().to_string(), fingerprint, requests, kept, sample })
    }
}

/// Text counts as four bytes a token.
fn totals(id: u64, rows: &[Row]) -> SampleTotals {
    let mut totals = SampleTotals { id, ..SampleTotals::default() };
    for row in rows {
        *totals.conversations_by_turns.entry(row.turns.len() as u64).or_default() += 1;
        if let Some(at) = row.at {
            totals.times = Some(totals.times.map_or((at, at), |(first, last)| (first.min(at), last.max(at))));
        }
        for turn in &row.turns {
            totals.input_tokens += match &turn.input {
                Input::Length { tokens, .. } => f64::from(*tokens),
                Input::Messages(messages) => {
                    messages.iter().map(|message| message.content.len() as f64 / 4.0).sum()
                }
            };
            totals.output_tokens += match &turn.output {
                Output::Tokens(tokens) => f64::from(*tokens),
                Output::Like(answer) => answer.len() as f64 / 4.0,
                Output::Unknown => super::conversation::DEFAULT_OUTPUT_TOKENS.into(),
            };
        }
    }
    totals
}
