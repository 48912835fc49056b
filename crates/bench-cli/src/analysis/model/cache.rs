//! One worker's KV cache: shared prefixes are held once, and what no request holds stays until its room is needed,
//! the least recently used first and from its end back. One without blocks is a radix tree, and drops whole nodes.
//!
//! It works on strands, which are runs of blocks that follow each other, so its time does not grow with their length.

use std::collections::VecDeque;

use foldhash::HashMap;

/// A cache forgets what was released this long ago, whatever its size, so that memory stays bounded.
const MOST_RELEASES: usize = 1 << 17;

/// The first tokens of a strand. A context is a path of these, and a strand always follows the same path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Segment {
    pub strand: u64,
    pub tokens: u32,
}

pub fn tokens_of(path: &[Segment]) -> u64 {
    path.iter().map(|segment| u64::from(segment.tokens)).sum()
}

/// Only whole blocks are shared or kept, so the block in which two strands meet belongs to the later one.
pub fn in_whole_blocks(path: &[Segment], block: u64) -> impl Iterator<Item = Segment> + '_ {
    path.iter().scan(0, move |left_over, segment| {
        let tokens = *left_over + u64::from(segment.tokens);
        *left_over = tokens % block;
        Some(Segment { tokens: (tokens - *left_over).try_into().unwrap_or(u32::MAX), ..*segment })
    })
}

/// How much of a path's start a cache has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Found {
    pub tokens: u64,
    /// The same with what the slower tier has.
    pub in_any_tier: u64,
    /// The tokens that have entered the cache since the longest unused of those was last held.
    pub distance: u64,
}

#[derive(Clone, Copy)]
struct Release {
    number: u64,
    tokens: u32,
    /// All that had ever entered the cache by then.
    written: u64,
}

#[derive(Default)]
struct Strand {
    resident: u32,
    /// The lengths that running requests hold, in rising order.
    holds: Vec<u32>,
    /// The oldest first. Each is shorter than the one before it.
    releases: Vec<Release>,
    /// In a radix tree, the lengths at which its nodes end, in rising order.
    node_ends: Vec<u32>,
}

impl Strand {
    fn held(&self) -> u32 {
        self.holds.last().copied().unwrap_or(0)
    }

    /// Drops at least `tokens` from its end, as far as `stays` allows. Gives how many went.
    fn shorten(&mut self, tokens: u64, stays: u32) -> u64 {
        let mut left = u64::from(self.resident).saturating_sub(tokens) as u32;
        if !self.node_ends.is_empty() {
            left = self.node_ends.iter().copied().rfind(|end| *end <= left).unwrap_or(0);
        }
        left = left.max(stays).min(self.resident);
        self.node_ends.truncate(self.node_ends.partition_point(|end| *end <= left));
        u64::from(std::mem::replace(&mut self.resident, left) - left)
    }
}

pub struct Cache {
    size: u64,
    block: u64,
    /// The tokens of all strands, and those of them that are held.
    resident: u64,
    held: u64,
    /// Held outside any strand: answers under way, and the block that each request is filling.
    loose: u64,
    open_blocks: u64,
    written: u64,
    strands: HashMap<u64, Strand>,
    /// Strands and the numbers of their releases, the oldest first.
    order: VecDeque<(u64, u64)>,
    releases: u64,
    slower: Option<Box<Cache>>,
}

impl Default for Cache {
    /// Without a limit or blocks.
    fn default() -> Self {
        Self::new(None, None, 1)
    }
}

impl Cache {
    pub fn new(size: Option<u64>, slower_tier: Option<u64>, block_tokens: u32) -> Self {
        Self {
            size: size.unwrap_or(u64::MAX),
            block: block_tokens.max(1).into(),
            resident: 0,
            held: 0,
            loose: 0,
            open_blocks: 0,
            written: 0,
            strands: HashMap::default(),
            order: VecDeque::new(),
            releases: 0,
            slower: slower_tier.map(|size| Box::new(Self::new(Some(size), None, block_tokens))),
        }
    }

    pub fn held(&self) -> u64 {
        self.held + self.outside_strands()
    }

    fn outside_strands(&self) -> u64 {
        self.loose + self.open_blocks * (self.block - 1)
    }

