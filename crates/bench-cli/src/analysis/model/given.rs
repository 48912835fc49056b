//! What is known of a pool before its timing is looked at.

use crate::data::deployment::Deployment;

/// Prompts that are placed a round early do not overfill a cache by this factor.
const OVERFULL: f64 = 1.5;

#[derive(Clone, Copy)]
pub struct Given {
    pub stated: Deployment,
    pub workers: usize,
    /// The replies name each request's worker.
    pub are_told: bool,
    /// Another pool has computed its prompts.
    pub only_decodes: bool,
}

impl Given {
    /// Whether a worker that was seen to hold `most` can have that limit. Timing may put all workers' requests on one.
    pub fn bears_out(&self, limit: f64, most: f64) -> bool {
        most < limit * OVERFULL * if self.are_told { 1.0 } else { self.workers as f64 }
    }
}
