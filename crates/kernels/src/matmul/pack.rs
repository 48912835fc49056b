//! Weights laid out for the product, in panels of 16 rows.

use std::io;

use super::low_bit;
use super::rounding::MAX_COLUMNS;
use super::words::layout::{PANEL_ROWS, Panel, Q8_BLOCK_WORDS, pack_q8_row, pack_wide_row};
use crate::matrix::Q8_BLOCK;
use crate::matrix::low_bit::LowBit;
use crate::memory::Region;
use crate::pool::Disjoint;
use crate::{Arena, Cpu, Format, Matrix};

/// A weight matrix ready for [`Cpu::matmul`]. Quantized weights keep their size, and floats take 16 bits.
pub struct PackedMatrix {
    pub(super) bands: Vec<Band>,
    columns: usize,
}

/// Neighbouring rows of one format.
pub(super) struct Band {
    pub first_row: usize,
    pub rows: usize,
    pub format: Format,
    pub words: Region,
    panel_words: usize,
    /// What one unit of each row is worth. NaN for a row that is not finite.
    pub scales: Vec<[f32; PANEL_ROWS]>,
}

impl Band {
    pub fn panels(&self) -> usize {
        self.scales.len()
    }

    pub fn word_panel(&self, index: usize) -> Panel<'_> {
        let words = &self.words[index * self.panel_words..][..self.panel_words];
        Panel { words, is_q8: self.format == Format::Q8_0 }
    }

    pub fn low_bit_panel(&self, kind: LowBit, index: usize) -> low_bit::layout::Panel<'_> {
        low_bit::layout::Panel { kind, bytes: bytemuck::cast_slice(self.word_panel(index).words) }
    }

    fn decode_row(&self, row: usize, out: &mut [f32]) {
        let (index, row) = (row / PANEL_ROWS, row % PANEL_ROWS);
        if let Some(kind) = self.format.low_bit() {
            let blocks = self.low_bit_panel(kind, index).blocks(row);
            return blocks
                .zip(out.chunks_mut(kind.block_columns()))
                .for_each(|(block, out)| block.decode(kind, out));
        }
        let (panel, scale) = (self.word_panel(index), self.scales[index][row]);
        for (column, out) in out.iter_mut().enumerate() {
            *out = f32::from(panel.weight(row, column)) * scale;
        }
    }
}

impl PackedMatrix {
    pub fn rows(&self) -> usize {
        self.bands.iter().map(|band| band.rows).sum()
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The size of its weights in memory.
    pub fn bytes(&self) -> usize {
        self.bands.iter().map(|band| size_of_val(&*band.words)).sum()
    }

    /// Whether no weight was infinite or NaN.
    pub fn is_finite(&self) -> bool {
        self.bands.iter().flat_map(|band| band.scales.as_flattened()).all(|scale| scale.is_finite())
    }

    /// Reads one row back, which is how an embedding is looked up.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows() && out.len() == self.columns);
        let band = &self.bands[self.bands.partition_point(|band| band.first_row <= row) - 1];
        band.decode_row(row - band.first_row, out);
    }
}

impl Cpu {
    /// Packs a matrix with an even number of columns, at most [`MAX_COLUMNS`].
    pub fn pack(&mut self, matrix: &Matrix, arena: &mut Arena) -> io::Result<PackedMatrix> {
        let mut packed = PackedMatrix { bands: Vec::new(), columns: matrix.columns() };
        assert!(packed.columns.is_multiple_of(2) && packed.columns <= MAX_COLUMNS);
        for (format, rows) in matrix.split_by_format() {
            packed.bands.push(self.pack_band(format, &rows, packed.rows(), arena)?);
        }
        Ok(packed)
    }

    fn pack_band(
        &mut self,
        format: Format,
        matrix: &Matrix,
        first_row: usize,
        arena: &mut Arena,
    ) -> io::Result<Band> {
        let (rows, columns) = (matrix.rows(), matrix.columns());
        let panel_words = match format.low_bit() {
            Some(kind) => columns / kind.block_columns() * kind.block_bytes() * PANEL_ROWS / 2,
            None if format == Format::Q8_0 => columns / Q8_BLOCK * Q8_BLOCK_WORDS,
            None => columns * PANEL_ROWS,
        };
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
                        *scale = pack_row(format, row, matrix.row(first + row).1, values, panel);
                    }
                },
            );
        });
        Ok(Band { first_row, rows, format, words, panel_words, scales })
    }
}

/// Returns the row's scale. `values` is room for its weights.
#[inline(always)]
fn pack_row(format: Format, row: usize, bytes: &[u8], values: &mut [f32], panel: &mut [i16]) -> f32 {
    if let Some(kind) = format.low_bit() {
        let is_finite = low_bit::layout::pack_row(kind, row, bytes, bytemuck::cast_slice_mut(panel));
        return if is_finite { 1.0 } else { f32::NAN };
    }
    format.decode(bytes, values);
    if format == Format::Q8_0 {
        pack_q8_row(row, bytes, values, panel)
    } else {
        pack_wide_row(row, values, panel)
    }
}
