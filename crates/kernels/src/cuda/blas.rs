//! cuBLAS's handle, and its one product.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::cudaDataType::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};
use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t};
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};

use super::error::Result;
use super::functions::Cublas;

/// What NVIDIA advises for Hopper. With a workspace of its own, cuBLAS allocates nothing inside a graph.
const WORKSPACE_BYTES: usize = 32 << 20;

/// Unlike cudarc's handle, this one does not panic when it is dropped after a failure.
pub(crate) struct Blas {
    library: Cublas,
    handle: cublasHandle_t,
    workspace: CudaSlice<u8>,
}

// SAFETY: cuBLAS lets any thread with the handle's context use it, and `Blas` is not `Sync`.
unsafe impl Send for Blas {}

/// The addresses and sizes of row-major matrices.
pub(crate) struct Product {
    /// `rows` by `columns`, of 16 bits.
    pub weights: u64,
    /// `tokens` by `columns`, of 16 bits.
    pub input: u64,
    /// `tokens` by `rows`, in f32, with `width` values from one token to the next.
    pub out: u64,
    pub rows: usize,
    pub columns: usize,
    pub tokens: usize,
    pub width: usize,
    pub is_bf16: bool,
    pub adds: bool,
}

impl Blas {
    pub fn new(library: Cublas, stream: &Arc<CudaStream>) -> Result<Self> {
        // This also makes the stream's context current, which the handle then belongs to.
        let (workspace, mut handle) = (stream.alloc_zeros(WORKSPACE_BYTES)?, ptr::null_mut());
        // SAFETY: it writes one handle.
        unsafe { (library.cublasCreate_v2)(&mut handle) }.result()?;
        let blas = Self { library, handle, workspace };
        let address = blas.workspace.device_ptr(stream).0;
        // SAFETY: the workspace keeps itself and the stream alive as long as the handle. It is set second,
        // since setting the stream resets it.
        unsafe {
            (library.cublasSetStream_v2)(handle, stream.cu_stream().cast()).result()?;
            (library.cublasSetWorkspace_v2)(handle, address as _, WORKSPACE_BYTES).result()?;
        }
        Ok(blas)
    }

    /// # Safety
    ///
    /// The addresses must hold matrices of the given sizes.
    pub unsafe fn multiply(&self, product: Product) -> Result<()> {
        let [m, n, k, width] = [product.rows, product.tokens, product.columns, product.width].map(|size| {
            i32::try_from(size).expect("the limits on models and steps keep each size within 31 bits")
        });
        let (alpha, beta) = (1f32, f32::from(product.adds));
        let halves = if product.is_bf16 { CUDA_R_16BF } else { CUDA_R_16F };
        self.workspace.stream().context().bind_to_thread()?;
        // cuBLAS is column-major, and so sees each matrix transposed: out' (m x n) = weights (m x k) input'.
        // SAFETY: the caller vouches for the matrices, and the factors are f32 like the sums.
        let status = unsafe {
            (self.library.cublasGemmEx)(
                self.handle,
                CUBLAS_OP_T,
                CUBLAS_OP_N,
                m,
                n,
                k,
                (&raw const alpha).cast(),
                product.weights as *const c_void,
                halves,
                k,
                product.input as *const c_void,
                halves,
                k,
                (&raw const beta).cast(),
                product.out as *mut c_void,
                CUDA_R_32F,
                width,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        Ok(status.result()?)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner.
        let _ = unsafe { (self.library.cublasDestroy_v2)(self.handle) };
    }
}
