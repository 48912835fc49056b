//! Launches `rope.cu`. Attention's check covers it, since only attention reads the cache.

use crate::attention::cuda::GpuCache;
use crate::cuda::batch::{Batch, Part};
use crate::cuda::error::Result;
use crate::cuda::gpu::{Buffer, Gpu, Half};
use crate::cuda::launch::Grid;

const HEADS_PER_BLOCK: usize = 16;
const HEAD_LANES: usize = 8;

/// What happens to each head between its projection and attention.
#[derive(Clone, Copy)]
pub struct GpuHeadTransform<'a> {
    /// Added to the whole row of queries, keys and values.
    pub bias: Option<&'a Buffer<f32>>,
    /// The weights with which each query head and each key head is normalized.
    pub norms: Option<&'a [Buffer<f32>; 2]>,
    pub epsilon: f32,
    /// What [`Gpu::rotations`] wrote for this batch.
    pub rotations: &'a Buffer<f32>,
}

impl Gpu {
    /// Writes the cosines and then the sines for each row of a batch, which all layers share.
    pub fn rotations(&self, batch: &Batch, frequencies: &Buffer<f32>, out: &mut Buffer<f32>) -> Result<()> {
        let rows = batch.shape().rows;
        assert!(2 * frequencies.len() == self.head_size && rows * self.head_size <= out.len());
        // SAFETY: the arguments are those of `rotations`; each thread has a frequency and each row room in `out`.
        unsafe {
            self.launch(
                &self.kernels.rotations,
                Grid(rows, 1, frequencies.len()),
                [&batch.part(Part::Positions), frequencies, out],
            )
        }
    }

    /// Transforms each row of `qkv`. Its queries go to `queries`, and its keys and values to its cell.
    pub fn rope_and_store(
        &self,
        batch: &Batch,
        qkv: &Buffer<f32>,
        transform: GpuHeadTransform<'_>,
        layer: usize,
        cache: &mut GpuCache,
        queries: &mut Buffer<Half>,
    ) -> Result<()> {
        let GpuHeadTransform { bias, norms, epsilon, rotations } = transform;
        let (rows, heads) = (batch.shape().rows, batch.heads);
        assert!(cache.suits(self, batch) && rows * heads.size <= rotations.len());
        assert!(rows * heads.qkv_width() <= qkv.len() && rows * heads.query_width() <= queries.len());
        assert!(bias.is_none_or(|bias| bias.len() == heads.qkv_width()));
        assert!(norms.into_iter().flatten().all(|norm| norm.len() == heads.size));
        let blocks = (heads.query + 2 * heads.key_value).div_ceil(HEADS_PER_BLOCK);
        // SAFETY: the arguments are those of `rope_and_store`; the buffers hold the batch's rows, and the
        // cache its cells.
        unsafe {
            self.launch(
                &self.kernels.rope_and_store,
                Grid(rows, blocks, HEADS_PER_BLOCK * HEAD_LANES),
                [
                    qkv,
                    &bias,
                    &norms.map(|norms| &norms[0]),
                    &norms.map(|norms| &norms[1]),
                    &epsilon,
                    rotations,
                    &batch.part(Part::Cells),
                    &heads.query,
                    &heads.key_value,
                    queries,
                    &cache.layers[layer],
                ],
            )
        }
    }
}
