//! Launches and checks `embedding.cu`.

use crate::Matrix;
use crate::cuda::batch::{Batch, Part};
use crate::cuda::check::compare;
use crate::cuda::error::Result;
use crate::cuda::gpu::{Buffer, Gpu};
use crate::cuda::launch::{Grid, threads_for};
use crate::matmul::cuda::weights::GpuMatrix;

impl Gpu {
    /// Writes the table's row for each token of the batch.
    pub fn embed(&self, batch: &Batch, table: &GpuMatrix, out: &mut Buffer<f32>) -> Result<()> {
        let (rows, columns) = (batch.shape().rows, table.columns);
        assert!(batch.vocabulary <= table.rows && rows * columns <= out.len());
        let [band] = &table.bands[..] else { panic!("an embedding has one format") };
        let (grid, tokens) = (Grid(rows, 1, threads_for(columns)), &batch.part(Part::Tokens));
        // SAFETY: the arguments are each kernel's; the tokens lie within the table and the rows within `out`.
        unsafe {
            match (&band.quantized, &self.kernels.quantized) {
                (None, _) => self.launch(&self.kernels.embed, grid, [&band.halves, tokens, &columns, out]),
                (Some(format), Some(kernels)) => {
                    self.launch(&kernels.embed, grid, [&band.halves, format, tokens, &columns, out])
                }
                (Some(_), None) => panic!("the table was uploaded by another GPU"),
            }
        }
    }

    pub(crate) fn check_embedding(&self, rows: usize, table: &Matrix) -> Result<()> {
        let (vocabulary, columns, values) = (table.rows(), table.columns(), table.to_f32());
        let tokens: Vec<_> = (0..rows).map(|row| ((vocabulary - 1 + 3 * row) % vocabulary) as u32).collect();
        let expected: Vec<_> = tokens
            .iter()
            .flat_map(|&token| &values[token as usize * columns..][..columns])
            .copied()
            .collect();
        let (batch, mut out) = (self.plain_batch(&tokens, vocabulary, &[])?, self.buffer(rows * columns)?);
        self.embed(&batch, &self.upload_matrix(table)?, &mut out)?;
        // A card may fuse the product and the sum of a quantized weight.
        compare("the embedding", &self.floats(&out)?, &expected, 1e-6)
    }
}
