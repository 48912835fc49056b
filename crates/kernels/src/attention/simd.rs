//! Attention's inner loops in vectors.

use std::f32::consts::LOG2_E;

use bytemuck::cast;

use super::{HalfLine, LINE, Lines, Tile};
use crate::math::{EXP_FLOOR, EXP2_SERIES, ROUNDER};
use crate::pool::Scratch;
use crate::prefetch::prefetch_far;
use crate::simd::Simd;

pub(super) fn attend<'s, S: Simd>(simd: S, tile: &Tile<'_>, scratch: &'s mut Scratch) -> &'s [f32] {
    simd.run(
        #[inline(always)]
        || {
            // A sum waits four cycles for the one before, so one register a query would leave the arithmetic idle.
            if S::IS_WIDE { tile.attend::<2>(simd, scratch) } else { tile.attend::<1>(simd, scratch) }
        },
    )
}

impl<S: Simd> Lines for S {
    type Line = S::Floats;

    #[inline(always)]
    fn load(self, values: &[f32; LINE]) -> Self::Line {
        cast(*values)
    }

    #[inline(always)]
    fn store(self, line: Self::Line) -> [f32; LINE] {
        cast(line)
    }

    #[inline(always)]
    fn accumulate<const Q: usize, const N: usize>(
        self,
        sums: &mut [[Self::Line; N]; Q],
        factors: &[f32],
        stride: usize,
        runs: [&[HalfLine]; N],
        later: [&HalfLine; N],
    ) {
        let len = runs[0].len();
        assert!(factors.len() >= (Q - 1) * stride + len && len.is_multiple_of(2));
        assert!(runs.iter().all(|run| run.len() == len));
        for pair in 0..len / 2 {
            for later in later {
                prefetch_far(std::ptr::from_ref(later).wrapping_add(2 * pair).cast());
            }
            for index in [2 * pair, 2 * pair + 1] {
                let mut lines = [self.floats(0.0); N];
                for (line, run) in lines.iter_mut().zip(runs) {
                    // SAFETY: by the assertions, every run has `len` lines.
                    *line = self.widen_halves(unsafe { run.get_unchecked(index) });
                }
                for (query, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: by the assertions, every query has `len` factors.
                    let factor = self.floats(*unsafe { factors.get_unchecked(query * stride + index) });
                    for (sum, &line) in sums.iter_mut().zip(&lines) {
                        *sum = self.mul_add(factor, line, *sum);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn exponentiate(self, scores: &mut [[f32; LINE]], peak: &mut f32) -> f32 {
        let mut peaks = self.floats(*peak);
        for line in scores.iter() {
            peaks = self.max(peaks, self.load(line));
        }
        *peak = reduce(cast(peaks), |a, b| if a > b { a } else { b });
        let (shift, mut totals) = (self.floats(*peak), self.floats(0.0));
        for line in scores {
            let weights = exp(self, self.sub(self.load(line), shift));
            totals = self.add(totals, weights);
            *line = self.store(weights);
        }
        reduce(cast(totals), |a, b| a + b)
    }

    #[inline(always)]
    fn prefetch(self, lines: &[HalfLine]) {
        lines.chunks(2).for_each(|cache_line| prefetch_far(cache_line.as_ptr().cast()));
    }
}

#[inline(always)]
fn reduce(mut lanes: [f32; LINE], join: impl Fn(f32, f32) -> f32) -> f32 {
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = join(lanes[lane], lanes[width + lane]);
        }
    }
    lanes[0]
}

/// [`crate::math::exp`] for values up to zero.
#[inline(always)]
fn exp<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    let (log2_e, rounder) = (simd.floats(LOG2_E), simd.floats(ROUNDER));
    let rounded = simd.mul_add(x, log2_e, rounder);
    let fraction = simd.mul_sub(x, log2_e, simd.sub(rounded, rounder));
    let mut series = simd.floats(EXP2_SERIES[0]);
    for &term in &EXP2_SERIES[1..] {
        series = simd.mul_add(series, fraction, simd.floats(term));
    }
    let value = simd.add_integers(cast(series), simd.shift_left(cast(rounded), 23));
    simd.zero_below(cast(value), x, EXP_FLOOR)
}
