//! Holds RoPE, the cache write and attention against the CPU.

use crate::cuda::check::{HALF_TOLERANCE, compare, reference_cpu, seeded};
use crate::cuda::error::Result;
use crate::cuda::gpu::Gpu;
use crate::cuda::launch::word;
use crate::cuda::tiling::Splitting;
use crate::rope::cuda::GpuHeadTransform;
use crate::{BatchLayout, HeadTransform, Heads, KvCache, PAGE_CELLS, Rotations};

impl Gpu {
    /// Runs RoPE, the cache write and attention on both sides: first each sequence's past, then its new rows.
    pub(crate) fn check_attention(&self, case: &AttentionCase<'_>) -> Result<()> {
        const EPSILON: f32 = 0.01;
        /// Unlike the CPU, the kernel rounds queries and weights to f16.
        const TOLERANCE: f32 = 5e-3;
        let (heads, pages) = (case.heads, case.pool_pages());
        // The last pair does not turn, for `make_scores_rise`.
        let frequencies: Vec<_> =
            (0..heads.size / 2 - 1).map(|pair| 0.9f32.powi(pair as i32)).chain([0.0]).collect();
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
        let multiprocessors = if case.is_split { 8 * heads.key_value } else { 0 };
        let splitting = Splitting { multiprocessors, pages: 1 };
        let mut batch = self.batch(heads, 1, pages)?;
        let mut cache = self.cache_split_by(splitting, 1, heads, pages)?;
        batch.splitting = splitting;

        for (seed, layout) in (4..).zip(case.steps()).filter(|(_, layout)| layout.rows() > 0) {
            let (rows, width) = (layout.rows(), heads.query_width());
            let mut qkv: Vec<_> =
                seeded(seed, rows * heads.qkv_width()).iter().map(|value| 2.0 * value).collect();
            if !case.has_transform {
                make_scores_rise(&mut qkv, heads, layout.positions());
            }
            let [mut queries, mut out] = [self.buffer(rows * width)?, self.buffer(rows * width)?];
            let mut rotations = self.buffer(rows * heads.size)?;
            self.fill(&mut batch, &vec![0; rows], &layout, &[])?;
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
            compare(
                "attention",
                &self.inputs(&out)?,
                &expected,
                TOLERANCE + self.input_tolerance() - HALF_TOLERANCE,
            )?;
        }
        Ok(())
    }
}

/// Every other query comes to prefer late cells so strongly that the running softmax must rescale its sums.
fn make_scores_rise(qkv: &mut [f32], heads: Heads, positions: &[u32]) {
    for (row, &position) in qkv.chunks_mut(heads.qkv_width()).zip(positions) {
        for (head, values) in row.chunks_mut(heads.size).take(heads.query + heads.key_value).enumerate() {
            let is_keen = (head + position as usize).is_multiple_of(2);
            values[heads.size - 1] = match (head < heads.query, is_keen) {
                (true, true) => 8.0,
                (true, false) => 0.0,
                (false, _) => position as f32 / 4.0,
            };
        }
    }
}

pub(crate) struct AttentionCase<'a> {
    pub heads: Heads,
    /// How many tokens each sequence has cached, and how many it adds.
    pub sequences: &'a [(usize, usize)],
    /// Whether there are a bias and head norms.
    pub has_transform: bool,
    pub is_unified: bool,
    /// Whether several blocks share each tile of more than a page, or of a prompt of more than four.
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
