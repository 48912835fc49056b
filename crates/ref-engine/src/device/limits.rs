//! The sizes that a device is set up for.

use kernels::PAGE_CELLS;

use crate::model::Model;
use crate::{Error, ServeOptions};

const DEFAULT_CONTEXT: usize = 32_768;
/// A CPU is as fast with this many prompt rows as with more.
const CPU_PREFILL_ROWS: usize = 256;
/// An H100 needs about this many to be kept busy.
const GPU_PREFILL_ROWS: usize = 2048;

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
        let prefill_rows = if options.faults.no_chunked_prefill {
            context
        } else {
            options.prefill_chunk.unwrap_or(CPU_PREFILL_ROWS)
        };
        Ok(Self { context, slots: options.slots, prefill_rows, cells: options.kv_cells })
    }

    /// The same, but with a GPU's default where the user has left the prompt rows open.
    pub fn for_gpu(self, options: &ServeOptions) -> Self {
        let is_open = options.prefill_chunk.is_none() && !options.faults.no_chunked_prefill;
        Self { prefill_rows: if is_open { GPU_PREFILL_ROWS } else { self.prefill_rows }, ..self }
    }

    /// The pages that the user asked for, or else a full context for as many slots as `budget_bytes` allows.
    pub fn pages(&self, cell_bytes: usize, budget_bytes: usize) -> usize {
        let one_slot = self.context.div_ceil(PAGE_CELLS);
        let affordable = (budget_bytes / (cell_bytes * PAGE_CELLS)).clamp(one_slot, one_slot * self.slots);
        self.cells.map_or(affordable, |cells| cells.div_ceil(PAGE_CELLS))
    }
}
