//! Launches and checks `rms_norm.cu`.

use super::normalize;
use crate::Output;
use crate::cuda::batch::{Batch, Part};
use crate::cuda::check::{compare, seeded};
use crate::cuda::error::Result;
use crate::cuda::gpu::{Buffer, Gpu, Half};
use crate::cuda::launch::{Grid, threads_for};

/// Which rows of a batch to take.
#[derive(Clone, Copy)]
pub enum Rows<'a> {
    All(&'a Batch),
    /// There must be at least one.
    Outputs(&'a Batch),
}

impl Gpu {
    /// Normalizes rows of `weight.len()` values, and writes them one after another, ready for a product.
    pub fn rms_norm(
        &self,
        rows: Rows<'_>,
        values: &Buffer<f32>,
        weight: &Buffer<f32>,
        epsilon: f32,
        out: &mut Buffer<Half>,
    ) -> Result<()> {
        let (batch, count, sources) = match rows {
            Rows::All(batch) => (batch, batch.shape().rows, None),
            Rows::Outputs(batch) => (batch, batch.shape().outputs, Some(batch.part(Part::OutputRows))),
        };
        let columns = weight.len();
        assert!(batch.shape().rows * columns <= values.len() && count * columns <= out.len());
        // SAFETY: the arguments are those of `rms_norm`; `values` holds the batch's rows and `out` those taken.
        unsafe {
            self.launch(
                &self.kernels.rms_norm,
                Grid(count, 1, threads_for(columns)),
                [values, &sources.as_ref(), weight, &epsilon, &columns, out],
            )
        }
    }

    pub(crate) fn check_rms_norm(&self, rows: usize, columns: usize) -> Result<()> {
        const EPSILON: f32 = 0.01;
        let (values, weight) = (seeded(1, rows * columns), seeded(2, columns));
        let mut expected = values.clone();
        expected.chunks_mut(columns).for_each(|row| normalize(row, &weight, EPSILON));
        let (values, weight) = (self.upload(&values)?, self.upload(&weight)?);
        let batch = self.plain_batch(&vec![0; rows], 1, &[Output::greedy(rows - 1)])?;
        let last = &expected[(rows - 1) * columns..];
        for (rows, expected) in [(Rows::All(&batch), &expected[..]), (Rows::Outputs(&batch), last)] {
            let mut out = self.buffer(expected.len())?;
            self.rms_norm(rows, &values, &weight, EPSILON, &mut out)?;
            compare("RMSNorm", &self.inputs(&out)?, expected, self.input_tolerance())?;
        }
        Ok(())
    }
}
