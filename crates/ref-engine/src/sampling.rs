//! Draws a token from logits.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// One request's settings and its own random numbers, so that a seed gives the same answer in any batch.
pub struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    random: ChaCha8Rng,
}

/// Working memory that all requests share.
#[derive(Default)]
pub struct Candidates {
    weights: Vec<f32>,
    kept: Vec<(f32, u32)>,
}

impl Sampler {
    /// `None` where the settings leave only the greedy token.
    pub fn new(temperature: f32, top_k: Option<usize>, top_p: f32, seed: u64) -> Option<Self> {
        let top_k = top_k.unwrap_or(usize::MAX);
        let is_random = temperature > 1e-5 && top_k > 1 && top_p > 0.0;
        is_random.then(|| Self { temperature, top_k, top_p, random: ChaCha8Rng::seed_from_u64(seed) })
    }

    pub fn draw(&mut self, logits: &[f32], Candidates { weights, kept }: &mut Candidates) -> u32 {
        /// Even a million tokens this unlikely hold a thousandth of the weight.
        const NEGLIGIBLE: f32 = 1e-9;
        let (peak, sharpness) =
            (logits.iter().copied().fold(f32::NEG_INFINITY, f32::max), self.temperature.recip());
        weights.clear();
        weights.extend(logits.iter().map(|logit| kernels::exp((logit - peak) * sharpness)));
        kept.clear();
        kept.extend(weights.iter().copied().zip(0..).filter(|&(weight, _)| weight > NEGLIGIBLE));

        let likelier_first = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        if self.top_k < kept.len() {
            kept.select_nth_unstable_by(self.top_k, likelier_first);
            kept.truncate(self.top_k);
        }
        if self.top_p < 1.0 {
            let (total, top_p) = (total_weight(kept), f64::from(self.top_p));
            // Tokens below this weight cannot add up to the tail that is cut, so they need no sorting.
            let floor = total * (1.0 - top_p) / kept.len() as f64;
            kept.retain(|&(weight, _)| f64::from(weight) >= floor);
            kept.sort_unstable_by(likelier_first);
            kept.truncate(index_reaching(kept, total * top_p) + 1);
        }
        let chosen = index_reaching(kept, total_weight(kept) * self.random.random::<f64>());
        kept.get(chosen).map_or(0, |&(_, token)| token)
    }
}

fn total_weight(candidates: &[(f32, u32)]) -> f64 {
    candidates.iter().map(|&(weight, _)| f64::from(weight)).sum()
}

/// The first candidate at which the weights add up to `target`, or the last.
fn index_reaching(candidates: &[(f32, u32)], mut target: f64) -> usize {
    let reached = candidates.iter().position(|&(weight, _)| {
        target -= f64::from(weight);
        target <= 0.0
    });
    reached.unwrap_or(candidates.len().saturating_sub(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_shares(temperature: f32, top_k: Option<usize>, top_p: f32, expected: [f32; 5]) {
        const DRAWS: usize = 20_000;
        let logits = [0.1, 0.4, 0.0, 0.3, 0.2].map(f32::ln);
        let (mut sampler, mut counts) = (Sampler::new(temperature, top_k, top_p, 7).unwrap(), [0.0; 5]);
        (0..DRAWS).for_each(|_| counts[sampler.draw(&logits, &mut Candidates::default()) as usize] += 1.0);
        let total: f32 = expected.iter().sum();
        for (count, weight) in counts.into_iter().zip(expected) {
            assert!((count / DRAWS as f32 - weight / total).abs() <= 0.01 * weight.min(1.0), "{counts:?}");
        }
    }

    #[test]
    fn tokens_come_in_their_shares() {
        assert_shares(1.0, None, 1.0, [1.0, 4.0, 0.0, 3.0, 2.0]);
        assert_shares(0.5, None, 1.0, [1.0, 16.0, 0.0, 9.0, 4.0]);
        assert_shares(1.0, Some(2), 1.0, [0.0, 4.0, 0.0, 3.0, 0.0]);
        assert_shares(1.0, None, 0.8, [0.0, 4.0, 0.0, 3.0, 2.0]);
    }

    #[test]
    fn broken_logits_still_give_a_token() {
        let mut sampler = Sampler::new(1.0, Some(2), 0.5, 7).unwrap();
        assert_eq!(sampler.draw(&[f32::NAN; 3], &mut Candidates::default()), 0);
    }
}
