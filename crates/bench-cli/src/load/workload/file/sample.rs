//! The rows of a file that a run will use, chosen in one pass and in bounded memory.

use std::collections::{BTreeMap, HashMap};

use rand::{RngCore, SeedableRng};

use super::row::{Input, Row};

/// The most that is held of one file.
pub const MEMORY_LIMIT: usize = 128 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// A uniform sample, shuffled by the seed.
    Shuffled { seed: u64 },
    /// The earliest rows.
    ByTime,
}

/// Keeps the rows of lowest rank. Once a rank has been dropped, none above it is taken again.
pub struct Sampler {
    order: Order,
    most_rows: usize,
    kept: BTreeMap<Rank, Row>,
    /// Where each session of a trace was last seen.
    sessions: HashMap<u64, Rank>,
    dropped_from: Option<Rank>,
    size: usize,
    seen: u64,
    pub hit_memory_limit: bool,
}

type Rank = (i64, u64);

/// FNV-1a: unlike the standard library's hasher, the same in every release.
pub fn stable_hash(text: &str) -> u64 {
    text.bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

impl Sampler {
    pub fn new(order: Order, most_rows: usize) -> Self {
        Self {
            order,
            most_rows,
            kept: BTreeMap::new(),
            sessions: HashMap::new(),
            dropped_from: None,
            size: 0,
            seen: 0,
            hit_memory_limit: false,
        }
    }

    /// The rows of a session get one rank, so that they are kept or dropped together.
    fn rank(&mut self, row: &Row) -> Result<Rank, String> {
        self.seen += 1;
        let session = row.session.as_deref().map(stable_hash);
        match (self.order, row.at) {
            (Order::Shuffled { seed }, _) => {
                let (mut rng, id) =
                    (rand_chacha::ChaCha8Rng::seed_from_u64(seed), session.unwrap_or(self.seen));
                rng.set_stream(id);
                Ok((rng.next_u64().cast_signed(), id))
            }
            (Order::ByTime, Some(at)) => {
                let earlier = session.and_then(|session| self.sessions.insert(session, (at, self.seen)));
                // Text continues a conversation and must wait for its answer; a length stands by itself.
                match (earlier, session, row.turns.first().map(|turn| &turn.input)) {
                    (Some(earlier), Some(session), Some(Input::Messages(_))) => {
                        self.sessions.insert(session, earlier);
                        Ok(earlier)
                    }
                    _ => Ok((at, self.seen)),
                }
            }
            (Order::ByTime, None) => {
                let earlier = session.and_then(|session| self.sessions.get(&session).copied());
                earlier.ok_or_else(|| "it has no `timestamp`, which --trace needs; --dataset does not".into())
            }
        }
    }

    pub fn offer(&mut self, row: Row) -> Result<(), String> {
        let rank = self.rank(&row)?;
        if self.dropped_from.is_some_and(|dropped| rank >= dropped) {
            return Ok(());
        }
        self.size += row.size();
        match self.kept.get_mut(&rank) {
            Some(session) => session.turns.extend(row.turns),
            None => drop(self.kept.insert(rank, row)),
        }
        while self.kept.len() > 1 && (self.kept.len() > self.most_rows || self.size > MEMORY_LIMIT) {
            self.hit_memory_limit |= self.size > MEMORY_LIMIT;
            if let Some((rank, row)) = self.kept.pop_last() {
                (self.dropped_from, self.size) = (Some(rank), self.size.saturating_sub(row.size()));
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Vec<Row> {
        self.kept.into_values().collect()
    }
}
