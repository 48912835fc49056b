//! Which slot holds which tokens in which pages of the pool.
//!
//! A full page never changes again, so slots whose tokens start alike share the pages of that prefix.

use std::collections::BTreeSet;

use kernels::PAGE_CELLS;

#[derive(Default)]
struct Slot {
    /// The tokens whose keys and values its pages hold.
    tokens: Vec<u32>,
    pages: Vec<u32>,
    /// The most pages that its request can come to hold; zero while it is idle.
    reserved_pages: usize,
    released_at: u64,
}

impl Slot {
    fn is_idle(&self) -> bool {
        self.reserved_pages == 0
    }

    /// How many whole pages of `prompt` it holds. The last token is always computed, for its logits.
    fn matching_pages(&self, prompt: &[u32]) -> usize {
        let reusable = prompt[..prompt.len().saturating_sub(1)].chunks_exact(PAGE_CELLS);
        reusable.zip(self.tokens.chunks_exact(PAGE_CELLS)).take_while(|(ours, theirs)| ours == theirs).count()
    }
}

pub struct Cache {
    slots: Vec<Slot>,
    capacity: usize,
    /// How many slots hold each page, up to the highest page in use.
    ref_counts: Vec<u16>,
    /// The pages in `ref_counts` that nobody holds.
    free_pages: BTreeSet<u32>,
    releases: u64,
}

impl Cache {
    pub fn new(slots: usize, pages: usize) -> Self {
        let slots = (0..slots).map(|_| Slot::default()).collect();
        Self { slots, capacity: pages, ref_counts: Vec::new(), free_pages: BTreeSet::new(), releases: 0 }
    }

    /// Takes a slot for a request that may grow to `most_tokens`, and gives it the longest prefix of `prompt`
    /// that any slot holds. `None` if no slot is idle, or if the running requests could exhaust the pool.
    pub fn claim(&mut self, prompt: &[u32], most_tokens: usize) -> Option<usize> {
        let (needed, oldest) = (most_tokens.div_ceil(PAGE_CELLS), self.oldest_idle(|_| true)?);
        if self.slots.iter().map(|slot| slot.reserved_pages).sum::<usize>() + needed > self.capacity {
            return None;
        }
        let matches = self
            .slots
            .iter()
            .enumerate()
            .map(|(index, slot)| (slot.matching_pages(prompt), slot.is_idle(), index));
        let (shared, is_idle, source) = matches.max()?;
        // A request that continues most of an idle slot takes it over; any other leaves it for the next turn.
        let index = if is_idle && 2 * shared > self.slots[source].pages.len() { source } else { oldest };
        let pages = self.slots[source].pages[..shared].to_vec();
        pages.iter().for_each(|&page| self.ref_counts[page as usize] += 1);
        self.empty(index);
        let slot = &mut self.slots[index];
        slot.tokens.extend_from_slice(&prompt[..shared * PAGE_CELLS]);
        (slot.pages, slot.reserved_pages) = (pages, needed);
        Some(index)
    }

    /// Makes a slot idle. It keeps its cells until they are needed.
    pub fn release(&mut self, index: usize) {
        self.releases += 1;
        (self.slots[index].reserved_pages, self.slots[index].released_at) = (0, self.releases);
    }

    /// Gives cells to tokens that the next step computes, always in the lowest free pages.
    pub fn append(&mut self, index: usize, tokens: &[u32]) {
        self.slots[index].tokens.extend_from_slice(tokens);
        while self.slots[index].pages.len() * PAGE_CELLS < self.slots[index].tokens.len() {
            // The reservations fit the pool, so a full pool has a page that only idle slots hold.
            while self.pages_in_use() == self.capacity
                && let Some(oldest) = self.oldest_idle(|slot| !slot.pages.is_empty())
            {
                self.empty(oldest);
            }
            let page = self.free_pages.pop_first().unwrap_or(self.ref_counts.len() as u32);
            self.ref_counts.resize(self.ref_counts.len().max(page as usize + 1), 0);
            self.ref_counts[page as usize] = 1;
            self.slots[index].pages.push(page);
        }
    }

    pub fn token_count(&self, index: usize) -> usize {
        self.slots[index].tokens.len()
    }

    pub fn pages(&self, index: usize) -> &[u32] {
        &self.slots[index].pages
    }

