//! What the scheduler hands a device, and what it gets back.

use kernels::{BatchLayout, Output};

use crate::Error;

/// That of a processor with AVX-512, which is assumed where it is not timed.
pub const USUAL_ROW_COST: f64 = 0.15;

/// The work of one forward pass: a row for each token, prompt and decoding ones alike.
#[derive(Default)]
pub struct Step {
    /// Each row's token, below the vocabulary's size.
    pub tokens: Vec<u32>,
    /// Each row's sequence, position and cell. No two rows write the same cell, but a sequence may read
    /// pages that another writes in this very step, so each layer stores all rows before it attends. A cell
    /// that is masked may hold anything that an earlier step left there.
    pub layout: BatchLayout,
    /// The rows after which a token is chosen, in rising order. May be empty. Only drafts give a sequence several.
    pub outputs: Vec<Output>,
    /// How many requests begin in this step.
    pub admitted: usize,
}

impl Step {
    /// `visits_masked` is as for its layout.
    pub fn clear(&mut self, visits_masked: bool) {
        self.tokens.clear();
        self.outputs.clear();
        self.layout.reset(visits_masked);
        self.admitted = 0;
    }
}

pub trait Device: Send {
    /// What runs the model, for the note at start-up.
    fn describe(&self) -> String;

    /// How many pages the cache has: at least one context's worth.
    fn pages(&self) -> usize;

    /// How many of them are worth keeping for prefixes that no request uses.
    fn idle_pages(&self) -> usize {
        self.pages()
    }

    /// Readies the thread that will run all steps.
    fn enter_thread(&self) {}

    /// Writes every row's keys and values to the cache and computes the outputs. An error stops the engine.
    fn execute(&mut self, step: &Step) -> Result<(), Error>;

    /// The token of each output of the last step.
    fn tokens(&self) -> &[u32];

    /// What a row adds to a step, as a share of one that only reads the weights.
    fn row_cost(&self) -> f64 {
        USUAL_ROW_COST
    }

    /// What a step of its draft model costs, as a share of the model's.
    fn draft_cost(&self) -> Option<f64> {
        None
    }

    /// Executes a step on the draft model, and gives its outputs' tokens.
    fn draft(&mut self, _step: &Step) -> &[u32] {
        &[]
    }
}
