//! Where the words of a panel lie.
//!
//! For each pair of columns a wide panel holds 32 words: each row's two
//! weights, row after row. A Q8_0 panel stays at its file's size and widens to the same words as it is read.
//! For each block of 32 columns it holds 16 multipliers (row 0, row 8, row 1, row 9 and so on) and then 16
//! words for each pair of columns, with rows 0 to 7 in the low bytes and rows 8 to 15 in the high bytes.

use crate::math::max_magnitude;
use crate::matmul::rounding::{gain, round};
use crate::matrix::{Q8_BLOCK, q8_blocks};

pub const PANEL_ROWS: usize = 16;
const HALF_PANEL: usize = PANEL_ROWS / 2;
pub const Q8_BLOCK_WORDS: usize = PANEL_ROWS + PANEL_ROWS * Q8_BLOCK / 2;
/// A Q8_0 weight widens to its byte times its block's multiplier over this.
const Q8_UNIT: f32 = 128.0;

/// Sixteen rows of a packed matrix.
pub struct Panel<'a> {
    pub words: &'a [i16],
    pub is_q8: bool,
}

impl Panel<'_> {
    #[inline(always)]
    pub fn weight(&self, row: usize, column: usize) -> i16 {
        if !self.is_q8 {
            return self.words[wide_index(row, column)];
        }
        let byte = self.words[q8_index(row, column)].to_le_bytes()[row / HALF_PANEL] as i8;
        let multiplier = self.words[q8_multiplier_index(row, column / Q8_BLOCK)];
        ((i32::from(byte) * i32::from(multiplier) + 64) >> 7) as i16
    }
}

#[inline(always)]
pub(super) fn wide_index(row: usize, column: usize) -> usize {
    (column / 2 * PANEL_ROWS + row) * 2 + column % 2
}

#[inline(always)]
fn q8_index(row: usize, column: usize) -> usize {
    column / Q8_BLOCK * Q8_BLOCK_WORDS
        + (1 + column % Q8_BLOCK / 2) * PANEL_ROWS
        + row % HALF_PANEL * 2
        + column % 2
}

#[inline(always)]
fn q8_multiplier_index(row: usize, block: usize) -> usize {
    block * Q8_BLOCK_WORDS + row % HALF_PANEL * 2 + row / HALF_PANEL
}

/// Returns the row's scale.
#[inline(always)]
pub fn pack_wide_row(row: usize, values: &[f32], panel: &mut [i16]) -> f32 {
    let gain = gain(values, max_magnitude(values));
    for (words, pair) in
        panel.as_chunks_mut::<2>().0.chunks_exact_mut(PANEL_ROWS).zip(values.as_chunks::<2>().0)
    {
        words[row] = [round(pair[0] * gain), round(pair[1] * gain)];
    }
    gain.recip()
}

/// Returns the row's scale. The panel must start out zeroed.
#[inline(always)]
pub fn pack_q8_row(row: usize, bytes: &[u8], values: &[f32], panel: &mut [i16]) -> f32 {
    let largest_scale = q8_blocks(bytes).fold(0f32, |most, (scale, _)| most.max(scale.abs()));
    let gain = gain(values, largest_scale * Q8_UNIT);
    let blocks = panel.as_chunks_mut::<Q8_BLOCK_WORDS>().0.iter_mut();
    for (words, (scale, quants)) in blocks.zip(q8_blocks(bytes)) {
        words[q8_multiplier_index(row, 0)] = round(scale * gain * Q8_UNIT);
        for (column, &quant) in quants[..Q8_BLOCK].iter().enumerate() {
            words[q8_index(row, column)] |= i16::from(quant) << (row / HALF_PANEL * 8);
        }
    }
    gain.recip()
}
