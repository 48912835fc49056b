//! Datasets and traces. A file is read once, whole, before any load is sent; only a sample of it is kept.

mod decode;
mod fields;
mod items;
mod replay;
mod row;
mod sample;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::data::exit::{Failure, Result};
use crate::data::units::{MILLISECOND, SECOND, Span};
use items::Layout;
pub use replay::Replay;
use row::{Input, Output, Row};
pub use sample::Order;
use sample::{MEMORY_LIMIT, Sampler};

/// A file as the plan describes it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DataFile {
    pub path: String,
    /// Of the rows' content, however the file spells it.
    pub fingerprint: String,
    /// In the whole file.
    pub requests: u64,
    /// The conversations that were kept; beyond so many, a step uses them again.
    pub kept: u64,
    #[serde(skip)]
    pub sample: Sample,
}

#[derive(Clone, Default)]
pub struct Sample(Arc<[Row]>);

impl PartialEq for DataFile {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}

impl std::fmt::Debug for DataFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.path, self.fingerprint)
    }
}

impl DataFile {
    pub fn read(path: &Path, order: Order, most_rows: usize) -> Result<Self> {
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
        Ok(Self {
            path: path.display().to_string(),
            fingerprint: format!("{:08x}", digest.crc().sum()),
            requests,
            kept: rows.len() as u64,
            sample: Sample(rows.into()),
        })
    }
}

impl Sample {
    pub(super) fn rows(&self) -> Arc<[Row]> {
        self.0.clone()
    }

    /// With at most `turns` of each conversation.
    pub fn requests(&self, turns: Option<u32>) -> u64 {
        self.0.iter().map(|row| (row.turns.len() as u64).min(turns.map_or(u64::MAX, u64::from))).sum()
    }

    /// From the first row's time to the last's.
    pub fn span(&self) -> Span {
        let times = || self.0.iter().filter_map(|row| row.at);
        Span(times().max().zip(times().min()).map_or(0, |(last, first)| last.abs_diff(first)))
    }

    /// A request's mean input and output in tokens; text counts as four bytes a token.
    pub fn mean_lengths(&self) -> (f64, f64) {
        let turns = || self.0.iter().flat_map(|row| &row.turns);
        let input = turns().map(|turn| match &turn.input {
            Input::Length { tokens, .. } => f64::from(*tokens),
            Input::Messages(messages) => {
                messages.iter().map(|message| message.content.len() as f64 / 4.0).sum()
            }
        });
        let output = turns().map(|turn| match &turn.output {
            Output::Tokens(tokens) => f64::from(*tokens),
            Output::Like(answer) => answer.len() as f64 / 4.0,
            Output::Unknown => super::DEFAULT_OUTPUT_TOKENS.into(),
        });
        (
            crate::analysis::stats::mean(input).unwrap_or(0.0),
            crate::analysis::stats::mean(output).unwrap_or(0.0),
        )
    }
}
