//! The model on an NVIDIA GPU. A step sends its tokens and layout in one copy, and gets back token ids.

mod forward;
mod memory;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use kernels::cuda::{BatchShape, Gpu, GpuError, Graph};

use self::forward::Forward;
use super::{Device, Limits, Output, Step};
use crate::Error;
use crate::model::Weights;

/// Bounds the graphs that are kept. The larger a step, the less its launches weigh.
const MOST_GRAPH_ROWS: usize = 256;

/// A card that the model fits, with nothing loaded yet.
pub struct Card {
    gpu: Gpu,
    pages: usize,
}

impl Card {
    /// Otherwise says why the model cannot run on a GPU here.
    pub fn find(weights: &Weights, limits: Limits) -> Result<Self, String> {
        let gpu = Gpu::open(weights.config.heads.size).map_err(|error| error.to_string())?;
        let free_bytes = gpu.free_bytes().map_err(|error| error.to_string())?;
        Ok(Self { pages: memory::cache_pages(&weights.config, limits, free_bytes)?, gpu })
    }
}

/// The order of the fields drops the graphs before their kernels, and the `Gpu` before the buffers.
pub struct CudaDevice {
    /// The shapes of decoding steps so far. One that comes a second time is recorded.
    graphs: HashMap<BatchShape, Option<Graph>>,
    gpu: Gpu,
    forward: Forward,
    pages: usize,
    vocabulary: usize,
    logits: Vec<f32>,
    greedy_tokens: Vec<u32>,
}

impl CudaDevice {
    /// Checks the kernels on this card, loads the model, and checks a recorded step of it.
    pub fn new(card: Card, weights: &Weights, end_tokens: &[u32], limits: Limits) -> Result<Self, Error> {
        let (Card { gpu, pages }, config) = (card, &weights.config);
        gpu.self_check(config.heads, config.hidden).map_err(failed_self_check)?;
        let mut device = Self {
            forward: Forward::load(&gpu, weights, end_tokens, limits, pages)?,
            gpu,
            graphs: HashMap::new(),
            pages,
            vocabulary: config.vocabulary,
            logits: Vec::new(),
            greedy_tokens: Vec::new(),
        };
        device.check_replay()?;
        Ok(device)
    }

    /// Decodes one token directly, another while recording, and the first again from the recording.
    fn check_replay(&mut self) -> Result<(), Error> {
        const TOLERANCE: f32 = 0.05;
        let (mut step, last_token) = (Step::default(), self.vocabulary as u32 - 1);
        step.layout.push(0..1, [0]);
        step.outputs.push(Output { row: 0, may_end: true, needs_logits: true });
        let mut logits_after = |token| {
            step.tokens = vec![token];
            self.run(&step).map(|()| self.logits(0).to_vec()).map_err(failed_self_check)
        };
        let (direct, _, replayed) = (logits_after(0)?, logits_after(last_token)?, logits_after(0)?);
        if direct.iter().zip(replayed).all(|(direct, replayed)| (direct - replayed).abs() <= TOLERANCE) {
            return Ok(());
        }
        Err(failed_self_check("the model's logits are not finite, or differ when a step is replayed"))
    }

    fn run(&mut self, step: &Step) -> Result<(), GpuError> {
        let (gpu, forward) = (&self.gpu, &mut self.forward);
        let outputs = step.outputs.iter().map(|output| (output.row, output.may_end));
        gpu.fill(&mut forward.batch, &step.tokens, &step.layout, outputs)?;

        let shape = forward.batch.shape();
        if shape.rows == shape.outputs && shape.rows <= MOST_GRAPH_ROWS {
            self.graphs.retain(|recorded, _| recorded.generation == shape.generation);
            match self.graphs.entry(shape) {
                // The direct run also lets cuBLAS load its kernels for this shape.
                Entry::Vacant(entry) => {
                    entry.insert(None);
                    forward.launch(gpu)?;
                }
                Entry::Occupied(entry) => {
                    let graph = match entry.into_mut() {
                        Some(graph) => graph,
                        unrecorded => unrecorded.insert(gpu.record(|| forward.launch(gpu))?),
                    };
                    // SAFETY: `forward` never replaces a buffer, and the graph was recorded at this shape.
                    unsafe { graph.replay() }?;
                }
            }
        } else {
            forward.launch(gpu)?;
        }

        // This waits for the step, and so reports its faults, even if it has no outputs.
        self.greedy_tokens.resize(shape.outputs, 0);
        gpu.download(&forward.greedy_tokens, 0, &mut self.greedy_tokens)?;
        let mut start = 0;
        for run in step.outputs.chunk_by(|a, b| a.needs_logits == b.needs_logits) {
            let end = start + run.len() * self.vocabulary;
            if run[0].needs_logits {
                self.logits.resize(self.logits.len().max(end), 0.0);
                gpu.download(&forward.logits, start, &mut self.logits[start..end])?;
            }
            start = end;
        }
        Ok(())
    }
}

fn failed_self_check(cause: impl std::fmt::Display) -> Error {
    Error::runtime(format!(
        "the GPU failed its self-check: {cause}; use --device cpu, and please report this"
    ))
}

impl Device for CudaDevice {
    fn describe(&self) -> String {
        format!("the GPU ({}; self-check passed)", self.gpu)
    }

    fn pages(&self) -> usize {
        self.pages
    }

    fn execute(&mut self, step: &Step) -> Result<(), Error> {
        self.run(step).map_err(Error::while_trying_to("run a step on the GPU"))
    }

    fn greedy_token(&self, output: usize) -> u32 {
        self.greedy_tokens[output]
    }

    fn logits(&self, output: usize) -> &[f32] {
        &self.logits[output * self.vocabulary..][..self.vocabulary]
    }
}
