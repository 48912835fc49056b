//! How text is made for one target and phase of a step.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::file::Datasets;
use super::salt::SaltedRows;
use super::words::Words;
use crate::data::plan::Calibration;
use crate::data::shard::Shard;
use crate::load::tokenizer::Tokenizer;

#[derive(Clone, Default)]
pub struct PromptBuilder {
    pub words: Words,
    pub calibration: Calibration,
    /// Decides the shared prefixes. It is new for every step, and the same for a step's warm-up.
    pub salt: u64,
    /// Decides the salt of each pass through a file. It is new for every phase.
    pub pass_seed: u64,
    /// Every shard has these two.
    pub salts_are_common: bool,
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub datasets: Datasets,
    /// Of the first pass through a file. In any further one, all are.
    pub salted_rows: SaltedRows,
    pub cursor: ShardCursor,
}

/// Whose conversation is being written. Every shard draws the lengths of all, and writes the text of its own.
#[derive(Clone, Default)]
pub struct ShardCursor {
    shard: Shard,
    users: Option<u32>,
    /// Clones count together, since the classes of a step draw from one sequence of places.
    next_place: Arc<AtomicU64>,
    owns_nothing: bool,
    pub(super) is_foreign: bool,
}

impl ShardCursor {
    pub fn new(shard: Shard, users: Option<u32>) -> Self {
        Self { shard, users, ..Self::default() }
    }

    /// For lengths and times alone.
    pub fn without_text() -> Self {
        Self { owns_nothing: true, ..Self::default() }
    }

    /// Moves on to the next conversation, and tells whether it is another shard's.
    pub(super) fn advance(&mut self) -> bool {
        let place = self.next_place.fetch_add(1, Ordering::Relaxed);
        self.is_foreign = self.owns_nothing || !self.shard.owns(place, self.users);
        self.is_foreign
    }
}

impl PromptBuilder {
    /// Appends the words of shared block `id`, which are the same throughout the step.
    pub(super) fn append_shared(&self, text: &mut String, id: u64, words: usize) {
        if !self.cursor.is_foreign {
            self.words.append_block(text, self.salt, id, words);
        }
    }

    /// Appends words that no seed repeats, so that no cache has seen them.
    pub(super) fn append_fresh(&self, text: &mut String, words: usize) {
        if !self.cursor.is_foreign {
            self.words.append(text, words, &mut rand::rng());
        }
    }
}
