//! A device that takes as long as its cost model says, and computes nothing.

use std::thread;
use std::time::{Duration, Instant};

use kernels::PAGE_CELLS;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Device, Step};
use crate::Error;
use crate::options::CostModel;
use crate::text::words::END;

/// A step that starts within this time of the last one's end follows it without a gap, as on a GPU whose
/// host prepares the next step meanwhile. A late wake-up therefore does not lower the model's rate.
const OVERLAP: Duration = Duration::from_millis(2);

pub struct SimulatedDevice {
    cost: CostModel,
    pages: usize,
    random: ChaCha8Rng,
    busy_until: Instant,
    /// How many prompts have been begun, which is what drift grows with.
    prompts: usize,
    tokens: Vec<u32>,
}

impl SimulatedDevice {
    pub fn new(cost: CostModel, pages: usize) -> Self {
        Self {
            cost,
            pages,
            random: ChaCha8Rng::seed_from_u64(0),
            busy_until: Instant::now(),
            prompts: 0,
            tokens: Vec::new(),
        }
    }

    fn duration(&mut self, step: &Step) -> Duration {
        let (cost, mut ms) = (self.cost, self.cost.step_ms);
        let slowdown = 1.0 + cost.drift * self.prompts as f64;
        for sequence in step.layout.sequences() {
            let rows = sequence.rows.len() as f64;
            let own_cells = sequence.position as f64 + (rows + 1.0) / 2.0;
            let cells = if step.layout.visits_masked() {
                (sequence.pages.len() * PAGE_CELLS) as f64
            } else {
                own_cells
            };
            ms += if sequence.rows.len() == 1 { cost.decode_ms } else { rows * cost.prefill_ms };
            ms += rows * cells * cost.attention_ms / 1e6;
        }
        self.prompts += step.admitted;
        let noise = 1.0 + cost.noise * self.random.random_range(-1.0..=1.0);
        Duration::from_secs_f64((ms * slowdown * noise / 1e3).min(u32::MAX.into()))
    }
}

impl Device for SimulatedDevice {
    fn describe(&self) -> String {
        let CostModel { step_ms, prefill_ms, decode_ms, attention_ms, .. } = self.cost;
        format!(
            "a simulated device ({step_ms} ms a step + {prefill_ms} a prompt token + {decode_ms} a decoding request \
             + {attention_ms} a million cells attended)"
        )
    }

    fn pages(&self) -> usize {
        self.pages
    }

    fn execute(&mut self, step: &Step) -> Result<(), Error> {
        let start = if self.busy_until.elapsed() < OVERLAP { self.busy_until } else { Instant::now() };
        self.busy_until = start + self.duration(step);
        self.tokens.clear();
        self.tokens.extend(step.outputs.iter().map(|output| {
            let seed = step.tokens[output.row] ^ step.layout.positions()[output.row].rotate_left(12);
            let Some(draw) = output.draw else { return (seed.wrapping_mul(0x9e37_79b9) >> 8) % END };
            // The end does not depend on the draw's settings, so that no temperature changes an answer's length.
            let ends = output.may_end
                && ChaCha8Rng::seed_from_u64(seed.into()).random_range(0..self.cost.answer_tokens) == 0;
            if ends { END } else { (f64::from(draw.share) * f64::from(END)) as u32 }
        }));
        thread::sleep(self.busy_until.saturating_duration_since(Instant::now()));
        Ok(())
    }

    fn tokens(&self) -> &[u32] {
        &self.tokens
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ServeOptions;

    const COSTS: &str = "--sim-step-ms 10 --sim-prefill-ms 0.5 --sim-decode-ms 2 --sim-attention-ms 1000";

    /// The times of a step with 15 prompt tokens and one decoding request, repeated.
    fn microseconds(flags: &str, is_unified: bool) -> impl Iterator<Item = u128> {
        let mut device =
            SimulatedDevice::new(ServeOptions::from_flags(&format!("{COSTS} {flags}")).unwrap().cost, 10);
        let mut step = Step { admitted: 1, ..Step::default() };
        step.layout.reset(is_unified);
        step.layout.push(0..15, 0..10);
        step.layout.push(79..80, (0..10).rev());
        std::iter::repeat_with(move || (device.duration(&step).as_nanos() + 500) / 1000)
    }

    #[test]
    fn a_step_costs_what_the_model_states() {
        assert_eq!(microseconds("", false).next(), Some(10_000 + 7_500 + 2_000 + 120 + 80));
        assert_eq!(microseconds("", true).next(), Some(10_000 + 7_500 + 2_000 + 16 * 160));
    }

    #[test]
    fn drift_grows_with_each_prompt_and_noise_keeps_its_bounds() {
        assert!(microseconds("--sim-drift 10%", false).take(3).eq([19_700, 21_670, 23_640]));
        let noisy: Vec<_> = microseconds("--sim-noise 10%", false).take(200).collect();
        assert!((17_730..18_000).contains(noisy.iter().min().unwrap()));
        assert!((21_400..=21_670).contains(noisy.iter().max().unwrap()));
    }
}
