//! Holds the kernels against the CPU: at start-up on each card, and at many more shapes in the tests.

use half::f16;

use super::{Batch, Buffer, Gpu, GpuError, Half, Result};
use crate::attention::cuda::AttentionCase;
use crate::{BatchLayout, Cpu, Heads, Isa, Output, PAGE_CELLS};

/// Twice the rounding of an f16.
pub const HALF_TOLERANCE: f32 = 1e-3;

impl Gpu {
    /// Runs every operation on seeded values, at a model's heads and hidden size, and compares it with the CPU.
    pub fn self_check(&self, heads: Heads, hidden: usize) -> Result<()> {
        self.check_embedding(5, hidden)?;
        self.check_rms_norm(5, hidden)?;
        self.check_swiglu(5, hidden)?;
        self.check_argmax(5003)?;
        self.check_sample(1503)?;
        for tokens in [1, 19] {
            self.check_matmul(tokens, 72, hidden)?;
        }
        let sequences = &[(0, 19), (70, 1), (62, 3)];
        for is_split in [false, true] {
            for is_unified in [false, true] {
                let has_transform = is_split != is_unified;
                self.check_attention(&AttentionCase {
                    heads,
                    sequences,
                    has_transform,
                    is_unified,
                    is_split,
                })?;
            }
        }
        Ok(())
    }

    /// One sequence, for operations that do not touch the cache.
    pub(crate) fn plain_batch(&self, tokens: &[u32], vocabulary: usize, outputs: &[Output]) -> Result<Batch> {
        let (mut layout, pages) = (BatchLayout::default(), tokens.len().div_ceil(PAGE_CELLS));
        layout.push(0..tokens.len(), 0..pages as u32);
        let mut batch =
            self.batch(Heads { query: 1, key_value: 1, size: self.head_size }, vocabulary, pages)?;
        self.fill(&mut batch, tokens, &layout, outputs)?;
        Ok(batch)
    }

    pub(crate) fn floats(&self, buffer: &Buffer<f32>) -> Result<Vec<f32>> {
        let mut values = vec![0.0; buffer.len()];
        self.download(buffer, 0, &mut values)?;
        Ok(values)
    }

    pub(crate) fn halves(&self, buffer: &Buffer<Half>) -> Result<Vec<f32>> {
        let mut bits = vec![0; buffer.len()];
        self.download(buffer, 0, &mut bits)?;
        Ok(bits.into_iter().map(|bits| f16::from_bits(bits).to_f32()).collect())
    }
}

pub fn reference_cpu() -> Result<Cpu> {
    Ok(Cpu::new(1, Isa::detect())?)
}

/// Seeded values between -1 and 1 that an f16 holds exactly.
pub fn seeded(seed: u64, len: usize) -> Vec<f32> {
    let mut state = seed;
    let next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 53) as f32 / 1024.0 - 1.0
    };
    std::iter::repeat_with(next).take(len).collect()
}

/// The tolerance is absolute for values below 1 and relative above. NaN always fails.
pub fn compare(operation: &'static str, actual: &[f32], expected: &[f32], tolerance: f32) -> Result<()> {
    assert_eq!(actual.len(), expected.len());
    let is_close =
        |a: f32, e: f32| a == e || (e.is_finite() && (a - e).abs() <= tolerance * e.abs().max(1.0));
    match actual.iter().zip(expected).position(|(&actual, &expected)| !is_close(actual, expected)) {
        None => Ok(()),
        Some(index) => {
            Err(GpuError::Mismatch { operation, index, actual: actual[index], expected: expected[index] })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comparison_passes_neither_nan_nor_a_missing_infinity() {
        let passes = |actual, expected| compare("", &[actual], &[expected], 0.01).is_ok();
        assert!(passes(0.005, 0.0) && passes(100.5, 100.0) && passes(f32::NEG_INFINITY, f32::NEG_INFINITY));
        assert!(!passes(0.02, 0.0) && !passes(f32::NAN, 0.0) && !passes(0.0, f32::NEG_INFINITY));
    }
}
