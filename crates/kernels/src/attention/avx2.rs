//! Attention's inner loops with AVX2, FMA and F16C.

use std::arch::x86_64::*;
use std::f32::consts::LOG2_E;
use std::mem::transmute;

use super::{HalfLine, LINE, Lines, Tile};
use crate::math::{EXP_FLOOR, EXP2_SERIES, ROUNDER};
use crate::pool::Scratch;

/// Made only in `attend`, so that holding one proves that the processor has the features.
#[derive(Clone, Copy)]
struct Avx2;

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn attend<'s>(tile: &Tile<'_>, scratch: &'s mut Scratch) -> &'s [f32] {
    tile.attend(Avx2, scratch)
}

impl Lines for Avx2 {
    type Line = [__m256; 2];

    #[inline(always)]
    fn load(self, values: &[f32; LINE]) -> Self::Line {
        // SAFETY: both types are 16 floats.
        unsafe { transmute(*values) }
    }

    #[inline(always)]
    fn store(self, line: Self::Line) -> [f32; LINE] {
        // SAFETY: both types are 16 floats.
        unsafe { transmute(line) }
    }

    #[inline(always)]
    fn accumulate<const Q: usize>(
        self,
        sums: &mut [Self::Line; Q],
        factors: &[f32],
        stride: usize,
        lines: &[HalfLine],
        later: &HalfLine,
    ) {
        assert!(factors.len() >= (Q - 1) * stride + lines.len() && lines.len().is_multiple_of(2));
        for (pair, lines) in lines.as_chunks::<2>().0.iter().enumerate() {
            // SAFETY: `self` proves the features, a line is two runs of 8 halves, the assertion covers every
            // factor, and a prefetch may name any address.
            unsafe {
                _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(later).wrapping_add(2 * pair).cast());
                for (index, line) in (2 * pair..).zip(lines) {
                    let low = _mm256_cvtph_ps(_mm_loadu_si128(line.as_ptr().cast()));
                    let high = _mm256_cvtph_ps(_mm_loadu_si128(line.as_ptr().add(8).cast()));
                    for (query, sums) in sums.iter_mut().enumerate() {
                        let factor = _mm256_set1_ps(*factors.get_unchecked(query * stride + index));
                        *sums =
                            [_mm256_fmadd_ps(factor, low, sums[0]), _mm256_fmadd_ps(factor, high, sums[1])];
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn exponentiate(self, scores: &mut [[f32; LINE]], peak: &mut f32) -> f32 {
        // SAFETY: `self` proves the features.
        unsafe { exponentiate(scores, peak) }
    }

    #[inline(always)]
    fn prefetch(self, lines: &[HalfLine]) {
        for cache_line in lines.chunks(2) {
            // SAFETY: `self` proves the features.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(cache_line.as_ptr().cast()) };
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn exponentiate(scores: &mut [[f32; LINE]], peak: &mut f32) -> f32 {
    let mut peaks = [_mm256_set1_ps(*peak); 2];
    for line in scores.iter() {
        let [low, high] = Avx2.load(line);
        peaks = [_mm256_max_ps(peaks[0], low), _mm256_max_ps(peaks[1], high)];
    }
    *peak = reduce(peaks, |a, b| _mm256_max_ps(a, b));
    let shift = _mm256_set1_ps(*peak);
    let mut totals = [_mm256_setzero_ps(); 2];
    for line in scores {
        let [low, high] = Avx2.load(line);
        let weights = [exp(_mm256_sub_ps(low, shift)), exp(_mm256_sub_ps(high, shift))];
        totals = [_mm256_add_ps(totals[0], weights[0]), _mm256_add_ps(totals[1], weights[1])];
        *line = Avx2.store(weights);
    }
    reduce(totals, |a, b| _mm256_add_ps(a, b))
}

#[inline]
#[target_feature(enable = "avx2")]
fn reduce(line: [__m256; 2], join: impl Fn(__m256, __m256) -> __m256) -> f32 {
    let eight = join(line[0], line[1]);
    let four = join(eight, _mm256_permute2f128_ps::<1>(eight, eight));
    let two = join(four, _mm256_permute_ps::<0b01_00_11_10>(four));
    _mm256_cvtss_f32(join(two, _mm256_permute_ps::<0b10_11_00_01>(two)))
}

/// [`crate::exp`] for values up to zero.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn exp(x: __m256) -> __m256 {
    let (log2_e, rounder) = (_mm256_set1_ps(LOG2_E), _mm256_set1_ps(ROUNDER));
    let rounded = _mm256_fmadd_ps(x, log2_e, rounder);
    let fraction = _mm256_fmsub_ps(x, log2_e, _mm256_sub_ps(rounded, rounder));
    let mut series = _mm256_set1_ps(EXP2_SERIES[0]);
    for &term in &EXP2_SERIES[1..] {
        series = _mm256_fmadd_ps(series, fraction, _mm256_set1_ps(term));
    }
    let exponent = _mm256_slli_epi32::<23>(_mm256_castps_si256(rounded));
    let value = _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(series), exponent));
    _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(x, _mm256_set1_ps(EXP_FLOOR)), value)
}
