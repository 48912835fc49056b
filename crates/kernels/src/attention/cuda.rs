//! Launches and checks `attention.cu`, and holds its cache.

use cudarc::driver::PushKernelArg;

use crate::cuda::check::{HALF_TOLERANCE, compare, reference_cpu, seeded};
use crate::cuda::{Batch, Buffer, Gpu, GpuHeadTransform, Half, Part, Result, WARP, grid, word};
use crate::{BatchLayout, HeadTransform, Heads, KvCache, PAGE_CELLS, Rotations};

/// The size of the kernel's `Tile`.
pub(crate) const TILE_WORDS: usize = 4;
const TILE_QUERIES: usize = 16;
const WARPS_PER_BLOCK: usize = 4;
/// Enough loads in flight to keep a multiprocessor's share of the memory busy.
const WARPS_PER_MULTIPROCESSOR: usize = 16;
const MOST_SPLITS: usize = 32;

/// The keys and values of all sequences on the card, in f16, and attention's working memory.
pub struct GpuCache {
    pub(crate) layers: Vec<Buffer<Half>>,
    heads: Heads,
    pages: usize,
    /// Tiles are split until they make this many warps.
    wanted_warps: usize,
    /// The kernel's `Partial` for each query of `wanted_warps` tiles.
    partials: Buffer<f32>,
}

impl GpuCache {
    pub(crate) fn suits(&self, gpu: &Gpu, batch: &Batch) -> bool {
        self.heads.size == gpu.head_size && self.heads == batch.heads && batch.pool_pages <= self.pages
    }
}

/// Appends the kernel's `Tile` for every 16 queries of each sequence, and returns how many there are.
pub(crate) fn push_tiles(layout: &BatchLayout, heads: Heads, words: &mut Vec<u32>) -> usize {
    let (group, start) = (heads.query / heads.key_value, words.len());
    for sequence in layout.sequences() {
        let end = sequence.rows.end * group;
        // The longest tiles start first, so that short ones fill the end of the launch.
        for first in (sequence.rows.start * group..end).step_by(TILE_QUERIES).rev() {
            let queries = TILE_QUERIES.min(end - first);
            let visible = layout.positions()[(first + queries - 1) / group] as usize + 1;
            let pages =
                if layout.visits_masked() { sequence.pages.len() } else { visible.div_ceil(PAGE_CELLS) };
            words.extend([first, queries, sequence.pages.start, pages].map(word));
        }
    }
    (words.len() - start) / TILE_WORDS
}

impl Gpu {
    pub fn cache(&self, layers: usize, heads: Heads, pages: usize) -> Result<GpuCache> {
        self.cache_for_warps(layers, heads, pages, self.multiprocessors * WARPS_PER_MULTIPROCESSOR)
    }

