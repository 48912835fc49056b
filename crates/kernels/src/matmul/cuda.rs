//! Matrix products through cuBLAS: f16 weights and inputs, f32 sums and outputs.

use std::sync::Arc;

use cudarc::cublas::{result, sys};
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::Write;
use crate::Matrix;
use crate::cuda::check::{compare, seeded};
use crate::cuda::{Buffer, Gpu, GpuError, Half, Result};

/// What NVIDIA advises for Hopper. With a workspace of its own, cuBLAS allocates nothing inside a graph.
const WORKSPACE_BYTES: usize = 32 << 20;
/// Weights are converted and sent in pieces of about this many.
const UPLOAD_WEIGHTS: usize = 1 << 20;

/// A row-major matrix of weights on the card.
pub struct GpuMatrix {
    pub(crate) halves: Buffer<Half>,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

/// Unlike cudarc's handle, this one does not panic when it is dropped after a failure.
pub(crate) struct Blas {
    handle: sys::cublasHandle_t,
    workspace: Buffer<u8>,
}

// SAFETY: cuBLAS lets any thread with the handle's context use it, and `Blas` is not `Sync`.
unsafe impl Send for Blas {}

impl Blas {
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        // This also makes the stream's context current, which the handle then belongs to.
        let workspace = stream.alloc_zeros(WORKSPACE_BYTES)?;
        let blas = Self { handle: result::create_handle()?, workspace };
        let address = blas.workspace.device_ptr(stream).0;
        // SAFETY: the workspace keeps itself and the stream alive as long as the handle. It is set second,
        // since setting the stream resets it.
        unsafe {
            result::set_stream(blas.handle, stream.cu_stream().cast())?;
            sys::cublasSetWorkspace_v2(blas.handle, address as _, WORKSPACE_BYTES).result()?;
        }
        Ok(blas)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner.
        let _ = unsafe { result::destroy_handle(self.handle) };
    }
}

impl Gpu {
    /// Sends a matrix of any format as f16.
    pub fn upload_matrix(&self, matrix: &Matrix) -> Result<GpuMatrix> {
        let (rows, columns) = (matrix.rows(), matrix.columns());
        let mut halves = self.buffer(rows * columns)?;
        let piece_rows = UPLOAD_WEIGHTS.div_ceil(columns).min(rows);
        let (mut row, mut piece) = (vec![0.0; columns], vec![f16::ZERO; piece_rows * columns]);
        for first in (0..rows).step_by(piece_rows) {
            let piece = &mut piece[..piece_rows.min(rows - first) * columns];
            for (index, out) in piece.chunks_mut(columns).enumerate() {
                matrix.decode_row(first + index, &mut row);
                out.convert_from_f32_slice(&row);
            }
            // Without an early exit, this vectorizes.
            if !piece.iter().fold(true, |all, half| all & half.is_finite()) {
                return Err(GpuError::WeightsOutOfRange);
            }
            self.stream.memcpy_htod(piece.reinterpret_cast(), &mut halves.slice_mut(first * columns..))?;
        }
        Ok(GpuMatrix { halves, rows, columns })
    }

    /// Multiplies the first `tokens` rows of `input` by `weights`, giving a value for each row of weights.
    pub fn matmul(
        &self,
        tokens: usize,
        weights: &GpuMatrix,
        input: &Buffer<Half>,
        write: Write,
        out: &mut Buffer<f32>,
    ) -> Result<()> {
        assert!(tokens * weights.columns <= input.len() && tokens * weights.rows <= out.len());
        let [m, n, k] = [weights.rows, tokens, weights.columns].map(|size| {
            i32::try_from(size).expect("the limits on models and steps keep each size within 31 bits")
        });
        let (alpha, beta) = (1f32, if write == Write::Add { 1f32 } else { 0.0 });
        self.stream.context().bind_to_thread()?;
        // cuBLAS is column-major, and so sees each matrix transposed: out' (m x n) = weights (m x k) input'.
        // SAFETY: the buffers hold matrices of these sizes and types, and the factors are f32 like the sums.
        unsafe {
            result::gemm_ex(
                self.blas.handle,
                sys::cublasOperation_t::CUBLAS_OP_T,
                sys::cublasOperation_t::CUBLAS_OP_N,
                m,
                n,
                k,
                (&raw const alpha).cast(),
                weights.halves.device_ptr(&self.stream).0 as _,
                sys::cudaDataType::CUDA_R_16F,
                k,
                input.device_ptr(&self.stream).0 as _,
                sys::cudaDataType::CUDA_R_16F,
                k,
                (&raw const beta).cast(),
                out.device_ptr_mut(&self.stream).0 as _,
                sys::cudaDataType::CUDA_R_32F,
                m,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }?;
        Ok(())
    }

    pub(crate) fn check_matmul(&self, tokens: usize, rows: usize, columns: usize) -> Result<()> {
        let (weights, input) = (seeded(1, rows * columns), seeded(2, tokens * columns));
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>() as f32;
        let products: Vec<_> = input
            .chunks(columns)
            .flat_map(|token| weights.chunks(columns).map(|row| dot(token, row)))
            .collect();
        let weights = self.upload_matrix(&Matrix::from_f32(columns, &weights))?;
        let input = self.upload_matrix(&Matrix::from_f32(columns, &input))?.halves;
        let mut out = self.upload(&vec![f32::NAN; tokens * rows])?;
        // Tensor cores truncate their sums, so the error grows with the length.
        let tolerance = 1e-3 + 2e-6 * columns as f32;
        for (write, times) in [(Write::Replace, 1.0), (Write::Add, 2.0)] {
            self.matmul(tokens, &weights, &input, write, &mut out)?;
            let expected: Vec<_> = products.iter().map(|product| times * product).collect();
            compare("the matrix product", &self.floats(&out)?, &expected, tolerance)?;
        }
        Ok(())
    }
}
