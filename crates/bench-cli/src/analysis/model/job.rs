//! A request inside a modelled worker. Times are in milliseconds.

use super::cache::Segment;
use crate::data::costs::Work;

#[derive(Clone, Debug, Default)]
pub struct Job {
    pub id: usize,
    /// Its prompt, and after a preemption its answer so far.
    pub path: Vec<Segment>,
    pub prompt: u64,
    pub output: u64,
    /// The steps that it takes to make that answer.
    pub steps: u64,
    /// How much of the prompt repeats another.
    pub shared: u64,
    /// What it need not compute. Unless that is given, the cache decides when the job is first scheduled.
    pub cached: Option<u64>,
    pub arrived_ms: f64,
    /// When the scheduler first had the chance to take it, and when it did.
    pub seen_ms: f64,
    pub scheduled_ms: Option<f64>,
    /// When its steps ended: all of them, or the first and the last.
    pub token_times_ms: Vec<f64>,
    pub steps_done: u64,
    /// All that the worker had done when it arrived, when its first token came, and when it ended.
    pub work_at_arrival: Work,
    pub work_at_first: Work,
    pub work_at_end: Work,
    /// The part of its context that is in the cache.
    pub computed: u64,
    /// While it decodes, the number of the worker's step from which `steps_done` is out of date.
    pub decodes_from: u64,
}

impl Job {
    /// What each step after the first gives it.
    pub fn tokens_per_step(&self) -> f64 {
        if self.steps > 1 { (self.output - 1) as f64 / (self.steps - 1) as f64 } else { 1.0 }
    }

    pub fn made(&self) -> f64 {
        if self.steps_done == 0 { 0.0 } else { 1.0 + (self.steps_done - 1) as f64 * self.tokens_per_step() }
    }

    /// While it decodes, the number of the worker's step after its last.
    pub fn ends_before(&self) -> u64 {
        self.decodes_from + self.steps.saturating_sub(self.steps_done)
    }
}
