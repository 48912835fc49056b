//! The encodings of a row of weights in model files, always little-endian.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::low_bit::{Block, LowBit};

/// Weights that share a scale in [`Format::Q8_0`].
pub(crate) const Q8_BLOCK: usize = 32;
const Q8_BLOCK_BYTES: usize = 2 + Q8_BLOCK;

/// How one row is encoded. The quantized formats are GGML's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    F32,
    F16,
    Bf16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q4K,
    Q5K,
    Q6K,
}

impl Format {
    pub(crate) fn low_bit(self) -> Option<LowBit> {
        let (bits, groups, has_min) = match self {
            Self::F32 | Self::F16 | Self::Bf16 | Self::Q8_0 => return None,
            Self::Q4_0 => (4, 1, false),
            Self::Q4_1 => (4, 1, true),
            Self::Q5_0 => (5, 1, false),
            Self::Q5_1 => (5, 1, true),
            Self::Q4K => (4, 8, true),
            Self::Q5K => (5, 8, true),
            Self::Q6K => (6, 16, false),
        };
        Some(LowBit { bits, groups, has_min })
    }

    /// The weights and the bytes of one block.
    pub(crate) fn block(self) -> (usize, usize) {
        match (self, self.low_bit()) {
            (_, Some(kind)) => (kind.block_columns(), kind.block_bytes()),
            (Self::Q8_0, _) => (Q8_BLOCK, Q8_BLOCK_BYTES),
            (Self::F32, _) => (1, 4),
            _ => (1, 2),
        }
    }

    /// The size of such a matrix. `None` if it is empty, its rows are not whole blocks, or the size overflows.
    pub fn matrix_bytes(self, rows: usize, columns: usize) -> Option<usize> {
        let (weights, bytes) = self.block();
        let size = (columns / weights).checked_mul(bytes)?.checked_mul(rows)?;
        (size > 0 && columns.is_multiple_of(weights)).then_some(size)
    }

    #[inline(always)]
    pub(crate) fn decode(self, bytes: &[u8], out: &mut [f32]) {
        if let Some(kind) = self.low_bit() {
            for (out, bytes) in out.chunks_mut(kind.block_columns()).zip(bytes.chunks(kind.block_bytes())) {
                Block::from_file(kind, bytes).decode(kind, out);
            }
            return;
        }
        match self {
            Self::F32 => {
                out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &raw)| *out = f32::from_le_bytes(raw))
            }
            Self::Bf16 => {
                for (out, &raw) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *out = f32::from_bits(u32::from(u16::from_le_bytes(raw)) << 16);
                }
            }
            Self::F16 => {
                let mut halves = [f16::ZERO; 256];
                for (out, raw) in out.chunks_mut(halves.len()).zip(bytes.chunks(2 * halves.len())) {
                    halves
                        .iter_mut()
                        .zip(raw.as_chunks().0)
                        .for_each(|(half, &raw)| *half = f16::from_le_bytes(raw));
                    halves[..out.len()].convert_to_f32_slice(out);
                }
            }
            _ => {
                for (out, (scale, quants)) in out.chunks_mut(Q8_BLOCK).zip(q8_blocks(bytes)) {
                    out.iter_mut()
                        .zip(quants)
                        .for_each(|(out, &quant)| *out = scale * f32::from(quant as i8));
                }
            }
        }
    }
}

/// The scale and the signed bytes of each block in a row of [`Format::Q8_0`].
#[inline(always)]
pub(crate) fn q8_blocks(row: &[u8]) -> impl Iterator<Item = (f32, &[u8])> {
    let blocks = row.as_chunks::<Q8_BLOCK_BYTES>().0.iter();
    blocks.map(|block| (f16::from_le_bytes([block[0], block[1]]).to_f32(), &block[2..]))
}
