//! Load from many machines. Every shard works out the whole run from the same flags, and sends its part of it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One of `count` senders. Users, or arrivals where there are no users, are dealt out in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    pub index: u32,
    pub count: u32,
}

impl Default for Shard {
    fn default() -> Self {
        Self { index: 0, count: 1 }
    }
}

impl Shard {
    pub const MOST: u32 = 4096;

    /// What its records are marked with.
    pub fn tag(self) -> Option<u32> {
        (self.count > 1).then_some(self.index)
    }

    /// How many of `total` users or arrivals it is dealt.
    pub fn part_of(self, total: u64) -> u64 {
        total.saturating_sub(self.index.into()).div_ceil(self.count.max(1).into())
    }

    /// The number in the whole run of its `nth` user or arrival.
    pub fn place(self, nth: u64) -> u64 {
        nth * u64::from(self.count) + u64::from(self.index)
    }

    /// Whether the conversation at `place` is its own. Conversations go to `users` in turn, so that a shard with
    /// one user more also gets the work for that user, and all end together.
    pub fn owns(self, place: u64, users: Option<u32>) -> bool {
        users.map_or(place, |users| place % u64::from(users.max(1))) % u64::from(self.count.max(1))
            == u64::from(self.index)
    }

    /// Its part of `requests`, which come in conversations of `turns`.
    pub fn requests(self, requests: u64, turns: u64, users: Option<u32>) -> u64 {
        let (whole, rest) = (requests / turns, requests % turns);
        let own = match users.map(|users| u64::from(users.max(1))) {
            Some(users) => whole / users * self.part_of(users) + self.part_of(whole % users),
            None => self.part_of(whole),
        };
        own * turns + if self.owns(whole, users) { rest } else { 0 }
    }
}

/// The shards whose records a run holds: one as measured, and more after a merge.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Shards {
    /// How many shards the whole run has.
    pub count: u32,
    /// Those that this folder holds.
    pub indices: Vec<u32>,
}

impl From<Shard> for Shards {
    fn from(shard: Shard) -> Self {
        Self { count: shard.count, indices: vec![shard.index] }
    }
}

impl Shards {
    pub fn each(&self) -> impl Iterator<Item = Shard> + '_ {
        self.indices.iter().map(|index| Shard { index: *index, count: self.count })
    }

    pub fn is_partial(&self) -> bool {
        self.indices.len() < self.count as usize
    }

    pub fn missing(&self) -> Vec<u32> {
        (0..self.count.min(Shard::MOST)).filter(|index| !self.indices.contains(index)).collect()
    }
}

/// `shard 2`, or `shards 0, 1 and 5`.
pub fn named(indices: &[u32]) -> String {
    const MOST_NAMED: usize = 12;
    let list = |indices: &[u32]| indices.iter().map(u32::to_string).collect::<Vec<_>>().join(", ");
    match indices {
        [] => "no shard".into(),
        [only] => format!("shard {only}"),
        _ if indices.len() > MOST_NAMED => {
            format!("shards {} and {} more", list(&indices[..MOST_NAMED]), indices.len() - MOST_NAMED)
        }
        [others @ .., last] => format!("shards {} and {last}", list(others)),
    }
}
