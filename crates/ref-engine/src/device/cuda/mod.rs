//! The model on an NVIDIA GPU. A step sends its tokens and layout in one copy, and gets back token ids.

mod forward;
mod memory;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use kernels::Output;
use kernels::cuda::{BatchShape, Gpu, GpuError, Graph, Storage};

use self::forward::Forward;
use super::{Device, Limits, Step};
use crate::model::Weights;
use crate::options::GpuWeights;
use crate::{Error, ServeOptions};

/// Bounds the graphs that are kept. The larger a step, the less its launches weigh.
const MOST_GRAPH_ROWS: usize = 256;
/// Room for the page lists of any usual step. A step that needs more has the graphs recorded again.
const BATCH_WORDS: usize = 1 << 22;

/// A card that the model fits, with nothing loaded yet.
pub struct Card {
    gpu: Gpu,
    pages: usize,
    pub limits: Limits,
}

impl Card {
    /// Otherwise says why the model cannot run on a GPU here.
    pub fn find(options: &ServeOptions, weights: &Weights, limits: Limits) -> Result<Self, String> {
        let config = &weights.config;
        if config.mixture.is_some() {
            return Err("experts run only on the CPU".into());
        }
        if options.drafts.are_on() {
            return Err("--speculate and --draft-model run only on the CPU".into());
        }
        let first = weights.layer(0).map_err(|error| error.to_string())?;
        let storage = match options.gpu_weights {
            GpuWeights::Auto => Storage::without_overflow(&first.attention_output),
            GpuWeights::F16 => Storage::F16,
            GpuWeights::Native => Storage::like(&first.experts[0].down),
        };
        let gpu = Gpu::open(config.heads.size, storage).map_err(|error| error.to_string())?;
        let free_bytes = gpu.free_bytes().map_err(|error| error.to_string())?;
        let weight_bytes = memory::weight_bytes(weights, storage).map_err(|error| error.to_string())?;
        let fit = |limits| {
            memory::cache_pages(config, weight_bytes, limits, free_bytes).map(|pages| (pages, limits))
        };
        // Shorter steps need less working memory.
        let (pages, limits) = fit(limits.for_gpu(options)).or_else(|_| fit(limits))?;
        Ok(Self { gpu, pages, limits })
    }
}

/// The order of the fields drops the graphs before their kernels, and the `Gpu` before the buffers.
pub struct CudaDevice {
    /// One for each size of a step that only decodes.
    graphs: HashMap<BatchShape, Graph>,
    gpu: Gpu,
    forward: Forward,
    pages: usize,
    vocabulary: usize,
    tokens: Vec<u32>,
}

impl CudaDevice {
    /// Checks the kernels on this card, loads the model, records its decoding steps and checks one.
    pub fn new(card: Card, weights: &Weights, end_tokens: &[u32]) -> Result<Self, Error> {
        let (Card { gpu, pages, limits }, config) = (card, &weights.config);
        gpu.self_check(config.heads, config.hidden).map_err(failed_self_check)?;
        let mut device = Self {
            forward: Forward::load(&gpu, weights, end_tokens, limits, pages)?,
            gpu,
            graphs: HashMap::new(),
            pages,
            vocabulary: config.vocabulary,
            tokens: Vec::new(),
        };
        device.warm_up(limits)?;
        device.check_replay()?;
        Ok(device)
    }

    /// Spares requests the milliseconds that the first step of each size would otherwise cost.
    fn warm_up(&mut self, limits: Limits) -> Result<(), GpuError> {
        self.gpu.reserve(&mut self.forward.batch, BATCH_WORDS)?;
        self.forward.choose_products(&self.gpu)?;
        let mut step = Step::default();
        for row in 0..limits.slots.min(MOST_GRAPH_ROWS) {
            step.tokens.push(0);
            step.layout.push(0..1, [0]);
            step.outputs.push(Output::greedy(row));
            self.send(&step)?;
            self.graph()?;
        }
        Ok(())
    }

    /// Decodes one token directly, and then another and the first again from the recording.
    fn check_replay(&mut self) -> Result<(), Error> {
        const TOLERANCE: f32 = 0.05;
        let (mut step, last_token) = (Step::default(), self.vocabulary as u32 - 1);
        step.layout.push(0..1, [0]);
        step.outputs.push(Output::greedy(0));
        let mut logits_after = |token, may_replay| {
            step.tokens = vec![token];
            self.run(&step, may_replay).and_then(|()| self.logits(0)).map_err(failed_self_check)
        };
        let (direct, _, replayed) =
            (logits_after(0, false)?, logits_after(last_token, true)?, logits_after(0, true)?);
        if direct.iter().zip(replayed).all(|(direct, replayed)| (direct - replayed).abs() <= TOLERANCE) {
            return Ok(());
        }
        Err(failed_self_check("the model's logits are not finite, or differ when a step is replayed"))
    }

    fn send(&mut self, step: &Step) -> Result<(), GpuError> {
        self.gpu.fill(&mut self.forward.batch, &step.tokens, &step.layout, &step.outputs)
    }

    /// The recording for the shape of the step that was sent last.
    fn graph(&mut self) -> Result<&Graph, GpuError> {
        let shape = self.forward.batch.shape();
        if !self.graphs.contains_key(&shape) {
            self.graphs.retain(|recorded, _| recorded.generation == shape.generation);
        }
        Ok(match self.graphs.entry(shape) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.gpu.record(|| self.forward.launch(&self.gpu))?),
        })
    }

    fn run(&mut self, step: &Step, may_replay: bool) -> Result<(), GpuError> {
        self.send(step)?;
        let shape = self.forward.batch.shape();
        if may_replay && shape.rows == shape.outputs && shape.rows <= MOST_GRAPH_ROWS {
            // SAFETY: `forward` never replaces a buffer, and the graph was recorded at this shape.
            unsafe { self.graph()?.replay() }?;
        } else {
            self.forward.launch(&self.gpu)?;
        }

        // This waits for the step, and so reports its faults, even if it has no outputs.
        self.tokens.resize(shape.outputs, 0);
        self.gpu.download(&self.forward.tokens, 0, &mut self.tokens)
    }

    /// Fetches the logits of an output of the last step.
    pub fn logits(&self, output: usize) -> Result<Vec<f32>, GpuError> {
        let mut logits = vec![0.0; self.vocabulary];
        self.gpu.download(&self.forward.logits, output * self.vocabulary, &mut logits).map(|()| logits)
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
        self.run(step, true).map_err(Error::while_trying_to("run a step on the GPU"))
    }

    fn tokens(&self) -> &[u32] {
        &self.tokens
    }
}
