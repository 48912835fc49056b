//! Turns prompts that are lists of blocks into paths of strands, as a cache takes them.

use std::hash::{BuildHasher, Hash};

use foldhash::HashMap;
use foldhash::quality::FixedState;

use super::cache::Segment;

/// Just fills a hash table of 2^19 places, about 9 MB. At 64 tokens a block it is more than most fleets cache.
const GENERATION: usize = 458_752;
/// Those below are left to a workload's numbered prefixes.
const FIRST_STRAND: u64 = 1 << 32;

#[derive(Clone, Copy)]
struct Block {
    strand: u32,
    /// Nothing has followed it in its strand yet.
    is_last: bool,
}

/// Remembers at least the last `GENERATION` blocks, each by all that leads up to it.
#[derive(Default)]
pub struct PrefixTree {
    newer: HashMap<u64, Block>,
    older: HashMap<u64, Block>,
    strands: u32,
}

impl PrefixTree {
    /// One that no other prompt has.
    pub fn new_strand(&mut self) -> u64 {
        self.strands = self.strands.wrapping_add(1);
        FIRST_STRAND + u64::from(self.strands)
    }

    /// The path of a prompt's blocks, up to `most_tokens`, and how many tokens of it were seen before. Prompts of
    /// different roots share nothing.
    pub fn add(
        &mut self,
        root: u64,
        blocks: impl Iterator<Item = impl Hash>,
        block_tokens: f64,
        most_tokens: u32,
    ) -> (Vec<Segment>, u32) {
        let (mut path, mut key, mut last) = (Vec::<Segment>::new(), root, None::<Block>);
        let (mut done, mut known) = (0, 0);
        for (block, count) in blocks.zip(1_u32..) {
            let end = ((f64::from(count) * block_tokens) as u32).min(most_tokens);
            let before = key;
            key = FixedState::default().hash_one((before, block));
            let own = match self.recall(key).filter(|_| known == done) {
                Some(own) => {
                    known = end;
                    own
                }
                None => self.grow(last.map(|last| (before, last)), key),
            };
            let strand = FIRST_STRAND + u64::from(own.strand);
            match path.last_mut().filter(|segment| segment.strand == strand) {
                Some(segment) => segment.tokens += end - done,
                None => path.push(Segment { strand, tokens: end - done }),
            }
            (last, done) = (Some(own), end);
        }
        (path, known)
    }

    fn recall(&mut self, key: u64) -> Option<Block> {
        self.newer.get(&key).copied().or_else(|| {
            let block = *self.older.get(&key)?;
            self.remember(key, block);
            Some(block)
        })
    }

    fn remember(&mut self, key: u64, block: Block) {
        if self.newer.len() == GENERATION {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(key, block);
    }

    /// A new block goes on its parent's strand, unless another already has.
    fn grow(&mut self, parent: Option<(u64, Block)>, key: u64) -> Block {
        let strand = match parent.filter(|(_, parent)| parent.is_last) {
            Some((parent_key, parent)) => {
                self.remember(parent_key, Block { is_last: false, ..parent });
                parent.strand
            }
            None => (self.new_strand() - FIRST_STRAND) as u32,
        };
        let block = Block { strand, is_last: true };
        self.remember(key, block);
        block
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_growing_prompt_keeps_its_strand_and_a_branch_gets_a_new_one() {
        let mut tree = PrefixTree::default();
        let mut add = |root, ids: &[u8]| {
            let (path, known) = tree.add(root, ids.iter(), 10.0, 45);
            (path.iter().map(|it| (it.strand - FIRST_STRAND, it.tokens)).collect::<Vec<_>>(), known)
        };
        assert_eq!(add(0, &[1, 2]), (vec![(1, 20)], 0));
        assert_eq!(add(0, &[1, 2, 3, 4, 5]), (vec![(1, 45)], 20));
        assert_eq!(add(0, &[1, 2, 9, 4]), (vec![(1, 20), (2, 20)], 20));
        assert_eq!(add(7, &[1, 2]), (vec![(3, 20)], 0));
    }
}
