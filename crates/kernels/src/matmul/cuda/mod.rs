//! Matrix products on the card: 16-bit inputs, f32 sums and outputs.
//!
//! cuBLAS multiplies 16-bit weights. Quantized ones have a kernel of their own for a few tokens, and for more are
//! widened for cuBLAS, a slice at a time.

pub(crate) mod weights;

use self::weights::{Band, GpuMatrix};
use super::product::Write;
use crate::Matrix;
use crate::cuda::blas::Product;
use crate::cuda::check::{compare, seeded};
use crate::cuda::error::Result;
use crate::cuda::gpu::{Buffer, Gpu, Half, Storage, WARP};
use crate::cuda::launch::{Argument, Grid, threads_for};

/// The kernel's `FUSED_TOKENS`.
const FUSED_TOKENS: usize = 4;
const ROWS_PER_BLOCK: usize = 4;

impl Gpu {
    /// Multiplies the first `tokens` rows of `input` by `weights`, giving a value for each row of weights.
    pub fn matmul(
        &self,
        tokens: usize,
        weights: &GpuMatrix,
        input: &Buffer<Half>,
        write: Write,
        out: &mut Buffer<f32>,
    ) -> Result<()> {
        let (width, columns, adds) = (weights.rows, weights.columns, write == Write::Add);
        assert!(tokens * columns <= input.len() && tokens * width <= out.len());
        let multiply = |halves: &Buffer<Half>, first_row: usize, rows| {
            let (is_bf16, out) = (self.storage == Storage::Bf16, out.slice(first_row..).bits());
            let (weights, input) = (halves.bits(), input.bits());
            // SAFETY: `halves` holds `rows` rows, and by the assertion the other buffers hold theirs.
            unsafe {
                self.blas.multiply(Product {
                    weights,
                    input,
                    out,
                    rows,
                    columns,
                    tokens,
                    width,
                    is_bf16,
                    adds,
                })
            }
        };
        for Band { first_row, rows, quantized, halves } in &weights.bands {
            let Some((format, kernels)) = quantized.as_ref().zip(self.kernels.quantized.as_ref()) else {
                assert!(quantized.is_none());
                multiply(halves, *first_row, *rows)?;
                continue;
            };
            if tokens <= FUSED_TOKENS {
                // SAFETY: the arguments are those of `multiply_quantized`, and the buffers hold these sizes.
                unsafe {
                    self.launch(
                        &kernels.multiply,
                        Grid(rows.div_ceil(ROWS_PER_BLOCK), 1, ROWS_PER_BLOCK * WARP),
                        [
                            halves,
                            format,
                            rows,
                            &columns,
                            input,
                            &tokens,
                            &usize::from(adds),
                            &width,
                            first_row,
                            &*out,
                        ],
                    )
                }?;
                continue;
            }
            let most = kernels.widened.len() / columns;
            for (first, count) in (0..*rows).step_by(most).map(|first| (first, most.min(rows - first))) {
                // SAFETY: the arguments are those of `dequantize`; the band has these rows, and `widened` their room.
                unsafe {
                    self.launch(
                        &kernels.dequantize,
                        Grid(count, 1, threads_for(columns)),
                        [halves, format, &first, &columns, &kernels.widened],
                    )
                }?;
                multiply(&kernels.widened, first_row + first, count)?;
            }
        }
        Ok(())
    }

    pub(crate) fn check_matmul(&self, tokens: usize, weights: &Matrix) -> Result<()> {
        let (rows, columns, values) = (weights.rows(), weights.columns(), weights.to_f32());
        let input = self
            .upload_matrix(&Matrix::from_f32(columns, &seeded(2, tokens * columns)))?
            .bands
            .remove(0)
            .halves;
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>() as f32;
        let products: Vec<_> = (self.inputs(&input)?.chunks(columns))
            .flat_map(|token| values.chunks(columns).map(|row| dot(token, row)))
            .collect();
        let (weights, mut out) = (self.upload_matrix(weights)?, self.upload(&vec![f32::NAN; tokens * rows])?);
        // Tensor cores truncate their sums, so the error grows with the length. Widening rounds each weight.
        let rounding = if self.storage == Storage::Quantized { 1e-3 * (columns as f32).sqrt() } else { 0.0 };
        let tolerance = 1e-3 + 2e-6 * columns as f32 + rounding;
        for (write, times) in [(Write::Replace, 1.0), (Write::Add, 2.0)] {
            self.matmul(tokens, &weights, &input, write, &mut out)?;
            let expected: Vec<_> = products.iter().map(|product| times * product).collect();
            compare("the matrix product", &self.floats(&out)?, &expected, tolerance)?;
        }
        Ok(())
    }
}
