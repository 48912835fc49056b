//! The model on the CPU, and its draft model on the same threads.

mod buffers;
mod experts;
mod network;

use kernels::{Cpu, Output, PAGE_CELLS};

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
}

impl CpuDevice {
    pub fn new(mut cpu: Cpu, weights: &Weights, end_tokens: &[u32], pages: usize) -> Result<Self, Error> {
        let network = Network::new(&mut cpu, weights, end_tokens, pages)?;
        Ok(Self { cpu, network, draft: None, pages, idle_pages: pages })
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
        let Some(row) = rows.checked_sub(1) else { return };
        let outputs = vec![Output::greedy(row)];
        let mut step = Step { tokens: vec![0; rows], outputs, ..Step::default() };
        step.layout.push(0..rows, 0..rows.div_ceil(PAGE_CELLS) as u32);
        self.network.run(&mut self.cpu, &step);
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
