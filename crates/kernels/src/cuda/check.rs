//! What the checks of all kernels against the CPU share.

use half::{bf16, f16};

use super::batch::Batch;
use super::error::{GpuError, Result};
use super::gpu::{Buffer, Gpu, Half, Storage};
use crate::{BatchLayout, Cpu, Format, Heads, Isa, Matrix, Output, PAGE_CELLS};

/// Twice the rounding of an f16.
pub const HALF_TOLERANCE: f32 = 1e-3;

impl Gpu {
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

    /// Fetches what is ready for a product.
    pub(crate) fn inputs(&self, buffer: &Buffer<Half>) -> Result<Vec<f32>> {
        if self.storage != Storage::Bf16 {
            return self.halves(buffer);
        }
        let mut bits = vec![0; buffer.len()];
        self.download(buffer, 0, &mut bits)?;
        Ok(bits.into_iter().map(|bits| bf16::from_bits(bits).to_f32()).collect())
    }

    /// Twice the rounding of a product's input.
    pub(crate) fn input_tolerance(&self) -> f32 {
        if self.storage == Storage::Bf16 { 8.0 * HALF_TOLERANCE } else { HALF_TOLERANCE }
    }
}

pub fn reference_cpu() -> Result<Cpu> {
    Ok(Cpu::new(1, Isa::detect())?)
}

/// Seeded values between -1 and 1 that an f16 and a bf16 hold exactly.
pub fn seeded(seed: u64, len: usize) -> Vec<f32> {
    let mut state = seed;
    let next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 55) as f32 / 256.0 - 1.0
    };
    std::iter::repeat_with(next).take(len).collect()
}

/// Seeded blocks of Q8_0, Q4_K or Q6_K, whose weights lie within about 1.
pub fn seeded_quantized(format: Format, rows: usize, columns: usize) -> Matrix {
    let (weights, block_bytes) = format.block();
    let mut bytes: Vec<_> = seeded(3, rows * columns / weights * block_bytes)
        .iter()
        .map(|value| (value * 256.0) as i32 as u8)
        .collect();
    let (start, scales): (_, &[f32]) = match format {
        Format::Q8_0 => (0, &[0.007]),
        Format::Q4K => (0, &[0.0011, 0.008]),
        _ => (block_bytes - 2, &[0.0002]),
    };
    for (index, block) in bytes.chunks_mut(block_bytes).enumerate() {
        for (half, scale) in block[start..].as_chunks_mut().0.iter_mut().zip(scales) {
            *half = f16::from_f32(scale / (1 + index % 3) as f32).to_le_bytes();
        }
    }
    Matrix::new(format, rows, columns, bytes).expect("the rows are whole blocks")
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
