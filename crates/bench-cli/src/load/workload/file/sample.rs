//! The rows of a dataset that a run will use: a uniform sample, chosen in one pass and in bounded memory.

use std::collections::BTreeMap;

use rand::{RngCore, SeedableRng};

use super::row::{Row, stable_hash};

/// The most that is held of one dataset.
pub const MEMORY_LIMIT: usize = 128 << 20;

/// Keeps the rows of lowest rank. Once a rank has been dropped, none above it is taken again.
pub struct Sampler {
    /// Absent keeps the order of the file.
    seed: Option<u64>,
    most_rows: usize,
    kept: BTreeMap<Rank, Row>,
    dropped_from: Option<Rank>,
    size: usize,
    seen: u64,
    pub hit_memory_limit: bool,
}

type Rank = (i64, u64);

impl Sampler {
    pub fn new(seed: Option<u64>, most_rows: usize) -> Self {
        Self {
            seed,
            most_rows,
            kept: BTreeMap::new(),
            dropped_from: None,
            size: 0,
            seen: 0,
            hit_memory_limit: false,
        }
    }

    /// The rows of a session get one rank, so that they are kept or dropped together.
    fn rank(&mut self, row: &Row) -> Rank {
        self.seen += 1;
        let Some(seed) = self.seed else { return (0, self.seen) };
        let id = row.session.as_deref().map_or(self.seen, stable_hash);
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
        rng.set_stream(id);
        (rng.next_u64().cast_signed(), id)
    }

    pub fn offer(&mut self, row: Row) {
        let rank = self.rank(&row);
        if self.dropped_from.is_some_and(|dropped| rank >= dropped) {
            return;
        }
        self.size += row.size();
        match self.kept.get_mut(&rank) {
            Some(session) => session.continue_with(row),
            None => drop(self.kept.insert(rank, row)),
        }
        while self.kept.len() > 1 && (self.kept.len() > self.most_rows || self.size > MEMORY_LIMIT) {
            self.hit_memory_limit |= self.size > MEMORY_LIMIT;
            if let Some((rank, row)) = self.kept.pop_last() {
                (self.dropped_from, self.size) = (Some(rank), self.size.saturating_sub(row.size()));
            }
        }
    }

    pub fn finish(self) -> Vec<Row> {
        self.kept.into_values().collect()
    }
}
