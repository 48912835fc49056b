//! What the scheduler hands a device, and what it gets back.

use kernels::{BatchLayout, Output};

use crate::Error;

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
}
