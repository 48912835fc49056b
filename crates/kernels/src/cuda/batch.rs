//! A step's tokens and layout on the card, sent in one copy.

use cudarc::driver::CudaView;

use super::{Buffer, Gpu, Result, word};
use crate::attention::cuda::{TILE_WORDS, push_tiles};
use crate::{BatchLayout, Heads};

/// Everything about a batch that launches depend on. Batches of one shape can share a [`super::Graph`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct BatchShape {
    pub rows: usize,
    pub outputs: usize,
    pub(crate) tiles: usize,
    /// Rises whenever the batch moves to a larger buffer.
    pub generation: u32,
}

/// The arrays in the buffer, in order. Only the last one's length is no part of the shape.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Tokens,
    Positions,
    Cells,
    OutputRows,
    MayEnd,
    Tiles,
    Pages,
}

/// Holds only indices within the bounds that it was made with, so that kernels need not check them.
pub struct Batch {
    pub(crate) heads: Heads,
    pub(crate) vocabulary: usize,
    pub(crate) pool_pages: usize,
    shape: BatchShape,
    staged: Vec<u32>,
    words: Buffer<u32>,
}

impl Batch {
    pub fn shape(&self) -> BatchShape {
        self.shape
    }

    pub(crate) fn part(&self, part: Part) -> CudaView<'_, u32> {
        let BatchShape { rows, outputs, tiles, .. } = self.shape;
        let lengths = [rows, rows, rows, outputs, outputs, tiles * TILE_WORDS];
        self.words.slice(lengths[..part as usize].iter().sum::<usize>()..)
    }
}

impl Gpu {
    /// An empty batch for a model with these heads and this vocabulary, and a cache of `pool_pages`.
    pub fn batch(&self, heads: Heads, vocabulary: usize, pool_pages: usize) -> Result<Batch> {
        let (shape, staged, words) = (BatchShape::default(), Vec::new(), self.buffer(0)?);
        Ok(Batch { heads, vocabulary, pool_pages, shape, staged, words })
    }

    /// Sends a step of at least one row. Each output is a row, and whether it may choose an end token.
    pub fn fill(
        &self,
        batch: &mut Batch,
        tokens: &[u32],
        layout: &BatchLayout,
        outputs: impl ExactSizeIterator<Item = (usize, bool)> + Clone,
    ) -> Result<()> {
        let all_below = |indices: &[u32], bound: usize| indices.iter().all(|&index| (index as usize) < bound);
        let rows = layout.rows();
        assert!(rows > 0 && tokens.len() == rows && outputs.clone().all(|(row, _)| row < rows));
        assert!(all_below(tokens, batch.vocabulary) && all_below(layout.pages(), batch.pool_pages));

        let staged = &mut batch.staged;
        staged.clear();
        staged.extend(tokens.iter().chain(layout.positions()).chain(layout.cells()));
        staged.extend(outputs.clone().map(|(row, _)| word(row)));
        staged.extend(outputs.clone().map(|(_, may_end)| u32::from(may_end)));
        let tiles = push_tiles(layout, batch.heads, staged);
        staged.extend_from_slice(layout.pages());

        // Until the copy has started, the shape must not promise anything.
        let generation = batch.shape.generation + u32::from(staged.len() > batch.words.len());
        batch.shape = BatchShape { generation, ..BatchShape::default() };
        if staged.len() > batch.words.len() {
            batch.words = self.buffer(staged.len() * 4)?;
        }
        self.stream.memcpy_htod(&staged[..], &mut batch.words)?;
        batch.shape = BatchShape { rows, outputs: outputs.len(), tiles, generation };
        Ok(())
    }
}
