//! Which rows of a batch belong to which sequence, and where each sequence's cache lies.

use std::ops::Range;

use crate::Draw;

/// The cache is handed out in pages of this many cells. A cell holds one token's keys and values.
pub const PAGE_CELLS: usize = 16;

/// Consecutive tokens of one request.
#[derive(Debug, Clone)]
pub struct Sequence {
    /// Its rows in the batch.
    pub rows: Range<usize>,
    /// The position of its first row. All earlier positions are in the cache already.
    pub position: usize,
    /// Its part of [`BatchLayout::pages`].
    pub pages: Range<usize>,
}

/// A row after which a token is chosen.
#[derive(Debug, Clone, Copy)]
pub struct Output {
    pub row: usize,
    /// Whether the model's end tokens may be chosen. If not, their logits are minus infinity.
    pub may_end: bool,
    /// Without one, the token is the first with the largest logit.
    pub draw: Option<Draw>,
}

impl Output {
    pub fn greedy(row: usize) -> Self {
        Self { row, may_end: true, draw: None }
    }
}

/// The shape of one step, in flat arrays that a device can upload as they are.
///
/// Position `p` of a sequence lives in cell `p % PAGE_CELLS` of the page at index `p / PAGE_CELLS` of its
/// page list. A token at position `p` sees the first `p + 1` cells of the list; the rest are masked.
#[derive(Debug, Clone, Default)]
pub struct BatchLayout {
    sequences: Vec<Sequence>,
    pages: Vec<u32>,
    positions: Vec<u32>,
    cells: Vec<u32>,
    visits_masked: bool,
}

impl BatchLayout {
    /// Empties the layout. With `visits_masked`, attention must do the arithmetic for every cell of a page
    /// list, masked or not, as a unified cache does. Without it, attention may skip what is masked.
    pub fn reset(&mut self, visits_masked: bool) {
        self.sequences.clear();
        self.pages.clear();
        self.positions.clear();
        self.cells.clear();
        self.visits_masked = visits_masked;
    }

    /// Adds a sequence with one row for each of `positions`.
    pub fn push(&mut self, positions: Range<usize>, pages: impl IntoIterator<Item = u32>) {
        let (first_row, first_page) = (self.rows(), self.pages.len());
        self.pages.extend(pages);
        let pages = &self.pages[first_page..];
        for position in positions.clone() {
            self.positions.push(position as u32);
            self.cells
                .push(pages[position / PAGE_CELLS] * PAGE_CELLS as u32 + (position % PAGE_CELLS) as u32);
        }
        let (rows, pages) = (first_row..self.rows(), first_page..self.pages.len());
        self.sequences.push(Sequence { rows, position: positions.start, pages });
    }

    pub fn rows(&self) -> usize {
        self.positions.len()
    }

    pub fn sequences(&self) -> &[Sequence] {
        &self.sequences
    }

    /// The page lists of all sequences, one after another.
    pub fn pages(&self) -> &[u32] {
        &self.pages
    }

    /// Each row's position in its sequence.
    pub fn positions(&self) -> &[u32] {
        &self.positions
    }

    /// The cell of the pool that each row's keys and values go to.
    pub fn cells(&self) -> &[u32] {
        &self.cells
    }

    pub fn visits_masked(&self) -> bool {
        self.visits_masked
    }
}
