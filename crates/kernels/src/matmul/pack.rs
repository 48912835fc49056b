//! Weights and activations, scaled to integers and laid out for the product.
//!
//! Weights lie in panels of 16 rows. For each pair of columns a wide panel holds 32 words: each row's two
//! weights, row after row. A Q8_0 panel stays at its file's size and widens to the same words as it is read.
//! For each block of 32 columns it holds 16 multipliers (row 0, row 8, row 1, row 9 and so on) and then 16
//! words for each pair of columns, with rows 0 to 7 in the low bytes and rows 8 to 15 in the high bytes.

use std::io;

use crate::math::{ROUNDER, max_magnitude, sum_of_squares};
use crate::matrix::Q8_BLOCK;
use crate::memory::Region;
use crate::pool::Disjoint;
use crate::{Arena, Cpu, Format, Matrix};

pub(super) const PANEL_ROWS: usize = 16;
pub(super) const HALF_PANEL: usize = PANEL_ROWS / 2;
pub(super) const Q8_BLOCK_WORDS: usize = PANEL_ROWS + PANEL_ROWS * Q8_BLOCK / 2;

/// The longest row. Rounding adds at most the root of this to a row's length.
pub const MAX_COLUMNS: usize = 1 << 16;
/// Leaves room for that rounding below 46,340, the root of `i32::MAX`.
const ROW_LENGTH: f32 = 46_000.0;
const LARGEST_WORD: f32 = 32_640.0;
/// A Q8_0 weight widens to its byte times its block's multiplier over this.
const Q8_UNIT: f32 = 128.0;

/// What to multiply `values` by, so that they have the standard length and `peak` still fits a word.
#[inline(always)]
fn gain(values: &[f32], peak: f32) -> f32 {
    let length = sum_of_squares(values).sqrt();
    match length {
        _ if !length.is_finite() => f32::NAN,
        // Squares this small have lost their precision. The row rounds to zero.
        ..1e-15 => 1.0,
        _ => (ROW_LENGTH / length).min(LARGEST_WORD / peak),
    }
}

#[inline(always)]
fn round(value: f32) -> i16 {
    (value + ROUNDER).to_bits() as i16
}

/// Sixteen rows of a packed matrix.
pub(super) struct Panel<'a> {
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

/// A weight matrix ready for [`Cpu::matmul`]: 8.5 bits a weight from Q8_0, 16 from every other format.
pub struct PackedMatrix {
    words: Region,
    scales: Vec<[f32; PANEL_ROWS]>,
    panel_words: usize,
    is_q8: bool,
    rows: usize,
    columns: usize,
}

impl PackedMatrix {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Whether no weight was infinite or NaN.
    pub fn is_finite(&self) -> bool {
        self.scales.as_flattened().iter().all(|scale| scale.is_finite())
    }

    pub(super) fn panel(&self, index: usize) -> Panel<'_> {
        let words = &self.words[index * self.panel_words..][..self.panel_words];
        Panel { words, is_q8: self.is_q8 }
    }

    /// What one unit of each row of a panel is worth.
    #[inline(always)]
    pub(super) fn scales(&self, panel: usize) -> &[f32; PANEL_ROWS] {
        &self.scales[panel]
    }

    /// Reads one row back, which is how an embedding is looked up.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows && out.len() == self.columns);
        let (panel, scale) = (self.panel(row / PANEL_ROWS), self.scales.as_flattened()[row]);
        for (column, out) in out.iter_mut().enumerate() {
            *out = f32::from(panel.weight(row % PANEL_ROWS, column)) * scale;
        }
    }
}

/// Rows of input ready for [`Cpu::matmul`]. Reusing one value avoids allocation.
#[derive(Default)]
pub struct Activations {
    words: Vec<i16>,
    scales: Vec<f32>,
    columns: usize,
}

