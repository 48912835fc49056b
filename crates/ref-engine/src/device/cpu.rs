//! The forward pass on the CPU.

use kernels::{
    Activations, Arena, Cpu, HeadTransform, KvCache, Matrix, Output, PAGE_CELLS, PackedMatrix, Rotations,
    Write,
};

use super::{Device, Limits, Step};
use crate::Error;
use crate::model::{Config, Layer, Weights};

const LINE_VALUES: usize = 16;

pub struct CpuDevice {
    cpu: Cpu,
    config: Config,
    embedding: PackedMatrix,
    layers: Vec<Layer<PackedMatrix>>,
    final_norm: Vec<f32>,
    output: Option<PackedMatrix>,
    end_tokens: Vec<u32>,
    cache: KvCache,
    pages: usize,
    idle_pages: usize,
    buffers: Buffers,
}

/// They grow to the largest step so far, after which a step allocates nothing.
#[derive(Default)]
struct Buffers {
    rotations: Rotations,
    /// The input of the next product.
    input: Activations,
    residual: Vec<f32>,
    /// Queries, keys and values; later gates and ups.
    projected: Vec<f32>,
    attended: Vec<f32>,
    logits: Vec<f32>,
    tokens: Vec<u32>,
}

impl CpuDevice {
    pub fn new(mut cpu: Cpu, weights: &Weights, end_tokens: &[u32], pages: usize) -> Result<Self, Error> {
        let (config, mut arena) = (weights.config.clone(), Arena::default());
        let mut pack = |matrix: Matrix| match cpu.pack(&matrix, &mut arena) {
            Ok(packed) if packed.is_finite() => Ok(packed),
            Ok(_) => Err(Error::usage("the model has weights that are infinite or NaN; download it again")),
            Err(cause) => Err(Error::runtime(format!(
                "cannot get memory for the weights: {cause}; free some, or take a quantized file"
            ))),
        };
        // The largest matrices go first, while there is most room for their second copy.
        let embedding = pack(weights.embedding()?)?;
        let output = weights.output()?.map(&mut pack).transpose()?;
        let layers = (0..config.layers)
            .map(|index| weights.layer(index)?.convert(&mut pack))
            .collect::<Result<_, _>>()?;
        let cache = KvCache::new(config.layers, config.heads, pages).map_err(|cause| {
            Error::runtime(format!("cannot reserve the cache ({cause}); lower --kv-cells"))
        })?;
        let (final_norm, end_tokens, buffers) =
            (weights.final_norm()?, end_tokens.to_vec(), Buffers::default());
        Ok(Self {
            cpu,
            config,
            embedding,
            layers,
            final_norm,
            output,
            end_tokens,
            cache,
            pages,
            idle_pages: pages,
            buffers,
        })
    }

    /// A page takes memory once it is written, so a cache that kept every prefix would come to take all of its size.
    pub fn keep_idle_prefixes_within(&mut self, bytes: usize) {
        self.idle_pages = bytes / (PAGE_CELLS * self.config.heads.cell_bytes(self.config.layers));
    }

    /// Runs a prompt's step, so that the first request does not pay for cold code and buffers.
    pub fn warm_up(&mut self, limits: Limits) {
        /// Bounds the warm-up. A model that needs more for one step is so slow that a cold start does not show.
        const MOST_MULTIPLICATIONS: usize = 1 << 32;
        let affordable = MOST_MULTIPLICATIONS / self.config.layer_weights();
        let rows = limits.prefill_rows.min(limits.context).min(affordable);
        let Some(row) = rows.checked_sub(1) else { return };
        let outputs = vec![Output::greedy(row)];
        let mut step = Step { tokens: vec![0; rows], outputs, ..Step::default() };
        step.layout.push(0..rows, 0..rows.div_ceil(PAGE_CELLS) as u32);
        self.transform(&step);
        self.predict(&step.outputs);
    }

