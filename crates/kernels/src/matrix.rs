//! A weight matrix as model files hold it, before a device lays it out its own way.

use half::f16;
use half::slice::HalfFloatSliceExt;

/// Weights that share a scale in [`Format::Q8_0`].
pub(crate) const Q8_BLOCK: usize = 32;
const Q8_BLOCK_BYTES: usize = 2 + Q8_BLOCK;

/// How one row is encoded, always little-endian.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    F32,
    F16,
    Bf16,
    /// Blocks of an f16 scale and 32 signed bytes.
    Q8_0,
}

impl Format {
    pub fn row_bytes(self, columns: usize) -> usize {
        match self {
            Self::F32 => 4 * columns,
            Self::F16 | Self::Bf16 => 2 * columns,
            Self::Q8_0 => columns / Q8_BLOCK * Q8_BLOCK_BYTES,
        }
    }
}

/// A row-major matrix with one row for each output and one column for each input.
#[derive(Clone)]
pub struct Matrix {
    format: Format,
    rows: usize,
    columns: usize,
    bytes: Vec<u8>,
}

impl Matrix {
    /// `None` unless `bytes` holds exactly such a matrix, and not an empty one.
    pub fn new(format: Format, rows: usize, columns: usize, bytes: Vec<u8>) -> Option<Self> {
        let whole_blocks = format != Format::Q8_0 || columns.is_multiple_of(Q8_BLOCK);
        let fits = !bytes.is_empty() && rows.checked_mul(format.row_bytes(columns)) == Some(bytes.len());
        (whole_blocks && fits).then_some(Self { format, rows, columns, bytes })
    }

    pub fn from_f32(columns: usize, values: &[f32]) -> Self {
        assert!(!values.is_empty() && values.len().is_multiple_of(columns));
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self { format: Format::F32, rows: values.len() / columns, columns, bytes }
    }

    pub fn format(&self) -> Format {
        self.format
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn row_bytes(&self, row: usize) -> &[u8] {
        let len = self.format.row_bytes(self.columns);
        &self.bytes[row * len..][..len]
    }

    /// The scale and the bytes of each block in a row of a [`Format::Q8_0`] matrix.
    pub(crate) fn q8_blocks(&self, row: usize) -> impl Iterator<Item = (f32, &[u8])> {
        let blocks = self.row_bytes(row).as_chunks::<Q8_BLOCK_BYTES>().0.iter();
        blocks.map(|block| (f16::from_le_bytes([block[0], block[1]]).to_f32(), &block[2..]))
    }

    #[inline(always)]
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.columns);
        let bytes = self.row_bytes(row);
        match self.format {
            Format::F32 => {
                out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &raw)| *out = f32::from_le_bytes(raw))
            }
            Format::Bf16 => {
                for (out, &raw) in out.iter_mut().zip(bytes.as_chunks().0) {
                    *out = f32::from_bits(u32::from(u16::from_le_bytes(raw)) << 16);
                }
            }
            Format::F16 => {
                let mut halves = [f16::ZERO; 256];
                for (out, raw) in out.chunks_mut(halves.len()).zip(bytes.chunks(2 * halves.len())) {
                    halves
                        .iter_mut()
                        .zip(raw.as_chunks().0)
                        .for_each(|(half, &raw)| *half = f16::from_le_bytes(raw));
                    halves[..out.len()].convert_to_f32_slice(out);
                }
            }
            Format::Q8_0 => {
                for (out, (scale, quants)) in out.chunks_mut(Q8_BLOCK).zip(self.q8_blocks(row)) {
                    out.iter_mut()
                        .zip(quants)
                        .for_each(|(out, &quant)| *out = scale * f32::from(quant as i8));
                }
            }
        }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        values.chunks_mut(self.columns).enumerate().for_each(|(row, out)| self.decode_row(row, out));
        values
    }

    /// This matrix with the rows of `below` after its own; in f32 if their formats differ.
    pub fn stack(mut self, below: &Self) -> Self {
        assert_eq!(self.columns, below.columns);
        if self.format != below.format {
            return Self::from_f32(self.columns, &[self.to_f32(), below.to_f32()].concat());
        }
        self.rows += below.rows;
        self.bytes.extend_from_slice(&below.bytes);
        self
    }

    /// The matrix whose row `r` is this one's row `source(r)`.
    pub fn reorder_rows(&self, source: impl Fn(usize) -> usize) -> Self {
        let rows: Vec<_> = (0..self.rows).map(|row| self.row_bytes(source(row))).collect();
        Self { bytes: rows.concat(), ..*self }
    }
}