    pub fn held_share(&self) -> f64 {
        self.held() as f64 / self.size as f64
    }

    pub fn free(&self) -> u64 {
        self.size.saturating_sub(self.held())
    }

    pub fn find(&self, path: &[Segment]) -> Found {
        let mut found = Found::default();
        for segment in in_whole_blocks(path, self.block).filter(|segment| segment.tokens > 0) {
            let Some(strand) = self.strands.get(&segment.strand) else { break };
            let tokens = strand.resident.min(segment.tokens);
            found.tokens += u64::from(tokens);
            if tokens > strand.held()
                && let Some(release) = strand.releases.iter().rfind(|release| release.tokens >= tokens)
            {
                found.distance = found.distance.max(self.written - release.written);
            }
            if tokens < segment.tokens {
                break;
            }
        }
        let slower = self.slower.as_ref().map_or(0, |slower| slower.find(path).tokens);
        Found { in_any_tier: found.tokens.max(slower), ..found }
    }

    /// What holding the path would add to `held`.
    pub fn room_for(&self, path: &[Segment]) -> u64 {
        let held = |segment: &Segment| self.strands.get(&segment.strand).map_or(0, Strand::held);
        let new = |segment: Segment| u64::from(segment.tokens.saturating_sub(held(&segment)));
        in_whole_blocks(path, self.block).map(new).sum::<u64>() + self.block - 1
    }

    pub fn hold(&mut self, path: &[Segment]) {
        self.open_blocks += 1;
        self.hold_strands(in_whole_blocks(path, self.block));
    }

    pub fn release(&mut self, path: &[Segment]) {
        self.open_blocks = self.open_blocks.saturating_sub(1);
        self.release_strands(&in_whole_blocks(path, self.block).collect::<Vec<_>>());
    }

    /// Releases a path and leaves its `answer` in the cache: on that strand, or else at the end of the path's last.
    pub fn release_with(&mut self, path: &[Segment], answer: u32, apart: Option<u64>) {
        let Some(last) = path.last() else { return };
        let answer = Segment { strand: apart.unwrap_or(last.strand), tokens: answer };
        let mut blocks: Vec<Segment> = in_whole_blocks(&[path, &[answer]].concat(), self.block).collect();
        if apart.is_none() {
            blocks[path.len()].tokens =
                blocks[path.len()].tokens.saturating_add(blocks[path.len() - 1].tokens);
        }
        self.open_blocks = self.open_blocks.saturating_sub(1);
        let (prompt, after) = blocks.split_at(path.len());
        self.hold_strands(after.iter().copied());
        self.release_strands(after);
        self.release_strands(prompt);
    }

    fn hold_strands(&mut self, path: impl Iterator<Item = Segment>) {
        let drops_nodes = self.block == 1 && self.size < u64::MAX;
        for segment in path {
            let strand = self.strands.entry(segment.strand).or_default();
            if drops_nodes && let Err(place) = strand.node_ends.binary_search(&segment.tokens) {
                strand.node_ends.insert(place, segment.tokens);
            }
            let new = u64::from(segment.tokens.saturating_sub(strand.resident));
            self.held += u64::from(segment.tokens.saturating_sub(strand.held()));
            (self.resident, self.written) = (self.resident + new, self.written + new);
            strand.resident = strand.resident.max(segment.tokens);
            strand.holds.insert(strand.holds.partition_point(|held| *held <= segment.tokens), segment.tokens);
        }
        self.evict();
    }

    fn release_strands(&mut self, path: &[Segment]) {
        for segment in path.iter().rev() {
            let Some(strand) = self.strands.get_mut(&segment.strand) else { continue };
            let before = strand.held();
            if let Some(place) = strand.holds.iter().rposition(|held| *held == segment.tokens) {
                strand.holds.remove(place);
            }
            self.held -= u64::from(before - strand.held());
            self.releases += 1;
            strand.releases.truncate(strand.releases.partition_point(|older| older.tokens > segment.tokens));
            strand.releases.push(Release {
                number: self.releases,
                tokens: segment.tokens,
                written: self.written,
            });
            self.order.push_back((segment.strand, self.releases));
        }
        if let Some(slower) = &mut self.slower {
            slower.hold_strands(path.iter().copied());
            slower.release_strands(path);
        }
        self.evict();
    }

