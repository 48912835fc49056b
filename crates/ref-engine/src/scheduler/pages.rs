//! The pool of cache pages: who holds each, and which prefix each full one ends.
//!
//! A full page never changes again. It is found by a hash of its tokens and of all tokens before them, also after
//! its last holder has left, until its room is needed.

use std::collections::{BTreeMap, BTreeSet, HashMap};

#[derive(Default, Clone, Copy)]
struct Page {
    /// Slots that hold it, idle or not.
    holders: u16,
    /// Those of them that are running.
    users: u16,
    hash: Option<u64>,
    left_at: u64,
}

pub struct PagePool {
    capacity: usize,
    most_unheld: usize,
    /// Up to the highest page that has content.
    pages: Vec<Page>,
    empty: BTreeSet<u32>,
    /// The full pages that nobody holds, by when they were left.
    unheld: BTreeMap<u64, u32>,
    by_hash: HashMap<u64, u32>,
    used: usize,
    clock: u64,
}

impl PagePool {
    /// Keeps the content of up to `most_unheld` pages that nobody holds.
    pub fn new(capacity: usize, most_unheld: usize) -> Self {
        let (pages, empty, unheld, by_hash) = Default::default();
        Self { capacity, most_unheld, pages, empty, unheld, by_hash, used: 0, clock: 0 }
    }

    /// How many pages no running request uses.
    pub fn available(&self) -> usize {
        self.capacity - self.used
    }

    pub fn usage(&self) -> f64 {
        self.used as f64 / self.capacity as f64
    }

    /// One past the highest page that has content.
    pub fn extent(&self) -> u32 {
        self.pages.len() as u32
    }

    pub fn find(&self, hash: u64) -> Option<u32> {
        self.by_hash.get(&hash).copied()
    }

    pub fn is_used(&self, page: u32) -> bool {
        self.pages[page as usize].users > 0
    }

    /// The lowest empty page, or else the one that was left first. `None` if all are held.
    pub fn take(&mut self) -> Option<u32> {
        if self.empty.is_empty() && self.pages.len() == self.capacity {
            self.forget(*self.unheld.first_key_value()?.1);
        }
        let page = self.empty.pop_first().unwrap_or_else(|| {
            self.pages.push(Page::default());
            self.extent() - 1
        });
        self.share(page);
        Some(page)
    }

    /// Adds a running holder.
    pub fn share(&mut self, page: u32) {
        let state = &mut self.pages[page as usize];
        if state.holders == 0 && state.hash.is_some() {
            self.unheld.remove(&state.left_at);
        }
        self.used += usize::from(state.users == 0);
        (state.holders, state.users) = (state.holders + 1, state.users + 1);
    }

    /// Names a page that has become full. Of two equal pages the newer is found, since it will last longer.
    pub fn publish(&mut self, page: u32, hash: u64) {
        if let Some(older) = self.find(hash) {
            self.forget(older);
        }
        self.pages[page as usize].hash = Some(hash);
        self.by_hash.insert(hash, page);
    }

    /// One of its holders stops running.
    pub fn stop_using(&mut self, page: u32) {
        self.pages[page as usize].users -= 1;
        self.used -= usize::from(!self.is_used(page));
    }

    /// One of its idle holders lets go.
    pub fn leave(&mut self, page: u32) {
        self.clock += 1;
        let state = &mut self.pages[page as usize];
        (state.holders, state.left_at) = (state.holders - 1, self.clock);
        match (state.holders, state.hash) {
            (1.., _) => {}
            (0, None) => self.forget(page),
            (0, Some(_)) => {
                self.unheld.insert(self.clock, page);
                if self.unheld.len() > self.most_unheld
                    && let Some((_, oldest)) = self.unheld.pop_first()
                {
                    self.forget(oldest);
                }
            }
        }
    }

    /// The page is no longer found, and is empty unless it is held.
    fn forget(&mut self, page: u32) {
        let state = &mut self.pages[page as usize];
        if let Some(hash) = state.hash.take() {
            self.by_hash.remove(&hash);
        }
        if state.holders == 0 {
            self.unheld.remove(&state.left_at);
            self.empty.insert(page);
            while self.empty.last().is_some_and(|&last| last + 1 == self.extent()) {
                self.empty.pop_last();
                self.pages.pop();
            }
        }
    }

    /// Panics unless the pool agrees with these holdings, each a page and whether its holder runs.
    #[cfg(test)]
    pub fn audit(&self, holdings: impl Iterator<Item = (u32, bool)>) {
        let mut counts = vec![(0, 0); self.pages.len()];
        for (page, runs) in holdings {
            counts[page as usize].0 += 1;
            counts[page as usize].1 += u16::from(runs);
        }
        for ((page, state), counts) in (0..).zip(&self.pages).zip(&counts) {
            assert_eq!((state.holders, state.users), *counts);
            assert!(state.hash.is_none_or(|hash| self.find(hash) == Some(page)));
            let is_unheld = self.unheld.get(&state.left_at) == Some(&page);
            assert_eq!(is_unheld, state.holders == 0 && state.hash.is_some());
            assert_eq!(self.empty.contains(&page), state.holders == 0 && state.hash.is_none());
        }
        assert_eq!(self.used, counts.iter().filter(|(_, users)| *users > 0).count());
        assert_eq!(self.by_hash.len(), self.pages.iter().filter(|state| state.hash.is_some()).count());
        assert!(self.pages.len() <= self.capacity && self.unheld.len() <= self.most_unheld);
    }
}
