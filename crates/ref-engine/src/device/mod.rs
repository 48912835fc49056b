//! Where a model runs. A device holds the weights and the cache, and executes one whole step at a time.
//!
//! It knows nothing of requests or slots: the scheduler decides which pages each sequence uses.

mod cpu;
mod cuda;
mod simulated;

use kernels::{BatchLayout, Cpu, Isa, Output, PAGE_CELLS};

pub use self::cpu::CpuDevice;
pub use self::cuda::{Card, CudaDevice};
use self::simulated::SimulatedDevice;
use crate::model::Model;
use crate::options::DeviceChoice;
use crate::{Error, ServeOptions, note};

const DEFAULT_CONTEXT: usize = 32_768;
const DEFAULT_CACHE_BYTES: usize = 8 << 30;

/// The work of one forward pass: a row for each token, prompt and decoding ones alike.
#[derive(Default)]
pub struct Step {
    /// Each row's token, below the vocabulary's size.
    pub tokens: Vec<u32>,
    /// Each row's sequence, position and cell. No two rows write the same cell, but a sequence may read
    /// pages that another writes in this very step, so each layer stores all rows before it attends. A cell
    /// that is masked may hold anything that an earlier step left there.
    pub layout: BatchLayout,
    /// The rows after which a token is chosen, in rising order, at most one a sequence. May be empty.
    pub outputs: Vec<Output>,
    /// How many requests begin in this step.
    pub admitted: usize,
}

pub trait Device: Send {
    /// What runs the model, for the note at start-up.
    fn describe(&self) -> String;

    /// How many pages the cache has: at least one context's worth.
    fn pages(&self) -> usize;

    /// Writes every row's keys and values to the cache and computes the outputs. An error stops the engine.
    fn execute(&mut self, step: &Step) -> Result<(), Error>;

    /// The token of each output of the last step.
    fn tokens(&self) -> &[u32];
}

/// The bounds within which a device's steps stay.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Positions in a sequence.
    pub context: usize,
    /// Sequences, and so outputs, in a step.
    pub slots: usize,
    /// Prompt rows in a step. Each sequence may add one decoding row.
    pub prefill_rows: usize,
    /// The cache's size, where the user has set it.
    pub cells: Option<usize>,
}

impl Limits {
    pub fn new(options: &ServeOptions, model: &Model) -> Result<Self, Error> {
        let context = options
            .ctx
            .unwrap_or(model.max_context.min(DEFAULT_CONTEXT).min(options.kv_cells.unwrap_or(usize::MAX)));
        if context > model.max_context {
            return Err(Error::usage(format!(
                "--ctx {context} is more than the model's limit of {}; lower it or leave it out",
                model.max_context
            )));
        }
        if options.kv_cells.is_some_and(|cells| cells < context) {
            return Err(Error::usage(format!(
                "--kv-cells must hold at least one context of {context} tokens; raise it or lower --ctx"
            )));
        }
        let prefill_rows = if options.faults.no_chunked_prefill { context } else { options.prefill_chunk };
        Ok(Self { context, slots: options.slots, prefill_rows, cells: options.kv_cells })
    }

    /// The pages that the user asked for, or else a full context for as many slots as `budget_bytes` allows.
    pub fn pages(&self, cell_bytes: usize, budget_bytes: usize) -> usize {
        let one_slot = self.context.div_ceil(PAGE_CELLS);
        let affordable = (budget_bytes / (cell_bytes * PAGE_CELLS)).clamp(one_slot, one_slot * self.slots);
        self.cells.map_or(affordable, |cells| cells.div_ceil(PAGE_CELLS))
    }
}

/// Loads the model onto the device that the options choose.
pub fn open(options: &ServeOptions, model: &Model, limits: Limits) -> Result<Box<dyn Device>, Error> {
    let card = match (&model.weights, options.device) {
        (None, _) | (_, DeviceChoice::Cpu) => None,
        (Some(weights), DeviceChoice::Cuda) => Some(Card::find(weights, limits).map_err(|cause| {
            Error::runtime(format!("cannot use --device cuda: {cause}; --device cpu needs no GPU"))
        })?),
        (Some(weights), DeviceChoice::Auto) => Card::find(weights, limits)
            .inspect(|_| note("--device auto chose the GPU: the model fits its free memory"))
            .inspect_err(|reason| note(format_args!("--device auto chose the CPU: {reason}")))
            .ok(),
    };
    let device: Box<dyn Device> = match (&model.weights, card) {
        (None, _) => Box::new(SimulatedDevice::new(options.cost, limits.pages(1, DEFAULT_CACHE_BYTES / 8))),
        (Some(weights), Some(card)) => Box::new(CudaDevice::new(card, weights, &model.end_tokens, limits)?),
        (Some(weights), None) => {
            let cpu = Cpu::new(options.threads.unwrap_or_else(crate::cores), Isa::detect())
                .map_err(Error::while_trying_to("start as many compute threads as --threads asks for"))?;
            let pages =
                limits.pages(weights.config.heads.cell_bytes(weights.config.layers), DEFAULT_CACHE_BYTES);
            let mut device = CpuDevice::new(cpu, weights, &model.end_tokens, pages)?;
            device.rehearse(limits);
            Box::new(device)
        }
    };
    note(format_args!(
        "{} on {}: {} slots of {} tokens",
        options.model,
        device.describe(),
        limits.slots,
        limits.context
    ));
    let cells = device.pages() * PAGE_CELLS;
    if cells < limits.slots * limits.context && options.kv_cells.is_none() {
        note(format_args!(
            "The cache holds {cells} tokens: {} requests that set no output limit. --kv-cells raises that.",
            cells / limits.context
        ));
    }
    Ok(device)
}
