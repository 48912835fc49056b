//! One model's weights and cache, and its forward pass.

use kernels::{
    Activations, Arena, Cpu, HeadTransform, KvCache, Matrix, Output, PackedMatrix, Rotations, Write,
};

use super::buffers::prefix;
use super::experts::Routing;
use crate::Error;
use crate::device::Step;
use crate::model::{Config, Layer, Weights};

pub struct Network {
    pub config: Config,
    embedding: PackedMatrix,
    layers: Vec<Layer<PackedMatrix>>,
    final_norm: Vec<f32>,
    output: Option<PackedMatrix>,
    end_tokens: Vec<u32>,
    cache: KvCache,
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
    routing: Routing,
    logits: Vec<f32>,
    tokens: Vec<u32>,
}

impl Network {
    pub fn new(cpu: &mut Cpu, weights: &Weights, end_tokens: &[u32], pages: usize) -> Result<Self, Error> {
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
        Ok(Self { config, embedding, layers, final_norm, output, end_tokens, cache, buffers })
    }

    pub fn run(&mut self, cpu: &mut Cpu, step: &Step) {
        self.transform(cpu, step);
        self.predict(cpu, &step.outputs);
    }

    pub fn tokens(&self) -> &[u32] {
        &self.buffers.tokens
    }

    /// Runs all layers, and leaves the outputs' rows at the start of the residual.
    fn transform(&mut self, cpu: &mut Cpu, step: &Step) {
        let Config { hidden, mixture, heads, norm_epsilon: epsilon, .. } = self.config;
        let Buffers { rotations, input, residual, projected, attended, routing, .. } = &mut self.buffers;
        let mut rows = step.tokens.len();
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
            cpu.expect(layer.router.as_ref().unwrap_or(&layer.experts[0].gate_up));

            cpu.rms_norm(residual, &layer.feed_forward_norm, epsilon, input);
            match layer.router.as_ref().zip(mixture) {
                Some((router, mixture)) => {
                    routing.choose(cpu, router, mixture, input);
                    routing.add_experts(cpu, &layer.experts, input, projected, residual);
                }
                None => layer.experts[0].run(cpu, input, projected, Write::Add, residual),
            }
            cpu.expect(self.layers.get(index + 1).map_or(output, |next| &next.qkv));
        }
    }

    fn predict(&mut self, cpu: &mut Cpu, outputs: &[Output]) {
        let Config { hidden, vocabulary, norm_epsilon, .. } = self.config;
        let Buffers { input, residual, logits, tokens, .. } = &mut self.buffers;
        let logits = prefix(logits, outputs.len() * vocabulary);
        cpu.rms_norm(prefix(residual, outputs.len() * hidden), &self.final_norm, norm_epsilon, input);
        cpu.matmul(self.output.as_ref().unwrap_or(&self.embedding), input, Write::Replace, logits);
        cpu.expect(&self.layers[0].qkv);
        for (row, _) in logits.chunks_mut(vocabulary).zip(outputs).filter(|(_, output)| !output.may_end) {
            self.end_tokens.iter().for_each(|&token| row[token as usize] = f32::NEG_INFINITY);
        }
        tokens.resize(outputs.len(), 0);
        cpu.choose_tokens(logits, vocabulary, outputs, tokens);
    }

    #[cfg(test)]
    pub fn logits(&self, output: usize) -> &[f32] {
        &self.buffers.logits
            [super::buffers::first_line(&self.buffers.logits) + output * self.config.vocabulary..]
            [..self.config.vocabulary]
    }
}

fn keep_rows<'a>(values: &'a mut [f32], width: usize, outputs: &[Output]) -> &'a mut [f32] {
    for (index, output) in outputs.iter().enumerate() {
        values.copy_within(output.row * width..(output.row + 1) * width, index * width);
    }
    &mut values[..outputs.len() * width]
}
