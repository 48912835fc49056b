//! Launches the attention kernels, and holds their cache.

pub(crate) mod check;

use crate::cuda::batch::{Batch, Part};
use crate::cuda::error::Result;
use crate::cuda::gpu::{Buffer, Gpu, Half};
use crate::cuda::launch::Grid;
use crate::cuda::tiling::{Kind, Splitting};
use crate::{Heads, PAGE_CELLS};

const BLOCK_THREADS: usize = 128;

/// The keys and values of all sequences on the card, in f16, and attention's working memory.
pub struct GpuCache {
    pub(crate) layers: Vec<Buffer<Half>>,
    heads: Heads,
    pages: usize,
    splitting: Splitting,
    /// The kernels' `Partial` for each query of as many blocks as `splitting` wants.
    partials: Buffer<f32>,
}

impl GpuCache {
    pub(crate) fn suits(&self, gpu: &Gpu, batch: &Batch) -> bool {
        self.heads.size == gpu.head_size
            && (self.heads, self.splitting) == (batch.heads, batch.splitting)
            && batch.pool_pages <= self.pages
    }
}

impl Gpu {
    pub fn cache(&self, layers: usize, heads: Heads, pages: usize) -> Result<GpuCache> {
        self.cache_split_by(Splitting::for_card(self.multiprocessors), layers, heads, pages)
    }

    fn cache_split_by(
        &self,
        splitting: Splitting,
        layers: usize,
        heads: Heads,
        pages: usize,
    ) -> Result<GpuCache> {
        assert!(pages > 0 && heads.query.is_multiple_of(heads.key_value));
        let queries = |kind: Kind| kind.wanted_blocks(splitting) * kind.tile_queries();
        let partials = self.buffer(queries(Kind::Decoding).max(queries(Kind::Prompt)) * (heads.size + 4))?;
        // Zeroed, since masked cells are read before anything is written to them, and must be finite.
        let layers = (0..layers).map(|_| self.stream.alloc_zeros(pages * PAGE_CELLS * 2 * heads.key_width()));
        Ok(GpuCache {
            layers: layers.collect::<std::result::Result<_, _>>()?,
            heads,
            pages,
            splitting,
            partials,
        })
    }

    /// Writes a row for each row of `queries`, ready for a product. The batch's keys and values must be stored.
    pub fn attention(
        &self,
        batch: &Batch,
        queries: &Buffer<Half>,
        layer: usize,
        cache: &mut GpuCache,
        out: &mut Buffer<Half>,
    ) -> Result<()> {
        let (shape, heads) = (batch.shape(), batch.heads);
        assert!(cache.suits(self, batch) && shape.rows * heads.query_width() <= queries.len().min(out.len()));
        let (group, key_heads, partials) = (heads.query / heads.key_value, heads.key_value, &cache.partials);
        let (pages, positions) = (batch.part(Part::Pages), batch.part(Part::Positions));
        let kinds = [
            (Kind::Decoding, &self.kernels.attend_decoding, shape.decoding, Part::DecodingTiles),
            (Kind::Prompt, &self.kernels.attend_prompt, shape.prompts, Part::PromptTiles),
        ];
        for (kind, kernel, tiling, part) in kinds.into_iter().filter(|(_, _, tiling, _)| tiling.tiles > 0) {
            let (tiles, tasks, stored) = (batch.part(part), tiling.tiles * key_heads, &cache.layers[layer]);
            // SAFETY: both kernels take these arguments; the buffers hold the batch's rows, and the cache its
            // pages. Split tiles make at most the wanted blocks, for which `partials` has room.
            unsafe {
                self.launch(
                    kernel,
                    Grid(tasks, tiling.splits, BLOCK_THREADS),
                    [queries, stored, &tiles, &pages, &positions, &key_heads, &group, partials, out],
                )
            }?;
            if tiling.splits > 1 {
                let tile_queries = kind.tile_queries();
                let used = if kind == Kind::Decoding { tile_queries.min(group) } else { tile_queries };
                // SAFETY: the arguments are those of `merge`, and every partial that it reads was just written.
                unsafe {
                    self.launch(
                        &self.kernels.merge,
                        Grid(tasks, (used * heads.size).div_ceil(4 * BLOCK_THREADS), BLOCK_THREADS),
                        [partials, &tiles, &key_heads, &group, &tile_queries, out],
                    )
                }?;
            }
        }
        Ok(())
    }
}