    /// Runs all layers, and leaves the outputs' rows at the start of the residual.
    fn transform(&mut self, step: &Step) {
        let Config { hidden, feed_forward, heads, norm_epsilon: epsilon, .. } = self.config;
        let Buffers { rotations, input, residual, projected, attended, .. } = &mut self.buffers;
        let (cpu, mut rows) = (&mut self.cpu, step.tokens.len());
        let output = self.output.as_ref().unwrap_or(&self.embedding);
        let mut residual = prefix(residual, rows * hidden);
        for (&token, row) in step.tokens.iter().zip(residual.chunks_mut(hidden)) {
            self.embedding.decode_row(token as usize, row);
        }
        rotations.set(step.layout.positions(), &self.config.rope_frequencies);

        for (index, layer) in self.layers.iter().enumerate() {
            let qkv = prefix(projected, rows * heads.qkv_width());
            let mut attended = prefix(attended, rows * heads.query_width());
            let norms = layer.head_norms.as_ref().map(|norms| norms.each_ref().map(Vec::as_slice));
            cpu.rms_norm(residual, &layer.attention_norm, epsilon, input);
            cpu.matmul(&layer.qkv, input, Write::Replace, qkv);
            cpu.expect(&layer.attention_output);
            cpu.rope(
                qkv,
                heads,
                HeadTransform { bias: layer.qkv_bias.as_deref(), norms, epsilon },
                rotations,
            );
            cpu.store(qkv, &step.layout, index, &mut self.cache);
            cpu.attention(qkv, &step.layout, index, &self.cache, attended);
            if index + 1 == self.layers.len() {
                // The cache is complete, so the other rows have no more use.
                rows = step.outputs.len();
                residual = keep_rows(residual, hidden, &step.outputs);
                attended = keep_rows(attended, heads.query_width(), &step.outputs);
            }
            cpu.quantize(attended, heads.query_width(), input);
            cpu.matmul(&layer.attention_output, input, Write::Add, residual);
            cpu.expect(&layer.gate_up);

            let gate_up = prefix(projected, rows * 2 * feed_forward);
            cpu.rms_norm(residual, &layer.feed_forward_norm, epsilon, input);
            cpu.matmul(&layer.gate_up, input, Write::Replace, gate_up);
            cpu.expect(&layer.down);
            cpu.swiglu(gate_up, feed_forward, input);
            cpu.matmul(&layer.down, input, Write::Add, residual);
            cpu.expect(self.layers.get(index + 1).map_or(output, |next| &next.qkv));
        }
    }

    fn predict(&mut self, outputs: &[Output]) {
        let Config { hidden, vocabulary, norm_epsilon, .. } = self.config;
        let Buffers { input, residual, logits, tokens, .. } = &mut self.buffers;
        let logits = prefix(logits, outputs.len() * vocabulary);
        self.cpu.rms_norm(prefix(residual, outputs.len() * hidden), &self.final_norm, norm_epsilon, input);
        self.cpu.matmul(self.output.as_ref().unwrap_or(&self.embedding), input, Write::Replace, logits);
        self.cpu.expect(&self.layers[0].qkv);
        for (row, _) in logits.chunks_mut(vocabulary).zip(outputs).filter(|(_, output)| !output.may_end) {
            self.end_tokens.iter().for_each(|&token| row[token as usize] = f32::NEG_INFINITY);
        }
        tokens.resize(outputs.len(), 0);
        self.cpu.choose_tokens(logits, vocabulary, outputs, tokens);
    }

    #[cfg(test)]
    pub fn logits(&self, output: usize) -> &[f32] {
        &self.buffers.logits[first_line(&self.buffers.logits) + output * self.config.vocabulary..]
            [..self.config.vocabulary]
    }
}

impl Device for CpuDevice {
    fn describe(&self) -> String {
        format!("the CPU ({})", self.cpu)
    }

    fn pages(&self) -> usize {
        self.pages
    }

    fn idle_pages(&self) -> usize {
        self.idle_pages
    }

    fn enter_thread(&self) {
        kernels::request_long_time_slices();
    }

    fn execute(&mut self, step: &Step) -> Result<(), Error> {
        self.transform(step);
        self.predict(&step.outputs);
        Ok(())
    }

    fn tokens(&self) -> &[u32] {
        &self.buffers.tokens
    }
}

/// Starts on a cache line, so that a product writes whole lines and no two threads share one.
fn prefix(buffer: &mut Vec<f32>, len: usize) -> &mut [f32] {
    buffer.resize(buffer.len().max(len + LINE_VALUES), 0.0);
    let start = first_line(buffer);
    &mut buffer[start..start + len]
}

fn first_line(buffer: &[f32]) -> usize {
    (buffer.as_ptr().addr() / size_of::<f32>()).wrapping_neg() % LINE_VALUES
}

fn keep_rows<'a>(values: &'a mut [f32], width: usize, outputs: &[Output]) -> &'a mut [f32] {
    for (index, output) in outputs.iter().enumerate() {
        values.copy_within(output.row * width..(output.row + 1) * width, index * width);
    }
    &mut values[..outputs.len() * width]
}
