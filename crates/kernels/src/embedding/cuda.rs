//! Launches and checks `embedding.cu`.

use crate::Matrix;
use crate::cuda::check::{compare, seeded};
use crate::cuda::{Batch, Buffer, Gpu, GpuMatrix, Grid, Part, Result, threads_for};

impl Gpu {
    /// Writes the table's row for each token of the batch.
    pub fn embed(&self, batch: &Batch, table: &GpuMatrix, out: &mut Buffer<f32>) -> Result<()> {
        let (rows, columns) = (batch.shape().rows, table.columns);
        assert!(batch.vocabulary <= table.rows && rows * columns <= out.len());
        // SAFETY: the arguments are those of `embed`; the tokens lie within the table and the rows within `out`.
        unsafe {
            self.launch(
                &self.kernels.embed,
                Grid(rows, 1, threads_for(columns)),
                [&table.halves, &batch.part(Part::Tokens), &columns, out],
            )
        }
    }

    pub(crate) fn check_embedding(&self, rows: usize, columns: usize) -> Result<()> {
        const VOCABULARY: usize = 7;
        let table = seeded(1, VOCABULARY * columns);
        let tokens: Vec<_> = (0..rows).map(|row| ((6 + 3 * row) % VOCABULARY) as u32).collect();
        let expected: Vec<_> =
            tokens.iter().flat_map(|&token| &table[token as usize * columns..][..columns]).copied().collect();
        let (batch, mut out) = (self.plain_batch(&tokens, VOCABULARY, &[])?, self.buffer(rows * columns)?);
        self.embed(&batch, &self.upload_matrix(&Matrix::from_f32(columns, &table))?, &mut out)?;
        compare("the embedding", &self.floats(&out)?, &expected, 0.0)
    }
}