    /// Every page up to the highest in use that is not this slot's.
    pub fn foreign_pages(&self, index: usize) -> impl Iterator<Item = u32> {
        let mut own = self.slots[index].pages.clone();
        own.sort_unstable();
        let mut own = own.into_iter().peekable();
        (0..self.ref_counts.len() as u32).filter(move |page| own.next_if_eq(page).is_none())
    }

    /// The share of the pool that running requests hold, counting a shared page for each of them.
    pub fn usage(&self) -> f64 {
        let running = self.slots.iter().filter(|slot| !slot.is_idle());
        running.map(|slot| slot.pages.len()).sum::<usize>() as f64 / self.capacity as f64
    }

    fn pages_in_use(&self) -> usize {
        self.ref_counts.len() - self.free_pages.len()
    }

    fn oldest_idle(&self, is_wanted: impl Fn(&Slot) -> bool) -> Option<usize> {
        let idle = self.slots.iter().enumerate().filter(|(_, slot)| slot.is_idle() && is_wanted(slot));
        idle.min_by_key(|(_, slot)| slot.released_at).map(|(index, _)| index)
    }

    fn empty(&mut self, index: usize) {
        self.slots[index].tokens.clear();
        for page in self.slots[index].pages.drain(..) {
            self.ref_counts[page as usize] -= 1;
            if self.ref_counts[page as usize] == 0 {
                self.free_pages.insert(page);
            }
        }
        while self.ref_counts.pop_if(|count| *count == 0).is_some() {
            self.free_pages.pop_last();
        }
    }

    /// Panics unless the counts agree with the slots.
    #[cfg(test)]
    pub fn audit(&self) {
        let mut ref_counts = vec![0; self.ref_counts.len()];
        for slot in &self.slots {
            assert_eq!(slot.pages.len(), slot.tokens.len().div_ceil(PAGE_CELLS));
            assert!(slot.is_idle() || slot.pages.len() <= slot.reserved_pages);
            slot.pages.iter().for_each(|&page| ref_counts[page as usize] += 1);
        }
        assert_eq!(ref_counts, self.ref_counts);
        assert!(ref_counts.len() <= self.capacity && ref_counts.last() != Some(&0));
        assert!(
            self.free_pages
                .iter()
                .copied()
                .eq((0..ref_counts.len() as u32).filter(|&page| ref_counts[page as usize] == 0))
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a prompt to its end. Returns its slot and how many tokens were cached.
    fn serve(cache: &mut Cache, prompt: &[u32]) -> (usize, usize) {
        let slot = cache.claim(prompt, prompt.len()).unwrap();
        let cached = cache.token_count(slot);
        cache.append(slot, &prompt[cached..]);
        cache.audit();
        cache.release(slot);
        (slot, cached)
    }

    #[test]
    fn new_prompts_rotate_through_the_slots_and_the_highest_page_levels_off() {
        let mut cache = Cache::new(3, 100);
        let seen = [0, 1, 2, 3, 4].map(|token| {
            let (slot, _) = serve(&mut cache, &[token; 32]);
            (slot, cache.foreign_pages(slot).count())
        });
        assert_eq!(seen, [(0, 0), (1, 2), (2, 4), (0, 4), (1, 4)]);
    }

    #[test]
    fn a_continuation_takes_its_slot_and_a_short_match_only_shares_pages() {
        let mut cache = Cache::new(3, 100);
        assert_eq!(serve(&mut cache, &[7; 64]), (0, 0));
        assert_eq!(serve(&mut cache, &[7; 64]), (0, 48));
        assert_eq!(serve(&mut cache, &[7; 100]), (0, 64));
        assert_eq!(serve(&mut cache, &[[7; 20], [8; 20]].concat()), (1, 16));
        assert_eq!(cache.pages(1)[0], cache.pages(0)[0]);
    }

    #[test]
    fn a_small_pool_evicts_the_oldest_idle_slot_and_admits_only_what_must_fit() {
        let mut cache = Cache::new(4, 4);
        assert_eq!([1, 2, 3].map(|token| serve(&mut cache, &[token; 32]).0), [0, 1, 2]);
        assert_eq!([0, 1, 2].map(|slot| cache.token_count(slot)), [0, 32, 32]);
        assert!(cache.claim(&[], 48).is_some());
        assert!(cache.claim(&[], 17).is_none());
        assert!(cache.claim(&[], 16).is_some());
    }
}
