//! The server's speed for one user, and what a larger batch would still gain.

use super::stream::{ALWAYS, Stream, usual_tpot_ms};
use crate::analysis::findings::prelude::*;

/// A shorter prompt's time is mostly overhead.
const SHORTEST_TELLING_PROMPT: u32 = 200;

#[derive(Clone, Copy, Debug)]
pub struct IdleSpeed {
    pub tpot_ms: f64,
    /// Absent unless a long, new prompt was sent alone.
    pub prefill_ms_per_token: Option<f64>,
    pub ttft_ms: f64,
}

impl IdleSpeed {
    /// Absent unless some step had one user.
    pub fn alone(scope: &Scope) -> Option<Self> {
        let steps: Vec<&Step> = scope.steps.iter().copied().filter(|step| is_lone(step)).collect();
        let ttft_ms = least(all_finished(&steps).filter_map(first_output_ms))?;
        let shortest = all_finished(&steps).filter_map(prompt_tokens).min().unwrap_or(0);
        let per_token =
            all_finished(&steps).filter(|record| record.shared_tokens == 0).filter_map(|record| {
                let more = Some(prompt_tokens(record)? - shortest)
                    .filter(|more| *more >= SHORTEST_TELLING_PROMPT)?;
                Some((first_output_ms(record)? - ttft_ms) / f64::from(more))
            });
        let tpot_ms =
            quantile(steps.iter().filter_map(|step| usual_tpot_ms(&Stream::all(step), ALWAYS)), QUICK)?;
        Some(Self { tpot_ms, prefill_ms_per_token: median(per_token).filter(|ms| *ms > 0.0), ttft_ms })
    }

    /// By what factor throughput would grow if a batch with this TPOT were twice as large. It is 2 while a further
    /// request is free, 1.33 at the knee, where the batch costs as much as the step itself, and then falls to 1.
    pub fn gain_from_doubling(&self, tpot_ms: f64) -> f64 {
        let tpot_ms = tpot_ms.max(self.tpot_ms);
        2.0 * tpot_ms / (2.0 * tpot_ms - self.tpot_ms)
    }
}
