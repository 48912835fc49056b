//! The model on the CPU, and its draft model on the same threads.

mod buffers;
mod experts;
mod network;

use std::time::Instant;

use kernels::{Cpu, Output, PAGE_CELLS};

use super::interface::USUAL_ROW_COST;
use super::{Device, Limits, Step};
use crate::Error;
use crate::model::{Config, Weights};
use network::Network;

pub struct CpuDevice {
    cpu: Cpu,
    network: Network,
    draft: Option<Network>,
    pages: usize,
    idle_pages: usize,
    row_cost: f64,
}

impl CpuDevice {
    pub fn new(mut cpu: Cpu, weights: &Weights, end_tokens: &[u32], pages: usize) -> Result<Self, Error> {
        let network = Network::new(&mut cpu, weights, end_tokens, pages)?;
        Ok(Self { cpu, network, draft: None, pages, idle_pages: pages, row_cost: USUAL_ROW_COST })
    }

    /// Its cache has the same pages as the model's.
    pub fn add_draft(&mut self, weights: &Weights, end_tokens: &[u32]) -> Result<(), Error> {
        self.draft = Some(Network::new(&mut self.cpu, weights, end_tokens, self.pages)?);
        Ok(())
    }

    /// A page takes memory once it is written, so a cache that kept every prefix would come to take all of its size.
    pub fn keep_idle_prefixes_within(&mut self, bytes: usize) {
        let Config { heads, layers, .. } = self.network.config;
        self.idle_pages = bytes / (PAGE_CELLS * heads.cell_bytes(layers));
    }

    /// Runs a prompt's step, so that the first request does not pay for cold code and buffers.
    pub fn warm_up(&mut self, limits: Limits) {
        /// Bounds the warm-up. A model that needs more for one step is so slow that a cold start does not show.
        const MOST_MULTIPLICATIONS: usize = 1 << 32;
        let affordable = MOST_MULTIPLICATIONS / self.network.config.layer_weights();
        let rows = limits.prefill_rows.min(limits.context).min(affordable);
        if let Some(last) = rows.checked_sub(1) {
            self.time_step(rows, last);
        }
    }

    /// How many guesses pay depends on the processor's arithmetic against its memory, and on the weights' format.
    pub fn time_rows(&mut self, limits: Limits) {
        /// About as many as a good draft has. The quickest of so many tries is free of a busy machine's pauses.
        const ROWS: usize = 8;
        const TRIES: usize = 3;
        /// Beyond these, the times are more likely noise than the truth.
        const PLAUSIBLE: (f64, f64) = (0.02, 0.5);
        if limits.context < ROWS {
            return;
        }
        let [one, many] =
            [1, ROWS].map(|rows| (0..TRIES).map(|_| self.time_step(rows, 0)).fold(f64::MAX, f64::min));
        let each = (many - one) / (ROWS - 1) as f64;
        self.row_cost = (each / (one - each).max(f64::EPSILON)).clamp(PLAUSIBLE.0, PLAUSIBLE.1);
    }

    /// The seconds for a new sequence of so many rows, with an output for each from `first_output` on.
    fn time_step(&mut self, rows: usize, first_output: usize) -> f64 {
        let outputs = (first_output..rows).map(Output::greedy).collect();
        let mut step = Step { tokens: vec![0; rows], outputs, ..Step::default() };
        step.layout.push(0..rows, 0..rows.div_ceil(PAGE_CELLS) as u32);
        let began = Instant::now();
        self.network.run(&mut self.cpu, &step);
        began.elapsed().as_secs_f64()
    }

    #[cfg(test)]
    pub fn logits(&self, output: usize) -> &[f32] {
        self.network.logits(output)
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
        self.network.run(&mut self.cpu, step);
        Ok(())
    }

    fn tokens(&self) -> &[u32] {
        self.network.tokens()
    }

    fn row_cost(&self) -> f64 {
        self.row_cost
    }

    fn draft_cost(&self) -> Option<f64> {
        let weights = |Network { config, .. }: &Network| {
            (config.layer_weights() + config.vocabulary * config.hidden) as f64
        };
        Some(weights(self.draft.as_ref()?) / weights(&self.network))
    }

    fn draft(&mut self, step: &Step) -> &[u32] {
        let Some(draft) = &mut self.draft else { return &[] };
        draft.run(&mut self.cpu, step);
        draft.tokens()
    }
}
