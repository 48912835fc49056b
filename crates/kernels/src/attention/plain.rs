//! Attention's inner loops in plain Rust.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{HalfLine, LINE, Lines};
use crate::math::{exp, max};

#[derive(Clone, Copy)]
pub(super) struct Plain;

impl Lines for Plain {
    type Line = [f32; LINE];

    fn load(self, values: &[f32; LINE]) -> Self::Line {
        *values
    }

    fn store(self, line: Self::Line) -> [f32; LINE] {
        line
    }

    fn accumulate<const Q: usize, const N: usize>(
        self,
        sums: &mut [[Self::Line; N]; Q],
        factors: &[f32],
        stride: usize,
        runs: [&[HalfLine]; N],
        _later: [&HalfLine; N],
    ) {
        let mut values = [0.0; LINE];
        for (run, lines) in runs.into_iter().enumerate() {
            for (index, line) in lines.iter().enumerate() {
                line.map(f16::from_bits).convert_to_f32_slice(&mut values);
                for (query, sums) in sums.iter_mut().enumerate() {
                    let factor = factors[query * stride + index];
                    sums[run].iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
                }
            }
        }
    }

    fn exponentiate(self, scores: &mut [[f32; LINE]], peak: &mut f32) -> f32 {
        let scores = scores.as_flattened_mut();
        *peak = peak.max(max(scores));
        scores.iter_mut().for_each(|score| *score = exp(*score - *peak));
        scores.iter().sum()
    }
}