impl Activations {
    pub fn rows(&self) -> usize {
        self.scales.len()
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The words of row `first` and of all rows after it.
    pub(super) fn words_from(&self, first: usize) -> &[i16] {
        &self.words[first * self.columns..self.rows() * self.columns]
    }

    #[inline(always)]
    pub(super) fn scale(&self, row: usize) -> f32 {
        self.scales[row]
    }

    #[cfg(test)]
    pub(crate) fn to_f32(&self) -> Vec<f32> {
        self.words_from(0)
            .iter()
            .enumerate()
            .map(|(at, &word)| f32::from(word) * self.scale(at / self.columns))
            .collect()
    }
}

impl Cpu {
    /// Packs a matrix with an even number of columns, at most [`MAX_COLUMNS`].
    pub fn pack(&mut self, matrix: &Matrix, arena: &mut Arena) -> io::Result<PackedMatrix> {
        let (rows, columns, is_q8) = (matrix.rows(), matrix.columns(), matrix.format() == Format::Q8_0);
        assert!(columns.is_multiple_of(2) && columns <= MAX_COLUMNS);
        let panel_words = if is_q8 { columns / Q8_BLOCK * Q8_BLOCK_WORDS } else { columns * PANEL_ROWS };
        let mut scales = vec![[0.0; PANEL_ROWS]; rows.div_ceil(PANEL_ROWS)];
        let mut words = arena.take(scales.len() * panel_words)?;
        let (isa, all_scales) = (self.isa, Disjoint::new(scales.as_flattened_mut()));
        self.pool.for_each_chunk(&mut words, panel_words, |index, panel, scratch| {
            let (first, values) = (index * PANEL_ROWS, scratch.take(columns));
            // SAFETY: each panel is packed once, and has its own rows.
            let scales = unsafe { all_scales.part(first, PANEL_ROWS.min(rows - first)) };
            isa.vectorize(
                #[inline(always)]
                || {
                    for (row, scale) in scales.iter_mut().enumerate() {
                        matrix.decode_row(first + row, values);
                        *scale = if is_q8 {
                            pack_q8_row(matrix, first + row, values, panel)
                        } else {
                            pack_wide_row(row, values, panel)
                        };
                    }
                },
            );
        });
        Ok(PackedMatrix { words, scales, panel_words, is_q8, rows, columns })
    }

    /// Prepares rows of `columns` values for a product.
    pub fn quantize(&mut self, values: &[f32], columns: usize, out: &mut Activations) {
        self.quantize_with(values.len() / columns, columns, out, |row, buffer| {
            buffer.copy_from_slice(&values[row * columns..][..columns]);
        });
    }

    /// Prepares the rows that `compute` writes, each while it is still in the cache.
    pub(crate) fn quantize_with(
        &mut self,
        rows: usize,
        columns: usize,
        out: &mut Activations,
        compute: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        assert!(columns <= MAX_COLUMNS);
        out.columns = columns;
        out.scales.resize(rows, 0.0);
        out.words.resize(out.words.len().max(rows * columns), 0);
        let (isa, scales) = (self.isa, Disjoint::new(&mut out.scales));
        self.pool.for_each_chunk(&mut out.words[..rows * columns], columns, |row, words, scratch| {
            let values = scratch.take(columns);
            // SAFETY: each row is run once.
            let scale = unsafe { &mut scales.part(row, 1)[0] };
            isa.vectorize(
                #[inline(always)]
                || {
                    compute(row, values);
                    let gain = gain(values, max_magnitude(values));
                    words.iter_mut().zip(&*values).for_each(|(word, value)| *word = round(value * gain));
                    *scale = gain.recip();
                },
            );
        });
    }
}

/// Returns the row's scale.
#[inline(always)]
fn pack_wide_row(row: usize, values: &[f32], panel: &mut [i16]) -> f32 {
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
fn pack_q8_row(matrix: &Matrix, source_row: usize, values: &[f32], panel: &mut [i16]) -> f32 {
    let row = source_row % PANEL_ROWS;
    let largest_scale = matrix.q8_blocks(source_row).fold(0f32, |most, (scale, _)| most.max(scale.abs()));
    let gain = gain(values, largest_scale * Q8_UNIT);
    let blocks = panel.as_chunks_mut::<Q8_BLOCK_WORDS>().0.iter_mut();
    for (words, (scale, quants)) in blocks.zip(matrix.q8_blocks(source_row)) {
        words[q8_multiplier_index(row, 0)] = round(scale * gain * Q8_UNIT);
        for (column, &quant) in quants[..Q8_BLOCK].iter().enumerate() {
            words[q8_index(row, column)] |= i16::from(quant) << (row / HALF_PANEL * 8);
        }
    }
    gain.recip()
}