    fn cache_for_warps(
        &self,
        layers: usize,
        heads: Heads,
        pages: usize,
        wanted_warps: usize,
    ) -> Result<GpuCache> {
        assert!(pages > 0 && heads.query.is_multiple_of(heads.key_value));
        let partials = self.buffer(wanted_warps * TILE_QUERIES * (heads.size + 2))?;
        // Zeroed, since masked cells are read before anything is written to them, and must be finite.
        let layers = (0..layers).map(|_| self.stream.alloc_zeros(pages * PAGE_CELLS * 2 * heads.key_width()));
        Ok(GpuCache {
            layers: layers.collect::<std::result::Result<_, _>>()?,
            heads,
            pages,
            wanted_warps,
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
        let splits = (cache.wanted_warps / (shape.tiles * heads.key_value)).clamp(1, MOST_SPLITS);
        let blocks = (shape.tiles * splits).div_ceil(WARPS_PER_BLOCK);
        // SAFETY: the arguments are those of `attend`; the buffers hold the batch's rows, and the cache its
        // pages. Split tiles make at most `wanted_warps` warps, for which `partials` has room.
        unsafe {
            self.stream
                .launch_builder(&self.kernels.attend)
                .arg(queries)
                .arg(&cache.layers[layer])
                .arg(&batch.part(Part::Tiles))
                .arg(&batch.part(Part::Pages))
                .arg(&batch.part(Part::Positions))
                .arg(&word(shape.tiles))
                .arg(&word(splits))
                .arg(&word(heads.query / heads.key_value))
                .arg(&mut cache.partials)
                .arg(&mut *out)
                .launch(grid(blocks, heads.key_value, WARPS_PER_BLOCK * WARP))
        }?;
        if splits > 1 {
            // SAFETY: the arguments are those of `merge`, and `attend` writes every partial that it reads.
            unsafe {
                self.stream
                    .launch_builder(&self.kernels.merge)
                    .arg(&cache.partials)
                    .arg(&word(splits))
                    .arg(out)
                    .launch(grid(shape.rows * heads.query, 1, heads.size))
            }?;
        }
        Ok(())
    }

    /// Runs RoPE, the cache write and attention on both sides: first each sequence's past, then its new rows.
    pub(crate) fn check_attention(&self, case: &AttentionCase<'_>) -> Result<()> {
        const EPSILON: f32 = 0.01;
        /// Unlike the CPU, the kernel rounds queries and weights to f16.
        const TOLERANCE: f32 = 5e-3;
        let (heads, pages) = (case.heads, case.pool_pages());
        let frequencies: Vec<_> = (0..heads.size / 2).map(|pair| 0.9f32.powi(pair as i32)).collect();
        let bias = case.has_transform.then(|| seeded(1, heads.qkv_width()));
        let norms = case.has_transform.then(|| [2, 3].map(|seed| seeded(seed, heads.size)));
        let transform = HeadTransform {
            bias: bias.as_deref(),
            norms: norms.as_ref().map(|norms| norms.each_ref().map(Vec::as_slice)),
            epsilon: EPSILON,
        };
        let (mut cpu, mut cpu_cache) = (reference_cpu()?, KvCache::new(1, heads, pages)?);
        let gpu_bias = bias.as_ref().map(|bias| self.upload(bias)).transpose()?;
        let gpu_norms = match &norms {
            Some([query, key]) => Some([self.upload(query)?, self.upload(key)?]),
            None => None,
        };
        let mut batch = self.batch(heads, 1, pages)?;
        let mut cache = self.cache_for_warps(1, heads, pages, 1)?;

        for (seed, layout) in (4..).zip(case.steps()).filter(|(_, layout)| layout.rows() > 0) {
            let (rows, width) = (layout.rows(), heads.query_width());
            let mut qkv: Vec<_> =
                seeded(seed, rows * heads.qkv_width()).iter().map(|value| 2.0 * value).collect();
            let [mut queries, mut out] = [self.buffer(rows * width)?, self.buffer(rows * width)?];
            let mut rotations = self.buffer(rows * heads.size)?;
            self.fill(&mut batch, &vec![0; rows], &layout, std::iter::empty())?;
            if case.is_split {
                let warps = 3 * batch.shape().tiles * heads.key_value;
                cache = GpuCache { layers: cache.layers, ..self.cache_for_warps(0, heads, pages, warps)? };
            }
            self.rotations(&batch, &self.upload(&frequencies)?, &mut rotations)?;
            let (bias, norms) = (gpu_bias.as_ref(), gpu_norms.as_ref());
            let gpu_transform = GpuHeadTransform { bias, norms, epsilon: EPSILON, rotations: &rotations };
            self.rope_and_store(&batch, &self.upload(&qkv)?, gpu_transform, 0, &mut cache, &mut queries)?;
            self.attention(&batch, &queries, 0, &mut cache, &mut out)?;

            let (mut rotations, mut expected) = (Rotations::default(), vec![0.0; rows * width]);
            rotations.set(layout.positions(), &frequencies);
            cpu.rope(&mut qkv, heads, transform, &rotations);
            cpu.store(&qkv, &layout, 0, &mut cpu_cache);
            cpu.attention(&qkv, &layout, 0, &cpu_cache, &mut expected);
            let turned: Vec<_> =
                qkv.chunks(heads.qkv_width()).flat_map(|row| &row[..width]).copied().collect();
            compare("RoPE", &self.halves(&queries)?, &turned, HALF_TOLERANCE)?;
            compare("attention", &self.halves(&out)?, &expected, TOLERANCE)?;
        }
        Ok(())
    }
}

pub(crate) struct AttentionCase<'a> {
    pub heads: Heads,
    /// How many tokens each sequence has cached, and how many it adds.
    pub sequences: &'a [(usize, usize)],
    /// Whether there are a bias and head norms.
    pub has_transform: bool,
    pub is_unified: bool,
    /// Whether several warps share each tile.
    pub is_split: bool,
}

impl AttentionCase<'_> {
    fn pool_pages(&self) -> usize {
        let longest = self.sequences.iter().map(|(cached, added)| cached + added).max().unwrap_or(0);
        self.sequences.len() * longest.div_ceil(PAGE_CELLS)
    }

    /// The sequences take the pool's pages in turns, from its end.
    fn steps(&self) -> [BatchLayout; 2] {
        let mut steps = [BatchLayout::default(), BatchLayout::default()];
        steps.iter_mut().for_each(|layout| layout.reset(self.is_unified));
        for (index, &(cached, added)) in self.sequences.iter().enumerate() {
            let (mut pages, foreign): (Vec<_>, Vec<_>) = (0..word(self.pool_pages()))
                .rev()
                .partition(|&page| page as usize % self.sequences.len() == index);
            if self.is_unified {
                pages.extend(foreign);
            }
            for (layout, positions) in steps.iter_mut().zip([0..cached, cached..cached + added]) {
                if !positions.is_empty() {
                    layout.push(positions, pages.iter().copied());
                }
            }
        }
        steps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_stop_at_their_last_visible_page_unless_the_cache_is_unified() {
        let tiles = |is_unified| {
            let (mut layout, mut words) = (BatchLayout::default(), Vec::new());
            layout.reset(is_unified);
            layout.push(10..17, 0..5);
            layout.push(40..41, 5..9);
            assert_eq!(push_tiles(&layout, Heads { query: 6, key_value: 2, size: 16 }, &mut words), 3);
            words
        };
        assert_eq!(tiles(false), [[16, 5, 0, 2], [0, 16, 0, 1], [21, 3, 5, 3]].concat());
        assert_eq!(tiles(true), [[16, 5, 0, 5], [0, 16, 0, 5], [21, 3, 5, 4]].concat());
    }
}
