//! Sends weights to the card, straight from where their file is mapped.

use std::thread;

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use crate::cuda::error::{GpuError, Result};
use crate::cuda::gpu::{Buffer, Gpu, Half, Storage};
use crate::{Format, Matrix};

/// Weights are converted and sent in pieces of about this many.
const UPLOAD_WEIGHTS: usize = if cfg!(test) { 1 << 20 } else { 1 << 23 };
/// Fewer weights than this are not worth a thread.
const WEIGHTS_PER_THREAD: usize = 1 << 18;
/// The formats that `quantized.cu` reads, in the order of its numbers.
const KEPT_FORMATS: [Format; 3] = [Format::Q8_0, Format::Q4K, Format::Q6K];

/// A row-major matrix of weights on the card.
pub struct GpuMatrix {
    pub(crate) bands: Vec<Band>,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

/// Neighbouring rows that are stored alike.
pub(crate) struct Band {
    pub first_row: usize,
    pub rows: usize,
    /// The kernels' number for their blocks' format, or `None` for 16-bit floats.
    pub quantized: Option<usize>,
    pub halves: Buffer<Half>,
}

impl Storage {
    /// How to keep a model's weights as its file has them, judged by one of its matrices.
    pub fn like(matrix: &Matrix) -> Self {
        match matrix.row(0).0 {
            Format::Bf16 => Self::Bf16,
            Format::F16 | Format::F32 => Self::F16,
            _ => Self::Quantized,
        }
    }

    /// Only a model that was saved in F16 is known to keep its activations within that range.
    pub fn without_overflow(matrix: &Matrix) -> Self {
        if matrix.row(0).0 == Format::F16 { Self::F16 } else { Self::Bf16 }
    }

    /// The matrix cut wherever the way to store it changes.
    fn bands(self, matrix: &Matrix) -> Vec<(Option<Format>, Matrix)> {
        if self != Self::Quantized {
            return vec![(None, matrix.clone())];
        }
        matrix
            .split_by_format()
            .map(|(format, rows)| (KEPT_FORMATS.contains(&format).then_some(format), rows))
            .collect()
    }

    /// What a matrix takes on the card.
    pub fn bytes(self, matrix: &Matrix) -> usize {
        let bytes = |(format, rows): &(Option<Format>, Matrix)| {
            format.unwrap_or(Format::F16).matrix_bytes(rows.rows(), rows.columns())
        };
        self.bands(matrix).iter().filter_map(bytes).sum()
    }
}

impl Gpu {
    pub fn upload_matrix(&self, matrix: &Matrix) -> Result<GpuMatrix> {
        let mut uploaded = GpuMatrix { bands: Vec::new(), rows: 0, columns: matrix.columns() };
        for (kept, band) in self.storage.bands(matrix) {
            let (first_row, rows) = (uploaded.rows, band.rows());
            let quantized = KEPT_FORMATS.iter().position(|&format| Some(format) == kept);
            let floats = if self.storage == Storage::Bf16 { Format::Bf16 } else { Format::F16 };
            uploaded.bands.push(Band {
                first_row,
                rows,
                quantized,
                halves: self.upload_as(kept.unwrap_or(floats), &band)?,
            });
            uploaded.rows += rows;
        }
        Ok(uploaded)
    }

    fn upload_as(&self, format: Format, matrix: &Matrix) -> Result<Buffer<Half>> {
        let (rows, columns) = (matrix.rows(), matrix.columns());
        let row_len = columns / format.block().0 * format.block().1 / size_of::<Half>();
        let (mut halves, piece_rows) =
            (self.buffer(rows * row_len)?, UPLOAD_WEIGHTS.div_ceil(columns).min(rows));
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let share_rows = piece_rows.div_ceil(cores).max(WEIGHTS_PER_THREAD / columns);
        let mut piece = vec![0; piece_rows * row_len];
        for first in (0..rows).step_by(piece_rows) {
            let piece = &mut piece[..piece_rows.min(rows - first) * row_len];
            let is_finite = thread::scope(|scope| {
                let shares = piece.chunks_mut(share_rows * row_len).zip((first..).step_by(share_rows));
                let threads: Vec<_> = shares
                    .map(|(share, first)| {
                        scope.spawn(move || convert(matrix, first, format, share.chunks_mut(row_len)))
                    })
                    .collect();
                threads.into_iter().all(|thread| thread.join().is_ok_and(|is_finite| is_finite))
            });
            if !is_finite {
                return Err(GpuError::WeightsOutOfRange);
            }
            self.stream.memcpy_htod(piece, &mut halves.slice_mut(first * row_len..))?;
        }
        Ok(halves)
    }
}

/// Writes the rows from `first` on in `format`: F16, BF16 or their own. Returns whether all are finite.
fn convert<'a>(
    matrix: &Matrix,
    first: usize,
    format: Format,
    mut rows: impl Iterator<Item = &'a mut [Half]>,
) -> bool {
    let (mut row, mut values) = (first, vec![0.0; matrix.columns()]);
    rows.all(|out| {
        let (own, bytes) = matrix.row(row);
        row += 1;
        if own == format {
            bytemuck::cast_slice_mut(out).copy_from_slice(bytes);
        } else {
            own.decode(bytes, &mut values);
            match format {
                Format::Bf16 => out.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(&values),
                _ => out.reinterpret_cast_mut::<f16>().convert_from_f32_slice(&values),
            }
        }
        is_finite(format, out)
    })
}

fn is_finite(format: Format, row: &[Half]) -> bool {
    let exponent = if format == Format::Bf16 { bf16::INFINITY.to_bits() } else { f16::INFINITY.to_bits() };
    // Without an early exit, this vectorizes.
    let all_finite =
        |halves: &[Half]| halves.iter().fold(true, |all, half| all & (half & exponent != exponent));
    let mut blocks = row.chunks(format.block().1 / size_of::<Half>());
    match format {
        Format::Q8_0 => blocks.all(|block| all_finite(&block[..1])),
        Format::Q4K => blocks.all(|block| all_finite(&block[..2])),
        Format::Q6K => blocks.all(|block| all_finite(&block[block.len() - 1..])),
        _ => all_finite(row),
    }
}
