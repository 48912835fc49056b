//! Which slot holds which tokens in which pages of the pool.

use std::hash::{BuildHasher, RandomState};

use kernels::PAGE_CELLS;

use super::pages::PagePool;

/// What becomes of the pages of a request that has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Retention {
    /// They stay in the pool, up to this many in all, as in vLLM.
    InPool(usize),
    /// They stay with the slot and go when it is used again, as in llama.cpp.
    InSlot,
}

#[derive(Default)]
struct Slot {
    /// How many tokens have a cell.
    len: usize,
    pages: Vec<u32>,
    /// One for each full page. They outlast the pages, to tell which request continues this slot.
    hashes: Vec<u64>,
    is_running: bool,
    released_at: u64,
}

pub struct Cache {
    slots: Vec<Slot>,
    pool: PagePool,
    retention: Retention,
    /// Its key is random, so that no client can make two prefixes collide.
    hasher: RandomState,
    releases: u64,
}

impl Cache {
    pub fn new(slots: usize, pages: usize, retention: Retention) -> Self {
        let slots = (0..slots).map(|_| Slot::default()).collect();
        let pool = PagePool::new(pages, if let Retention::InPool(most) = retention { most } else { 0 });
        Self { slots, pool, retention, hasher: RandomState::new(), releases: 0 }
    }

    /// Takes a slot for `tokens`, and with `reuses_prefix` gives it their longest prefix that the pool has. `None`
    /// if no slot is idle, or if the running requests leave too few pages for the rest.
    pub fn claim(&mut self, tokens: &[u32], reuses_prefix: bool) -> Option<usize> {
        let oldest = self.oldest_idle(|_| true)?;
        // The last token is always computed, for its logits.
        let reusable = if reuses_prefix { &tokens[..tokens.len() - 1] } else { &[] };
        let (mut hashes, mut pages) = (Vec::new(), Vec::new());
        for content in reusable.chunks_exact(PAGE_CELLS) {
            let hash = self.hasher.hash_one((hashes.last(), content));
            let Some(page) = self.pool.find(hash) else { break };
            hashes.push(hash);
            pages.push(page);
        }
        let in_use = pages.iter().filter(|&&page| self.pool.is_used(page)).count();
        if tokens.len().div_ceil(PAGE_CELLS) - in_use > self.pool.available() {
            return None;
        }
        // A request that continues most of an idle slot takes it over; any other leaves it for the next turn.
        let is_continued = |slot: &Slot| {
            let most = slot.len.div_ceil(PAGE_CELLS) / 2;
            most < hashes.len() && slot.hashes.get(most) == hashes.get(most)
        };
        let index = self.oldest_idle(is_continued).unwrap_or(oldest);
        pages.iter().for_each(|&page| self.pool.share(page));
        self.empty(index);
        self.slots[index] =
            Slot { len: pages.len() * PAGE_CELLS, pages, hashes, is_running: true, released_at: 0 };
        Some(index)
    }

    /// Makes a slot idle. Its full pages can be found until their room is needed.
    pub fn release(&mut self, index: usize) {
        self.trim(index);
        self.releases += 1;
        let slot = &mut self.slots[index];
        (slot.is_running, slot.released_at) = (false, self.releases);
        slot.pages.iter().for_each(|&page| self.pool.stop_using(page));
        if self.retention != Retention::InSlot {
            self.empty(index);
        }
    }

    /// Gives the slot pages for so many tokens. Returns `false` and changes nothing unless the running requests leave
    /// those, and `spare` more if it needs any.
    #[must_use]
    pub fn reserve(&mut self, index: usize, tokens: usize, spare: usize) -> bool {
        let wanted = tokens.div_ceil(PAGE_CELLS);
        let missing = wanted.saturating_sub(self.slots[index].pages.len());
        if missing > 0 && missing + spare > self.pool.available() {
            return false;
        }
        while self.slots[index].pages.len() < wanted {
            if let Some(page) = self.pool.take() {
                self.slots[index].pages.push(page);
            } else {
                let idle = self.oldest_idle(|slot| !slot.pages.is_empty());
                self.empty(idle.expect("idle slots hold the pages that are available but not free"));
            }
        }
        true
    }

    /// Gives back the pages that were reserved for drafts and not used.
    pub fn trim(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        for page in slot.pages.drain(slot.len.div_ceil(PAGE_CELLS)..).rev() {
            self.pool.stop_using(page);
            self.pool.leave(page);
        }
    }

    /// Gives cells to those of `tokens` that the slot lacks, which the next step computes. Returns `false` and
    /// changes nothing if the running requests leave too few pages.
    #[must_use]
    pub fn grow(&mut self, index: usize, tokens: &[u32]) -> bool {
        if !self.reserve(index, tokens.len(), 0) {
            return false;
        }
        let slot = &mut self.slots[index];
        slot.len = tokens.len();
        for (content, &page) in tokens.chunks_exact(PAGE_CELLS).zip(&slot.pages).skip(slot.hashes.len()) {
            let hash = self.hasher.hash_one((slot.hashes.last(), content));
            slot.hashes.push(hash);
            self.pool.publish(page, hash);
        }
        true
    }

    pub fn token_count(&self, index: usize) -> usize {
        self.slots[index].len
    }