    pub fn set_loose(&mut self, tokens: u64) {
        self.loose = tokens;
        self.evict();
    }

    fn evict(&mut self) {
        while let Some(&(id, number)) = self.order.front() {
            let over = (self.resident + self.outside_strands()).saturating_sub(self.size);
            let needed = if self.order.len() > MOST_RELEASES { u64::MAX } else { over };
            if needed == 0 {
                return;
            }
            let is_current =
                |strand: &&mut Strand| strand.releases.first().is_some_and(|it| it.number == number);
            if let Some(strand) = self.strands.get_mut(&id).filter(is_current) {
                let stays = strand.held().max(strand.releases.get(1).map_or(0, |later| later.tokens));
                self.resident -= strand.shorten(needed, stays);
                if strand.resident > stays {
                    return;
                }
                strand.releases.remove(0);
                if strand.releases.is_empty() && strand.holds.is_empty() {
                    self.strands.remove(&id);
                }
            }
            self.order.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn path(segments: &[(u64, u32)]) -> Vec<Segment> {
        segments.iter().map(|&(strand, tokens)| Segment { strand, tokens }).collect()
    }

    fn serve(cache: &mut Cache, path: &[Segment]) -> Found {
        let found = cache.find(path);
        cache.hold(path);
        cache.release(path);
        found
    }

    #[test]
    fn a_shared_prefix_is_held_once() {
        let mut cache = Cache::new(Some(1000), None, 1);
        cache.hold(&path(&[(1, 300), (2, 50)]));
        assert_eq!(cache.room_for(&path(&[(1, 300), (3, 70)])), 70);
        cache.hold(&path(&[(1, 300), (3, 70)]));
        cache.release(&path(&[(1, 300), (2, 50)]));
        assert_eq!(cache.held(), 370);
    }

    #[test]
    fn the_slower_tier_has_what_the_first_has_evicted() {
        let mut cache = Cache::new(Some(151), Some(1000), 2);
        serve(&mut cache, &path(&[(1, 100)]));
        serve(&mut cache, &path(&[(2, 100)]));
        let found = cache.find(&path(&[(1, 100)]));
        assert_eq!((found.tokens, found.in_any_tier), (50, 100));
    }

    #[test]
    fn each_session_has_its_own_copy_of_the_block_in_which_a_prefix_ends() {
        let mut cache = Cache::new(None, None, 64);
        let [first, second] = [2, 3].map(|session| path(&[(1, 120), (session, 100)]));
        cache.hold(&first);
        assert_eq!((cache.find(&second).tokens, cache.room_for(&second)), (64, 128 + 63));
        cache.release_with(&first, 40, None);
        assert_eq!((cache.held(), cache.find(&path(&[(1, 120), (2, 500)])).tokens), (0, 256));
    }

    #[test]
    fn a_radix_tree_drops_a_whole_turn_to_make_a_little_room() {
        let mut cache = Cache::new(Some(200), None, 1);
        for (session, tokens) in [(1, 100), (1, 160), (2, 50)] {
            serve(&mut cache, &path(&[(session, tokens)]));
        }
        assert_eq!(cache.find(&path(&[(1, 160)])).tokens, 100);
    }

    proptest! {
        #[test]
        fn strands_give_the_hits_of_single_blocks_in_a_plain_list(
            size in 12_usize..60,
            prompts in prop::collection::vec((0_u64..3, 0_u64..4, 0_u32..8), 1..60),
        ) {
            let (mut cache, mut oldest_first) = (Cache::new(Some(2 * size as u64 + 1), None, 2), Vec::new());
            for (group, session, own) in prompts {
                let path = path(&[(group, 8), (10 + group * 4 + session, 2 * own)]);
                let blocks: Vec<_> = path.iter().flat_map(|it| (0..it.tokens / 2).map(|place| (it.strand, place))).collect();
                let hits = blocks.iter().take_while(|block| oldest_first.contains(*block)).count();
                prop_assert_eq!(serve(&mut cache, &path).tokens, 2 * hits as u64);
                oldest_first.retain(|block| !blocks.contains(block));
                oldest_first.extend(blocks.iter().rev());
                oldest_first.drain(..oldest_first.len().saturating_sub(size));
            }
        }
    }
}
