//! A step's tokens and layout on the card, sent in one copy.

use cudarc::driver::CudaView;

use super::error::Result;
use super::gpu::{Buffer, Gpu};
use super::launch::word;
use super::tiling::{Kind, Splitting, TILE_WORDS, Tiling, push_tiles};
use crate::{BatchLayout, Draw, Heads, Output};

const DRAW_WORDS: usize = 4;

/// The `Draw` of `sample.cu`.
fn draw_words(draw: Option<Draw>) -> [u32; DRAW_WORDS] {
    let values = |draw: Draw| [draw.temperature.recip(), draw.top_k as f32, draw.top_p, draw.share];
    draw.map(values).unwrap_or_default().map(f32::to_bits)
}

/// Everything about a batch that launches depend on. Batches of one shape can share a [`super::Graph`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct BatchShape {
    pub rows: usize,
    pub outputs: usize,
    pub(crate) decoding: Tiling,
    pub(crate) prompts: Tiling,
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
    Draws,
    DecodingTiles,
    PromptTiles,
    Pages,
}

/// Holds only indices within the bounds that it was made with, so that kernels need not check them.
pub struct Batch {
    pub(crate) heads: Heads,
    pub(crate) vocabulary: usize,
    pub(crate) pool_pages: usize,
    pub(crate) splitting: Splitting,
    shape: BatchShape,
    staged: Vec<u32>,
    words: Buffer<u32>,
}

impl Batch {
    pub fn shape(&self) -> BatchShape {
        self.shape
    }

    pub(crate) fn part(&self, part: Part) -> CudaView<'_, u32> {
        let BatchShape { rows, outputs, decoding, prompts, .. } = self.shape;
        let lengths = [
            rows,
            rows,
            rows,
            outputs,
            outputs,
            outputs * DRAW_WORDS,
            decoding.tiles * TILE_WORDS,
            prompts.tiles * TILE_WORDS,
        ];
        self.words.slice(lengths[..part as usize].iter().sum::<usize>()..)
    }
}

impl Gpu {
    /// An empty batch for a model with these heads and this vocabulary, and a cache of `pool_pages`.
    pub fn batch(&self, heads: Heads, vocabulary: usize, pool_pages: usize) -> Result<Batch> {
        let (shape, staged, words) = (BatchShape::default(), Vec::new(), self.buffer(0)?);
        Ok(Batch {
            heads,
            vocabulary,
            pool_pages,
            splitting: Splitting::for_card(self.multiprocessors),
            shape,
            staged,
            words,
        })
    }

    /// Makes room for steps of this many words in all, so that they keep the batch's generation.
    pub fn reserve(&self, batch: &mut Batch, words: usize) -> Result<()> {
        batch.shape = BatchShape { generation: batch.shape.generation + 1, ..BatchShape::default() };
        batch.words = self.buffer(words)?;
        Ok(())
    }

    /// Sends a step of at least one row.
    pub fn fill(
        &self,
        batch: &mut Batch,
        tokens: &[u32],
        layout: &BatchLayout,
        outputs: &[Output],
    ) -> Result<()> {
        let all_below = |indices: &[u32], bound: usize| indices.iter().all(|&index| (index as usize) < bound);
        let rows = layout.rows();
        assert!(rows > 0 && tokens.len() == rows && outputs.iter().all(|output| output.row < rows));
        assert!(all_below(tokens, batch.vocabulary) && all_below(layout.pages(), batch.pool_pages));

        let staged = &mut batch.staged;
        staged.clear();
        staged.extend(tokens.iter().chain(layout.positions()).chain(layout.cells()));
        staged.extend(outputs.iter().map(|output| word(output.row)));
        staged.extend(outputs.iter().map(|output| u32::from(output.may_end)));
        staged.extend(outputs.iter().flat_map(|output| draw_words(output.draw)));
        let [decoding, prompts] = [Kind::Decoding, Kind::Prompt]
            .map(|kind| push_tiles(kind, layout, batch.heads, batch.splitting, staged));
        staged.extend_from_slice(layout.pages());

        let words = staged.len();
        if words > batch.words.len() {
            self.reserve(batch, 4 * words)?;
        }
        // Until the copy has started, the shape must not promise anything.
        let generation = batch.shape.generation;
        batch.shape = BatchShape { generation, ..BatchShape::default() };
        self.stream.memcpy_htod(&batch.staged[..], &mut batch.words)?;
        batch.shape = BatchShape { rows, outputs: outputs.len(), decoding, prompts, generation };
        Ok(())
    }
}