    pub fn pages(&self, index: usize) -> &[u32] {
        &self.slots[index].pages
    }

    /// Every page up to the highest in use that is not this slot's.
    pub fn foreign_pages(&self, index: usize) -> impl Iterator<Item = u32> {
        let mut own = self.slots[index].pages.clone();
        own.sort_unstable();
        let mut own = own.into_iter().peekable();
        (0..self.pool.extent()).filter(move |page| own.next_if_eq(page).is_none())
    }

    /// The share of the pool that running requests hold.
    pub fn usage(&self) -> f64 {
        self.pool.usage()
    }

    fn oldest_idle(&self, is_wanted: impl Fn(&Slot) -> bool) -> Option<usize> {
        let idle = self.slots.iter().enumerate().filter(|(_, slot)| !slot.is_running && is_wanted(slot));
        idle.min_by_key(|(_, slot)| slot.released_at).map(|(index, _)| index)
    }

    /// From the end, so that a prefix outlasts the pages that are of no use without it.
    fn empty(&mut self, index: usize) {
        self.slots[index].pages.drain(..).rev().for_each(|page| self.pool.leave(page));
    }

    #[cfg(test)]
    pub fn holds_spare_pages(&self) -> bool {
        self.slots.iter().any(|slot| slot.pages.len() > slot.len.div_ceil(PAGE_CELLS))
    }

    /// Panics unless the pool agrees with the slots.
    #[cfg(test)]
    pub fn audit(&self) {
        for slot in self.slots.iter().filter(|slot| slot.is_running) {
            assert!(slot.pages.len() >= slot.len.div_ceil(PAGE_CELLS));
            assert_eq!(slot.hashes.len(), slot.len / PAGE_CELLS);
        }
        self.pool
            .audit(self.slots.iter().flat_map(|slot| slot.pages.iter().map(|&page| (page, slot.is_running))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: Retention = Retention::InPool(usize::MAX);

    /// Returns the prompt's slot and how many tokens were cached.
    fn start(cache: &mut Cache, prompt: &[u32]) -> (usize, usize) {
        let slot = cache.claim(prompt, true).unwrap();
        let cached = cache.token_count(slot);
        assert!(cache.grow(slot, prompt));
        cache.audit();
        (slot, cached)
    }

    fn serve(cache: &mut Cache, prompt: &[u32]) -> (usize, usize) {
        let (slot, cached) = start(cache, prompt);
        cache.release(slot);
        cache.audit();
        (slot, cached)
    }

    #[test]
    fn new_prompts_rotate_through_the_slots_and_the_highest_page_levels_off() {
        let mut cache = Cache::new(3, 100, Retention::InSlot);
        let seen = [0, 1, 2, 3, 4].map(|token| {
            let (slot, _) = serve(&mut cache, &[token; 32]);
            (slot, cache.foreign_pages(slot).count())
        });
        assert_eq!(seen, [(0, 0), (1, 2), (2, 4), (0, 4), (1, 4)]);
    }

    #[test]
    fn a_continuation_takes_its_slot_and_a_short_match_only_shares_pages() {
        for retention in [Retention::InSlot, ALL] {
            let mut cache = Cache::new(3, 100, retention);
            assert_eq!(serve(&mut cache, &[7; 64]), (0, 0));
            assert_eq!(serve(&mut cache, &[7; 64]), (0, 48));
            assert_eq!(serve(&mut cache, &[7; 100]), (0, 64));
            assert_eq!(serve(&mut cache, &[[7; 20], [8; 20]].concat()), (1, 16));
        }
    }

    #[test]
    fn a_prefix_outlasts_its_slot_and_equal_pages_after_other_tokens_do_not_match() {
        let mut cache = Cache::new(1, 100, ALL);
        assert_eq!([1, 2, 3, 1].map(|token| serve(&mut cache, &[token; 40]).1), [0, 0, 0, 32]);
        assert_eq!(serve(&mut cache, &[&[2; 16][..], &[1; 30]].concat()).1, 16);
    }

    #[test]
    fn the_oldest_prefix_goes_first_and_from_its_end() {
        for (pages, retention) in [(7, ALL), (100, Retention::InPool(6))] {
            let mut cache = Cache::new(4, pages, retention);
            serve(&mut cache, &[1; 49]);
            serve(&mut cache, &[2; 49]);
            serve(&mut cache, &[3; 17]);
            assert_eq!([2, 1].map(|token| serve(&mut cache, &[token; 49]).1), [48, 32]);
        }
    }

    #[test]
    fn only_what_running_requests_hold_counts_against_the_pool_and_a_shared_page_once() {
        for retention in [Retention::InSlot, ALL] {
            let mut cache = Cache::new(4, 4, retention);
            serve(&mut cache, &[9; 64]);
            let (first, _) = start(&mut cache, &[1; 40]);
            assert!(cache.claim(&[2; 17], true).is_none() && cache.claim(&[1; 40], false).is_none());
            assert_eq!((start(&mut cache, &[1; 40]).1, cache.usage()), (32, 1.0));
            assert!(cache.grow(first, &[1; 48]) && !cache.grow(first, &[1; 49]));
            cache.audit();
        }
    }
}
