//! The forward pass on the card.

use kernels::Write;
use kernels::cuda::{
    Batch, Buffer, EndTokens, Gpu, GpuCache, GpuError, GpuHeadTransform, GpuMatrix, Half, Rows,
};

use super::memory::BufferSizes;
use crate::Error;
use crate::device::Limits;
use crate::model::{Config, Layer, Weights};

/// The model, its cache and the buffers of the largest step. Graphs hold their addresses, so none is replaced.
pub struct Forward {
    config: Config,
    embedding: GpuMatrix,
    layers: Vec<GpuLayer>,
    final_norm: Buffer<f32>,
    output: Option<GpuMatrix>,
    frequencies: Buffer<f32>,
    end_tokens: EndTokens,
    cache: GpuCache,
    rotations: Buffer<f32>,
    residual: Buffer<f32>,
    /// The input of the next product.
    input: Buffer<Half>,
    /// Queries, keys and values; later gates and ups.
    projected: Buffer<f32>,
    queries: Buffer<Half>,
    pub batch: Batch,
    pub logits: Buffer<f32>,
    pub tokens: Buffer<u32>,
}

struct GpuLayer {
    attention_norm: Buffer<f32>,
    qkv: GpuMatrix,
    qkv_bias: Option<Buffer<f32>>,
    head_norms: Option<[Buffer<f32>; 2]>,
    attention_output: GpuMatrix,
    feed_forward_norm: Buffer<f32>,
    gate_up: GpuMatrix,
    down: GpuMatrix,
}

impl GpuLayer {
    fn upload(gpu: &Gpu, layer: Layer) -> Result<Self, GpuError> {
        Ok(Self {
            attention_norm: gpu.upload(&layer.attention_norm)?,
            qkv: gpu.upload_matrix(&layer.qkv)?,
            qkv_bias: layer.qkv_bias.map(|bias| gpu.upload(&bias)).transpose()?,
            head_norms: match layer.head_norms {
                Some([query, key]) => Some([gpu.upload(&query)?, gpu.upload(&key)?]),
                None => None,
            },
            attention_output: gpu.upload_matrix(&layer.attention_output)?,
            feed_forward_norm: gpu.upload(&layer.feed_forward_norm)?,
            gate_up: gpu.upload_matrix(&layer.experts[0].gate_up)?,
            down: gpu.upload_matrix(&layer.experts[0].down)?,
        })
    }
}

impl From<GpuError> for Error {
    fn from(error: GpuError) -> Self {
        match error {
            GpuError::WeightsOutOfRange => Self::usage(format!(
                "{error}; download it again, or use --device cpu or --gpu-weights native"
            )),
            GpuError::OutOfMemory => Self::runtime(format!("{error}; free it, or lower --kv-cells")),
            _ => Self::runtime(format!("cannot load the model onto the GPU: {error}")),
        }
    }
}

impl Forward {
    pub fn load(
        gpu: &Gpu,
        weights: &Weights,
        end_tokens: &[u32],
        limits: Limits,
        pages: usize,
    ) -> Result<Self, Error> {
        let (config, sizes) = (weights.config.clone(), BufferSizes::new(&weights.config, limits));
        Ok(Self {
            embedding: gpu.upload_matrix(&weights.embedding()?)?,
            layers: (0..config.layers)
                .map(|index| Ok(GpuLayer::upload(gpu, weights.layer(index)?)?))
                .collect::<Result<_, Error>>()?,
            final_norm: gpu.upload(&weights.final_norm()?)?,
            output: weights.output()?.map(|matrix| gpu.upload_matrix(&matrix)).transpose()?,
            frequencies: gpu.upload(&config.rope_frequencies)?,
            end_tokens: gpu.end_tokens(end_tokens)?,
            cache: gpu.cache(config.layers, config.heads, pages)?,
            rotations: gpu.buffer(sizes.rotations)?,
            residual: gpu.buffer(sizes.residual)?,
            input: gpu.buffer(sizes.input)?,
            projected: gpu.buffer(sizes.projected)?,
            queries: gpu.buffer(sizes.queries)?,
            batch: gpu.batch(config.heads, config.vocabulary, pages)?,
            logits: gpu.buffer(sizes.logits)?,
            tokens: gpu.buffer(limits.slots)?,
            config,
        })
    }

    /// Has cuBLAS choose and load its kernels for each number of rows. The products are recorded but never run.
    pub fn choose_products(&mut self, gpu: &Gpu) -> Result<(), GpuError> {
        /// A larger step takes long enough to hide the choice.
        const MOST_ROWS: usize = 1024;
        let Self { layers, input, projected, residual, config, .. } = self;
        let (layer, most_rows) = (&layers[0], (residual.len() / config.hidden).min(MOST_ROWS));
        let products = |rows| {
            gpu.matmul(rows, &layer.qkv, input, Write::Replace, projected)?;
            gpu.matmul(rows, &layer.attention_output, input, Write::Add, residual)?;
            gpu.matmul(rows, &layer.gate_up, input, Write::Replace, projected)?;
            gpu.matmul(rows, &layer.down, input, Write::Add, residual)
        };
        gpu.record(|| (1..=most_rows).try_for_each(products)).map(drop)
    }

    /// Starts all the work of `batch`. What it launches depends only on the batch's shape.
    pub fn launch(&mut self, gpu: &Gpu) -> Result<(), GpuError> {
        let Self { batch, cache, rotations, residual, input, projected, queries, logits, .. } = self;
        let (shape, epsilon) = (batch.shape(), self.config.norm_epsilon);
        gpu.embed(batch, &self.embedding, residual)?;
        gpu.rotations(batch, &self.frequencies, rotations)?;

        for (index, layer) in self.layers.iter().enumerate() {
            let (bias, norms) = (layer.qkv_bias.as_ref(), layer.head_norms.as_ref());
            let transform = GpuHeadTransform { bias, norms, epsilon, rotations };
            gpu.rms_norm(Rows::All(batch), residual, &layer.attention_norm, epsilon, input)?;
            gpu.matmul(shape.rows, &layer.qkv, input, Write::Replace, projected)?;
            gpu.rope_and_store(batch, projected, transform, index, cache, queries)?;
            gpu.attention(batch, queries, index, cache, input)?;
            gpu.matmul(shape.rows, &layer.attention_output, input, Write::Add, residual)?;

            gpu.rms_norm(Rows::All(batch), residual, &layer.feed_forward_norm, epsilon, input)?;
            gpu.matmul(shape.rows, &layer.gate_up, input, Write::Replace, projected)?;
            gpu.swiglu(shape.rows, projected, self.config.feed_forward, input)?;
            gpu.matmul(shape.rows, &layer.down, input, Write::Add, residual)?;
        }

        if shape.outputs > 0 {
            let output = self.output.as_ref().unwrap_or(&self.embedding);
            gpu.rms_norm(Rows::Outputs(batch), residual, &self.final_norm, epsilon, input)?;
            gpu.matmul(shape.outputs, output, input, Write::Replace, logits)?;
            gpu.choose_tokens(batch, logits, &self.end_tokens, &mut self.tokens)?;
        }
        Ok(())
    }
}
