//! The blocks of text that were sent lately, in bounded memory.

use std::collections::HashSet;

/// Just fills a hash table of 2^17 places, about 1 MB. At 16 tokens a block it is more than most servers cache.
const GENERATION: usize = 114_688;

/// Remembers at least the last `GENERATION` different ids, and at most twice as many.
#[derive(Default)]
pub struct RecentBlocks {
    newer: HashSet<u64>,
    older: HashSet<u64>,
}

impl RecentBlocks {
    /// How many blocks at the start of a prompt were seen before.
    pub fn known_prefix(&self, ids: &[u64]) -> usize {
        ids.iter().take_while(|id| self.newer.contains(id) || self.older.contains(id)).count()
    }

    pub fn extend(&mut self, ids: &[u64]) {
        for id in ids {
            if self.newer.len() == GENERATION {
                std::mem::swap(&mut self.newer, &mut self.older);
                self.newer.clear();
            }
            self.newer.insert(*id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_in_use_is_remembered_and_an_old_one_forgotten() {
        let mut blocks = RecentBlocks::default();
        for id in 1..=GENERATION as u64 * 2 + 10 {
            blocks.extend(&[0, id]);
        }
        assert_eq!(blocks.known_prefix(&[0, GENERATION as u64 * 3 / 2, 1]), 2);
    }
}
