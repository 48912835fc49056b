//! The random choice of a token.

pub(crate) mod cuda;

use crate::math::{exp, sum_of};
use crate::{Cpu, Output};

/// Even a million tokens this unlikely hold a thousandth of the weight. The likeliest weighs one.
const NEGLIGIBLE: f32 = 1e-9;

/// One random choice. The limits apply in this order, and keep all tokens that tie with the last one kept.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Draw {
    /// Above zero.
    pub temperature: f32,
    /// Only this many of the likeliest tokens are kept.
    pub top_k: usize,
    /// Only as many of the likeliest are kept as make up this share of the weight.
    pub top_p: f32,
    /// The random number, from 0 to below 1: the token is the one at which the weights add up to this share.
    pub share: f32,
}

impl Cpu {
    /// Chooses a token from each row of `columns` logits: by its output's draw, or else the greedy one, which also
    /// stands in where no logit gives a weight.
    pub fn choose_tokens(&mut self, logits: &[f32], columns: usize, outputs: &[Output], tokens: &mut [u32]) {
        assert!(logits.len() == tokens.len() * columns && outputs.len() == tokens.len());
        self.argmax(logits, columns, tokens);
        if outputs.iter().all(|output| output.draw.is_none()) {
            return;
        }
        let isa = self.isa;
        self.pool.for_each_chunk(tokens, 1, |index, token, scratch| {
            let Some(draw) = outputs[index].draw else { return };
            let (row, weights) = (&logits[index * columns..][..columns], scratch.take(columns));
            let chosen = isa.vectorize(
                #[inline(always)]
                || draw.choose(row, row[token[0] as usize], weights),
            );
            token[0] = chosen.map_or(token[0], |chosen| chosen as u32);
        });
    }
}

impl Draw {
    #[inline(always)]
    fn choose(self, logits: &[f32], peak: f32, weights: &mut [f32]) -> Option<usize> {
        const RUN: usize = 1024;
        let sharpness = self.temperature.recip();
        for (weight, logit) in weights.iter_mut().zip(logits) {
            *weight = from_floor(NEGLIGIBLE, exp((logit - peak) * sharpness));
        }
        if self.top_k < weights.len() {
            keep_likeliest(weights, self.top_k as f32, |_| 1.0);
        }
        if self.top_p < 1.0 {
            keep_likeliest(weights, self.top_p * total(weights), |weight| weight);
        }
        let mut rest = self.share * total(weights);
        let start = RUN * part_holding(weights, RUN, &mut rest)?;
        Some(start + part_holding(&weights[start..weights.len().min(start + RUN)], 1, &mut rest)?)
    }
}

/// Zero below the floor, and for NaN.
#[inline(always)]
fn from_floor(floor: f32, weight: f32) -> f32 {
    if weight >= floor { weight } else { 0.0 }
}

#[inline(always)]
fn total(weights: &[f32]) -> f32 {
    sum_of(weights, |weight| weight)
}

/// Zeroes the weights below the highest floor that leaves the wanted measure. Sorting would be slower than
/// finding that floor bit by bit: weights are ordered like their bits, and one has 30 of them.
#[inline(always)]
fn keep_likeliest(weights: &mut [f32], wanted: f32, measure: impl Fn(f32) -> f32) {
    let mut floor = 0f32;
    for bit in (0..30).rev() {
        let higher = f32::from_bits(floor.to_bits() | 1 << bit);
        let kept = sum_of(weights, |weight| if weight >= higher { measure(weight) } else { 0.0 });
        if kept >= wanted && kept > 0.0 {
            floor = higher;
        }
    }
    weights.iter_mut().for_each(|weight| *weight = from_floor(floor, *weight));
}

/// The last part with any weight that starts within `rest`, from which it takes the parts before.
#[inline(always)]
fn part_holding(weights: &[f32], part_len: usize, rest: &mut f32) -> Option<usize> {
    let (mut chosen, mut before, mut passed) = (None, 0.0, 0.0);
    for (index, part) in weights.chunks(part_len).enumerate() {
        let weight = if let [only] = part { *only } else { total(part) };
        if weight > 0.0 && passed <= *rest {
            (chosen, before) = (Some(index), passed);
        }
        passed += weight;
    }
    *rest -= before;
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::cpus;

    fn drawn(cpu: &mut Cpu, logits: &[f32], draw: Draw) -> usize {
        let mut token = [0];
        cpu.choose_tokens(
            logits,
            logits.len(),
            &[Output { draw: Some(draw), ..Output::greedy(0) }],
            &mut token,
        );
        token[0] as usize
    }

    #[track_caller]
    fn assert_shares(temperature: f32, top_k: usize, top_p: f32, expected: [f32; 5]) {
        const DRAWS: usize = 1000;
        // Far apart, so that they lie in several runs.
        const PLACES: [usize; 5] = [3, 1023, 1024, 2050, 2499];
        let mut logits = vec![f32::NEG_INFINITY; 2500];
        PLACES.into_iter().zip([0.1f32, 0.4, 0.0, 0.3, 0.2]).for_each(|(at, share)| logits[at] = share.ln());
        for mut cpu in cpus() {
            let mut counts = [0f32; 5];
            for share in (0..DRAWS).map(|draw| draw as f32 / DRAWS as f32).chain([1f32.next_down()]) {
                let token = drawn(&mut cpu, &logits, Draw { temperature, top_k, top_p, share });
                counts[PLACES.binary_search(&token).unwrap()] += 1.0;
            }
            for (count, weight) in counts.into_iter().zip(expected) {
                let error = (count / DRAWS as f32 - weight / total(&expected)).abs();
                assert!(error <= 0.003 * weight.min(1.0), "{counts:?}");
            }
        }
    }

    #[test]
    fn tokens_come_in_their_shares() {
        assert_shares(1.0, usize::MAX, 1.0, [1.0, 4.0, 0.0, 3.0, 2.0]);
        assert_shares(0.5, usize::MAX, 1.0, [1.0, 16.0, 0.0, 9.0, 4.0]);
        assert_shares(1.0, 2, 1.0, [0.0, 4.0, 0.0, 3.0, 0.0]);
        assert_shares(1.0, 50, 1.0, [1.0, 4.0, 0.0, 3.0, 2.0]);
        assert_shares(1.0, usize::MAX, 0.8, [0.0, 4.0, 0.0, 3.0, 2.0]);
        assert_shares(1.0, 3, 0.75, [0.0, 4.0, 0.0, 3.0, 0.0]);
        assert_shares(1.0, usize::MAX, 0.0, [0.0, 4.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn broken_logits_leave_the_greedy_token() {
        let draw = Draw { temperature: 1.0, top_k: 2, top_p: 0.5, share: 0.9 };
        for mut cpu in cpus() {
            assert_eq!(drawn(&mut cpu, &[f32::NAN; 3], draw), 0);
            assert_eq!(drawn(&mut cpu, &[0.0, f32::INFINITY, 0.0], draw), 1);
        }
    }
}
