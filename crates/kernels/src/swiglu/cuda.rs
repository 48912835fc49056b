//! Launches and checks `swiglu.cu`.

use crate::cuda::check::{compare, seeded};
use crate::cuda::error::Result;
use crate::cuda::gpu::{Buffer, Gpu, Half, Storage};
use crate::cuda::launch::Grid;

const THREADS: usize = 256;

impl Gpu {
    /// For each row of `columns` gates and then `columns` values: SiLU(gate) times value, ready for a product.
    pub fn swiglu(
        &self,
        rows: usize,
        gate_up: &Buffer<f32>,
        columns: usize,
        out: &mut Buffer<Half>,
    ) -> Result<()> {
        assert!(rows * 2 * columns <= gate_up.len() && rows * columns <= out.len());
        // SAFETY: the arguments are those of `swiglu`, and both buffers hold `rows` rows.
        unsafe {
            self.launch(
                &self.kernels.swiglu,
                Grid(rows, columns.div_ceil(4 * THREADS), THREADS),
                [gate_up, &columns, out],
            )
        }
    }

    pub(crate) fn check_swiglu(&self, rows: usize, columns: usize) -> Result<()> {
        let mut values: Vec<_> = seeded(1, rows * 2 * columns).iter().map(|value| 6.0 * value).collect();
        // The exponential overflows in the first gate, and an f16 in the second product.
        (values[0], values[1], values[columns + 1]) = (-500.0, 500.0, 500.0);
        let largest = if self.storage == Storage::Bf16 { f32::MAX } else { half::f16::MAX.to_f32() };
        let gated = |gate: f32, up: f32| (gate / (1.0 + (-gate).exp()) * up).min(largest);
        let expected: Vec<_> = values
            .chunks(2 * columns)
            .flat_map(|row| (0..columns).map(|at| gated(row[at], row[columns + at])))
            .collect();
        let mut out = self.buffer(rows * columns)?;
        self.swiglu(rows, &self.upload(&values)?, columns, &mut out)?;
        compare("SwiGLU", &self.inputs(&out)?, &expected, self.input_tolerance())
    }
}
