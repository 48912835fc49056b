//! Holds every operation against the CPU, at start-up on each card.

use super::check::{seeded, seeded_quantized};
use super::error::Result;
use super::gpu::{Gpu, Storage};
use crate::attention::cuda::check::AttentionCase;
use crate::{Format, Heads, Matrix};

impl Gpu {
    /// Runs every operation on seeded values, at a model's heads and hidden size, and compares it with the CPU.
    pub fn self_check(&self, heads: Heads, hidden: usize) -> Result<()> {
        let mut matrices = vec![Matrix::from_f32(hidden, &seeded(1, 72 * hidden))];
        if self.storage == Storage::Quantized {
            matrices.extend(
                [Format::Q8_0, Format::Q4K, Format::Q6K].map(|format| seeded_quantized(format, 9, 512)),
            );
        }
        for matrix in &matrices {
            self.check_embedding(5, matrix)?;
            self.check_matmul(1, matrix)?;
            self.check_matmul(19, matrix)?;
        }
        self.check_rms_norm(5, hidden)?;
        self.check_swiglu(5, hidden)?;
        self.check_argmax(5003)?;
        self.check_sample(1503)?;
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
}
