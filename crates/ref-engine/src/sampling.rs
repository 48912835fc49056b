//! A request's sampling settings. The device makes the choice.

use kernels::Draw;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Has its own random numbers, so that a seed gives the same answer in any batch.
pub struct Sampler {
    settings: Draw,
    random: ChaCha8Rng,
}

impl Sampler {
    /// `None` where the settings leave only the greedy token.
    pub fn new(temperature: f32, top_k: Option<usize>, top_p: f32, seed: u64) -> Option<Self> {
        let top_k = top_k.unwrap_or(usize::MAX);
        let is_random = temperature > 1e-5 && top_k > 1 && top_p > 0.0;
        let settings = Draw { temperature, top_k, top_p, share: 0.0 };
        is_random.then(|| Self { settings, random: ChaCha8Rng::seed_from_u64(seed) })
    }

    /// For the answer's token with that number, however often it is asked for.
    pub fn draw(&mut self, number: usize) -> Draw {
        self.random.set_word_pos(number as u128);
        Draw { share: self.random.random(), ..self.settings }
    }
}
