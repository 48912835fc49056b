//! What can go wrong with a GPU.

use cudarc::cublas::result::CublasError;
use cudarc::cublas::sys::cublasStatus_t;
use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;

pub(crate) type Result<T> = std::result::Result<T, GpuError>;

#[derive(Debug, thiserror::Error)]
pub enum GpuError {
    /// This machine lacks a library or a suitable card.
    #[error("{0}")]
    Unavailable(String),
    #[error("the GPU is out of memory")]
    OutOfMemory,
    #[error("the model has weights that are infinite, NaN or too large for f16")]
    WeightsOutOfRange,
    #[error("{operation} on the GPU differs from the CPU: value {index} is {actual}, not {expected}")]
    Mismatch { operation: &'static str, index: usize, actual: f32, expected: f32 },
    #[error("cannot run the CPU's side of the check: {0}")]
    Reference(#[from] std::io::Error),
    /// A call to the driver, cuBLAS or NVRTC failed.
    #[error("{0}")]
    Call(String),
}

impl From<DriverError> for GpuError {
    fn from(error: DriverError) -> Self {
        if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Self::OutOfMemory;
        }
        let meaning = error.error_string().map(|text| format!(" ({})", text.to_string_lossy()));
        Self::Call(format!("the driver reports {:?}{}", error.0, meaning.unwrap_or_default()))
    }
}

impl From<CublasError> for GpuError {
    fn from(CublasError(status): CublasError) -> Self {
        match status {
            cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => Self::OutOfMemory,
            cublasStatus_t::CUBLAS_STATUS_NOT_INITIALIZED => Self::Unavailable(
                "cuBLAS cannot start; check that it is no newer than the driver, and that the GPU has free memory".into(),
            ),
            _ => Self::Call(format!("cuBLAS reports {status:?}")),
        }
    }
}
