//! A trace's conversations in order of time, whatever the order and the length of its file.
//!
//! The rows are copied while they are checked. So a pipe can be replayed by every step, and a log that grows or is
//! rotated during the run changes nothing.

use std::env::temp_dir;
use std::io;

use super::row::{Input, Row, stable_hash};
use super::sort::{Merge, Sorted, Sorter};
use crate::data::data_file::SampleTotals;

#[derive(Default)]
pub struct TraceBuilder {
    /// The rows that have a session, to bring each session's together.
    by_session: Sorter,
    by_time: Sorter,
    seen: u64,
    totals: SampleTotals,
}

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    /// With the row's line.
    #[error("it has no `timestamp`, which --trace needs; --dataset does not")]
    NoTime(u64),
    #[error("cannot keep a copy of the trace in {}: {}; set TMPDIR to a folder with room for it", temp_dir().display(), .0)]
    Storage(#[from] io::Error),
}

impl From<serde_json::Error> for TraceError {
    fn from(error: serde_json::Error) -> Self {
        Self::Storage(error.into())
    }
}

impl TraceBuilder {
    pub fn add(&mut self, line: u64, row: Row) -> Result<(), TraceError> {
        self.seen += 1;
        match (&row.session, row.at) {
            (Some(session), _) => {
                let key = (stable_hash(session).cast_signed(), self.seen);
                Ok(self.by_session.push(key, serde_json::to_vec(&(line, &row))?)?)
            }
            (None, Some(_)) => self.add_conversation(self.seen, row),
            (None, None) => Err(TraceError::NoTime(line)),
        }
    }

    /// `place` is that of its first row in the file, and orders conversations of one time.
    fn add_conversation(&mut self, place: u64, mut row: Row) -> Result<(), TraceError> {
        if row.turns.len() > 1 && row.turns.iter().all(|turn| turn.at.is_some() && turn.after.is_none()) {
            row.turns.sort_by_key(|turn| turn.at);
            row.at = row.turns[0].at;
        }
        row.add_to(&mut self.totals);
        Ok(self.by_time.push((row.at.unwrap_or(0), place), serde_json::to_vec(&row)?)?)
    }

    fn join_sessions(&mut self) -> Result<(), TraceError> {
        let mut records = std::mem::take(&mut self.by_session).finish()?.records()?;
        let mut open: Option<(u64, Row)> = None;
        while let Some(((_, place), record)) = records.next()? {
            let (line, mut row): (u64, Row) = serde_json::from_slice(&record)?;
            let Some(first) = row.turns.first_mut() else { continue };
            first.at = row.at;
            // Text continues a conversation and must wait for its answer; a length with a time stands by itself.
            let continues = row.at.is_none()
                || matches!(first.input, Input::Messages(_))
                || first.after.as_ref().is_some_and(|after| !after.is_empty());
            match &mut open {
                Some((_, earlier)) if continues && earlier.session == row.session => {
                    earlier.continue_with(row)
                }
                _ if row.at.is_none() => return Err(TraceError::NoTime(line)),
                _ => {
                    if let Some((place, ended)) = open.replace((place, row)) {
                        self.add_conversation(place, ended)?;
                    }
                }
            }
        }
        open.map_or(Ok(()), |(place, last)| self.add_conversation(place, last))
    }

    /// Gives also the totals of the whole file.
    pub fn finish(mut self) -> Result<(Trace, SampleTotals), TraceError> {
        self.join_sessions()?;
        let length = self.totals.conversations_by_turns.values().sum();
        Ok((Trace { rows: self.by_time.finish()?, length }, self.totals))
    }
}

pub struct Trace {
    rows: Sorted,
    /// The conversations that are replayed.
    pub length: u64,
}

impl Trace {
    pub fn cursor(&self) -> io::Result<TraceCursor> {
        Ok(TraceCursor { records: self.rows.records()?, left: self.length })
    }

    /// Keeps the first `length` conversations, and gives their totals.
    pub fn truncate(&mut self, length: u64) -> io::Result<SampleTotals> {
        self.length = length;
        let (mut cursor, mut totals) = (self.cursor()?, SampleTotals::default());
        while let Some(row) = cursor.next_row()? {
            row.add_to(&mut totals);
        }
        Ok(totals)
    }
}

pub struct TraceCursor {
    records: Merge,
    left: u64,
}

impl TraceCursor {
    pub fn next_row(&mut self) -> io::Result<Option<Row>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        Ok(self.records.next()?.map(|(_, record)| serde_json::from_slice(&record)).transpose()?)
    }
}
