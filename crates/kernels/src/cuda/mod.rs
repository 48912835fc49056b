//! The kernels on an NVIDIA GPU. The driver, cuBLAS and NVRTC are loaded at run time.
//!
//! All work goes in order to one stream. Each operation adds its launch code and its check against the CPU
//! to [`Gpu`] in its own folder.

pub(crate) mod batch;
pub(crate) mod blas;
pub(crate) mod check;
mod compile;
pub(crate) mod error;
mod folders;
mod functions;
pub(crate) mod gpu;
pub(crate) mod launch;
mod libraries;
mod self_check;
#[cfg(test)]
mod tests;
pub(crate) mod tiling;

pub use self::batch::{Batch, BatchShape};
pub use self::error::GpuError;
pub use self::gpu::{Buffer, Gpu, Graph, Half, Storage};
pub use crate::argmax::cuda::EndTokens;
pub use crate::attention::cuda::GpuCache;
pub use crate::matmul::cuda::weights::GpuMatrix;
pub use crate::rms_norm::cuda::Rows;
pub use crate::rope::cuda::GpuHeadTransform;
