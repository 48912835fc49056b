//! Launches `rope.cu`. Attention's check covers it, since only attention reads the cache.

use cudarc::driver::PushKernelArg;

use crate::cuda::{Batch, Buffer, Gpu, GpuCache, Half, Part, Result, WARP, grid, word};

const HEADS_PER_BLOCK: usize = 4;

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
            self.stream
                .launch_builder(&self.kernels.rotations)
                .arg(&batch.part(Part::Positions))
                .arg(frequencies)
                .arg(out)
                .launch(grid(rows, 1, frequencies.len()))
        }?;
        Ok(())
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
            self.stream
                .launch_builder(&self.kernels.rope_and_store)
                .arg(qkv)
                .arg(&self.address_or_null(bias))
                .arg(&self.address_or_null(norms.map(|norms| &norms[0])))
                .arg(&self.address_or_null(norms.map(|norms| &norms[1])))
                .arg(&epsilon)
                .arg(rotations)
                .arg(&batch.part(Part::Cells))
                .arg(&word(heads.query))
                .arg(&word(heads.key_value))
                .arg(queries)
                .arg(&mut cache.layers[layer])
                .launch(grid(rows, blocks, HEADS_PER_BLOCK * WARP))
        }?;
        Ok(())
    }
}
