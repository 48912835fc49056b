//! How the card's memory is divided, worked out before anything is loaded.

use kernels::PAGE_CELLS;
use kernels::cuda::Storage;

use crate::Error;
use crate::device::Limits;
use crate::model::{Config, Weights};

/// For cuBLAS's kernels, graphs, page lists, norms and the allocator's rounding.
const RESERVE_BYTES: usize = 512 << 20;
/// The part of the remaining memory that a cache of default size may take.
const CACHE_PERCENT: usize = 90;

/// How many values each of a step's buffers holds.
pub struct BufferSizes {
    pub rotations: usize,
    pub residual: usize,
    pub projected: usize,
    pub logits: usize,
    pub input: usize,
    pub queries: usize,
}

impl BufferSizes {
    pub fn new(config: &Config, limits: Limits) -> Self {
        let Config { hidden, feed_forward, heads, vocabulary, .. } = *config;
        let rows = (limits.prefill_rows + limits.slots).min(limits.slots * limits.context);
        Self {
            rotations: rows * heads.size,
            residual: rows * hidden,
            projected: rows * heads.qkv_width().max(2 * feed_forward),
            logits: limits.slots * vocabulary,
            input: rows * hidden.max(feed_forward).max(heads.query_width()),
            queries: rows * heads.query_width(),
        }
    }

    fn bytes(&self) -> usize {
        4 * (self.rotations + self.residual + self.projected + self.logits) + 2 * (self.input + self.queries)
    }
}

pub fn weight_bytes(weights: &Weights, storage: Storage) -> Result<usize, Error> {
    if storage != Storage::Quantized {
        return Ok(bytes_as_halves(&weights.config));
    }
    let mut bytes =
        storage.bytes(&weights.embedding()?) + weights.output()?.map_or(0, |matrix| storage.bytes(&matrix));
    for index in 0..weights.config.layers {
        let layer = weights.layer(index)?.convert(|matrix| Ok(storage.bytes(&matrix)))?;
        bytes += layer.qkv + layer.attention_output + layer.experts[0].gate_up + layer.experts[0].down;
    }
    Ok(bytes)
}

fn bytes_as_halves(config: &Config) -> usize {
    let embeddings = if config.tied_embedding { 1 } else { 2 };
    2 * (config.layer_weights() + embeddings * config.vocabulary * config.hidden)
}

/// The cache's size, or why the model does not fit.
pub fn cache_pages(
    config: &Config,
    weights: usize,
    limits: Limits,
    free_bytes: usize,
) -> Result<usize, String> {
    let working = BufferSizes::new(config, limits).bytes() + RESERVE_BYTES;
    let cell_bytes = config.heads.cell_bytes(config.layers);
    let pages = limits.pages(cell_bytes, free_bytes.saturating_sub(weights + working) / 100 * CACHE_PERCENT);
    let cache = (pages * PAGE_CELLS).saturating_mul(cell_bytes);
    if cache.saturating_add(weights + working) <= free_bytes {
        return Ok(pages);
    }
    let advice = if weights + RESERVE_BYTES >= free_bytes {
        "free the GPU or take a smaller model"
    } else {
        "lower --ctx, --kv-cells, --slots or --prefill-chunk"
    };
    let [free, weights, cache, working] =
        [free_bytes, weights, cache, working].map(|bytes| bytes.div_ceil(1 << 20));
    Err(format!(
        "the GPU has {free} MiB free, too little for {weights} MiB of weights, {cache} MiB of cache and \
         {working} MiB of working memory; {advice}"
    ))
}

#[cfg(test)]
mod tests {
    use kernels::Heads;

    use super::*;

    #[test]
    fn the_cache_takes_most_of_what_an_8b_model_leaves_and_never_less_than_a_context() {
        let config = Config {
            layers: 32,
            hidden: 4096,
            feed_forward: 14_336,
            mixture: None,
            heads: Heads { query: 32, key_value: 8, size: 128 },
            vocabulary: 128_256,
            max_context: 131_072,
            norm_epsilon: 1e-5,
            rope_frequencies: Vec::new(),
            tied_embedding: false,
        };
        // Llama 3.1 8B has 8,030,261,248 weights, of which its 65 norms are not matrices.
        assert_eq!(bytes_as_halves(&config), 2 * (8_030_261_248 - 65 * 4096));
        let limits = Limits { context: 32_768, slots: 128, prefill_rows: 256, cells: None };
        let cache_gib = |limits, free_gib: usize| {
            cache_pages(&config, bytes_as_halves(&config), limits, free_gib << 30)
                .map(|pages| (pages * PAGE_CELLS * (128 << 10)) >> 30)
        };
        assert_eq!(cache_gib(limits, 79), Ok(57));
        assert_eq!(cache_gib(Limits { slots: 2, ..limits }, 79), Ok(8));
        assert_eq!(cache_gib(limits, 20), Ok(4));
        assert!(cache_gib(limits, 19).unwrap_err().contains("4096 MiB of cache"));
        assert!(cache_gib(limits, 12).unwrap_err().contains("smaller model"));
        assert!(cache_gib(Limits { cells: Some(1 << 20), ..limits }, 79).unwrap_err().contains("--kv-cells"));
    }
}
