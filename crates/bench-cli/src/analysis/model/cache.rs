//! One worker's KV cache: shared prefixes are held once, and what no request holds stays until its room is needed,
//! the least recently used first and from its end back.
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
}

impl Strand {
    fn held(&self) -> u32 {
        self.holds.last().copied().unwrap_or(0)
    }
}

pub struct Cache {
    size: u64,
    /// The tokens of all strands, and those of them that are held.
    resident: u64,
    held: u64,
    /// Held outside any strand: answers under way.
    loose: u64,
    written: u64,
    strands: HashMap<u64, Strand>,
    /// Strands and the numbers of their releases, the oldest first.
    order: VecDeque<(u64, u64)>,
    releases: u64,
    slower: Option<Box<Cache>>,
}

impl Cache {
    pub fn new(size: Option<u64>, slower_tier: Option<u64>) -> Self {
        Self {
            size: size.unwrap_or(u64::MAX),
            resident: 0,
            held: 0,
            loose: 0,
            written: 0,
            strands: HashMap::default(),
            order: VecDeque::new(),
            releases: 0,
            slower: slower_tier.map(|size| Box::new(Self::new(Some(size), None))),
        }
    }

    pub fn held(&self) -> u64 {
        self.held + self.loose
    }

    pub fn held_share(&self) -> f64 {
        self.held() as f64 / self.size as f64
    }

    pub fn free(&self) -> u64 {
        self.size.saturating_sub(self.held())
    }

    pub fn find(&self, path: &[Segment]) -> Found {
        let mut found = Found::default();
        for segment in path.iter().filter(|segment| segment.tokens > 0) {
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
        path.iter().map(|segment| u64::from(segment.tokens.saturating_sub(held(segment)))).sum()
    }

    pub fn hold(&mut self, path: &[Segment]) {
        for segment in path {
            let strand = self.strands.entry(segment.strand).or_default();
            let new = u64::from(segment.tokens.saturating_sub(strand.resident));
            self.held += u64::from(segment.tokens.saturating_sub(strand.held()));
            (self.resident, self.written) = (self.resident + new, self.written + new);
            strand.resident = strand.resident.max(segment.tokens);
            strand.holds.insert(strand.holds.partition_point(|held| *held <= segment.tokens), segment.tokens);
        }
        self.evict();
    }

    pub fn release(&mut self, path: &[Segment]) {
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
            slower.hold(path);
            slower.release(path);
        }
        self.evict();
    }

    /// Releases a path, and leaves `after` in the cache too. That may lengthen the path's last strand.
    pub fn release_with(&mut self, path: &[Segment], after: Segment) {
        self.hold(&[after]);
        self.release(&[after]);
        self.release(path);
    }

    pub fn set_loose(&mut self, tokens: u64) {
        self.loose = tokens;
        self.evict();
    }

    fn evict(&mut self) {
        while let Some(&(id, number)) = self.order.front() {
            let over = (self.resident + self.loose).saturating_sub(self.size);
            let needed = if self.order.len() > MOST_RELEASES { u64::MAX } else { over };
            if needed == 0 {
                return;
            }
            let is_current =
                |strand: &&mut Strand| strand.releases.first().is_some_and(|it| it.number == number);
            if let Some(strand) = self.strands.get_mut(&id).filter(is_current) {
                let stays = strand.held().max(strand.releases.get(1).map_or(0, |later| later.tokens));
                let gone = u64::from(strand.resident.saturating_sub(stays)).min(needed);
                (strand.resident, self.resident) = (strand.resident - gone as u32, self.resident - gone);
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
        let mut cache = Cache::new(Some(1000), None);
        cache.hold(&path(&[(1, 300), (2, 50)]));
        assert_eq!(cache.room_for(&path(&[(1, 300), (3, 70)])), 70);
        cache.hold(&path(&[(1, 300), (3, 70)]));
        cache.release(&path(&[(1, 300), (2, 50)]));
        assert_eq!(cache.held(), 370);
    }

    #[test]
    fn the_slower_tier_has_what_the_first_has_evicted() {
        let mut cache = Cache::new(Some(150), Some(1000));
        serve(&mut cache, &path(&[(1, 100)]));
        serve(&mut cache, &path(&[(2, 100)]));
        let found = cache.find(&path(&[(1, 100)]));
        assert_eq!((found.tokens, found.in_any_tier), (50, 100));
    }

    proptest! {
        #[test]
        fn strands_give_the_hits_of_single_blocks_in_a_plain_list(
            size in 12_usize..60,
            prompts in prop::collection::vec((0_u64..3, 0_u64..4, 0_u32..8), 1..60),
        ) {
            let (mut cache, mut oldest_first) = (Cache::new(Some(size as u64), None), Vec::new());
            for (group, session, own) in prompts {
                let path = path(&[(group, 4), (10 + group * 4 + session, own)]);
                let blocks: Vec<_> = path.iter().flat_map(|it| (0..it.tokens).map(|place| (it.strand, place))).collect();
                let hits = blocks.iter().take_while(|block| oldest_first.contains(*block)).count();
                prop_assert_eq!(serve(&mut cache, &path).tokens, hits as u64);
                oldest_first.retain(|block| !blocks.contains(block));
                oldest_first.extend(blocks.iter().rev());
                oldest_first.drain(..oldest_first.len().saturating_sub(size));
            }
        }
    }
}
