//! Holds the latest records back for a moment, for the figures that need them in the order of their ends.

use std::collections::BTreeMap;

use crate::data::record::Record;
use crate::data::units::{MILLISECOND, Micros};

/// A sample of the client's lag comes up to 250 ms after the reads that it covers, and a record up to 100 ms
/// after its end.
const HOLD: Micros = 400 * MILLISECOND;

#[derive(Debug, Default)]
pub struct ReorderBuffer {
    /// By end, and then by arrival.
    held: BTreeMap<(Micros, u64), Record>,
    arrived: u64,
    last_start: Micros,
    last_end: Micros,
    longest_non_streaming: Micros,
}

impl ReorderBuffer {
    pub fn push(&mut self, record: Record) {
        self.last_start = self.last_start.max(record.start_us);
        self.last_end = self.last_end.max(record.end_us);
        if !record.streamed {
            self.longest_non_streaming =
                self.longest_non_streaming.max(record.end_us.saturating_sub(record.start_us));
        }
        self.arrived += 1;
        self.held.insert((record.end_us, self.arrived), record);
    }

    /// The earliest record, once it is sure to have ended before the steady window does. That window ends at the
    /// last start, or at the start of a non-streaming request that is cut off.
    pub fn pop_settled(&mut self) -> Option<Record> {
        let hold = HOLD.saturating_add(self.longest_non_streaming.saturating_mul(2));
        let settled = self.last_start.min(self.last_end.checked_sub(hold)?);
        self.held
            .first_entry()
            .filter(|earliest| earliest.key().0 <= settled)
            .map(|earliest| earliest.remove())
    }

    pub fn pop(&mut self) -> Option<Record> {
        self.held.pop_first().map(|(_, record)| record)
    }

    pub fn held(&self) -> impl Iterator<Item = &Record> {
        self.held.values()
    }
}

/// The most requests that were in flight at once: the fewest lanes that can carry them without overlap.
#[derive(Clone, Debug, Default)]
pub struct Lanes {
    /// When each lane is free again, with its number.
    free_at: std::collections::BTreeSet<(Micros, usize)>,
}

impl Lanes {
    /// Exact if requests come in the order of their ends.
    pub fn add(&mut self, record: &Record) {
        if record.end_us <= record.start_us {
            return;
        }
        let last_freed = self.free_at.range(..=(record.start_us, usize::MAX)).next_back().copied();
        let lane =
            last_freed.and_then(|lane| self.free_at.take(&lane)).map_or(self.free_at.len(), |(_, lane)| lane);
        self.free_at.insert((record.end_us, lane));
    }

    pub fn peak(&self) -> u64 {
        self.free_at.len() as u64
    }
}
