//! One card: its stream, its kernels, its memory and its graphs.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::{CUdevice_attribute, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaFunction, CudaGraph, CudaSlice, CudaStream, DeviceRepr};
use cudarc::nvrtc::Ptx;

use super::blas::Blas;
use super::error::{GpuError, Result};
use super::{compile, libraries};

/// Memory on the card.
pub type Buffer<T> = CudaSlice<T>;
/// The bits of an f16, or of a bf16 in the weights and inputs of products under [`Storage::Bf16`].
pub type Half = u16;

/// How weights lie on the card.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    F16,
    /// The inputs of products are bf16 too, and so have the range of an f32.
    Bf16,
    /// Q8_0, Q4_K and Q6_K as they are, and all else as f16.
    Quantized,
}

pub(crate) const WARP: usize = 32;
/// The first compute capability with the tensor-core product that attention uses.
const OLDEST_CAPABILITY: i32 = 8;
/// The first on which a kernel can start before the one ahead of it has ended.
const OVERLAPPING_CAPABILITY: i32 = 9;
/// Quantized weights are widened for cuBLAS in slices of this many, which the second-level cache of an A100 holds.
const WIDENED_WEIGHTS: usize = if cfg!(test) { 1 << 16 } else { 1 << 24 };

pub(crate) struct QuantizedKernels {
    pub embed: CudaFunction,
    pub multiply: CudaFunction,
    pub dequantize: CudaFunction,
    pub widened: Buffer<Half>,
}

pub(crate) struct Kernels {
    pub embed: CudaFunction,
    pub rms_norm: CudaFunction,
    pub rotations: CudaFunction,
    pub rope_and_store: CudaFunction,
    pub attend_decoding: CudaFunction,
    pub attend_prompt: CudaFunction,
    pub merge: CudaFunction,
    pub swiglu: CudaFunction,
    pub argmax: CudaFunction,
    pub sample: CudaFunction,
    pub quantized: Option<QuantizedKernels>,
}

/// The first visible card, with the kernels compiled for it and for one head size.
///
/// Drop it before its buffers: that waits for its work, and gives the thread the context that frees them.
pub struct Gpu {
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) kernels: Kernels,
    pub(crate) blas: Blas,
    pub(crate) head_size: usize,
    pub(crate) storage: Storage,
    pub(crate) multiprocessors: usize,
    pub(crate) overlaps_kernels: bool,
    description: String,
}

impl Gpu {
    /// The head size must be a multiple of 16, up to 256.
    pub fn open(head_size: usize, storage: Storage) -> Result<Self> {
        assert!(head_size.is_multiple_of(16) && (16..=256).contains(&head_size));
        let driver = libraries::find_driver()?;
        let context = CudaContext::new(0)?;
        let (name, (major, minor)) = (context.name()?, context.compute_capability()?);
        if major < OLDEST_CAPABILITY {
            return Err(GpuError::Unavailable(format!(
                "{name} has compute capability {major}.{minor}, and the kernels need {OLDEST_CAPABILITY}.0"
            )));
        }
        let (nvrtc, cublas) = libraries::find_toolkit(driver)?;
        // SAFETY: every buffer is used on one stream only, which orders all access to it.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream()?;

        let (is_bf16, is_quantized) = (storage == Storage::Bf16, storage == Storage::Quantized);
        let cubin =
            compile::compile(nvrtc, &compile::source(head_size, is_bf16, is_quantized), 10 * major + minor)?
                .cubin;
        let module = context.load_module(Ptx::from_binary(cubin))?;
        let typed =
            |name: &str| module.load_function(&format!("{name}{}", if is_bf16 { "_bf16" } else { "" }));
        let sized = |name: &str| typed(&format!("{name}_{head_size}"));
        let quantized = || -> Result<_> {
            Ok(QuantizedKernels {
                embed: module.load_function("embed_quantized")?,
                multiply: module.load_function("multiply_quantized")?,
                dequantize: module.load_function("dequantize")?,
                widened: stream.alloc_zeros(WIDENED_WEIGHTS)?,
            })
        };
        let kernels = Kernels {
            embed: typed("embed")?,
            rms_norm: typed("rms_norm")?,
            rotations: sized("rotations")?,
            rope_and_store: sized("rope_and_store")?,
            attend_decoding: sized("attend_decoding")?,
            attend_prompt: sized("attend_prompt")?,
            merge: sized("merge")?,
            swiglu: typed("swiglu")?,
            argmax: module.load_function("argmax")?,
            sample: module.load_function("sample")?,
            quantized: is_quantized.then(quantized).transpose()?,
        };
        let multiprocessors =
            context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let compiler = libraries::version_of(nvrtc);
        let description =
            format!("{name}, sm_{major}{minor}, CUDA {driver}, NVRTC {}.{}", compiler.0, compiler.1);
        Ok(Self {
            blas: Blas::new(cublas, &stream)?,
            stream,
            kernels,
            head_size,
            storage,
            multiprocessors,
            overlaps_kernels: major >= OVERLAPPING_CAPABILITY,
            description,
        })
    }

    pub fn free_bytes(&self) -> Result<usize> {
        // Freed memory returns to the card only when the stream is waited for.
        self.wait()?;
        Ok(self.stream.context().mem_get_info()?.0)
    }

    /// Room for `len` values, which hold anything until they are written.
    pub fn buffer<T: Pod + DeviceRepr>(&self, len: usize) -> Result<Buffer<T>> {
        // SAFETY: any bits are a valid `Pod`.
        Ok(unsafe { self.stream.alloc(len.max(1)) }?)
    }

    pub fn upload<T: Pod + DeviceRepr>(&self, values: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.buffer(values.len())?;
        if !values.is_empty() {
            // The driver has taken its copy of pageable memory by the time that this returns.
            self.stream.memcpy_htod(values, &mut buffer)?;
        }
        Ok(buffer)
    }

    /// Waits for all work, and fills `out` with the values from `start` on.
    pub fn download<T: Pod + DeviceRepr>(
        &self,
        buffer: &Buffer<T>,
        start: usize,
        out: &mut [T],
    ) -> Result<()> {
        if !out.is_empty() {
            self.stream.memcpy_dtoh(&buffer.slice(start..start + out.len()), out)?;
        }
        self.wait()
    }

    pub(crate) fn wait(&self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }

    /// Records the operations that `work` starts, without running them. It must not allocate or copy.
    pub fn record(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let started = work();
        // Even after a failure, or the stream would go on capturing.
        let graph = self.stream.end_capture(CUgraphInstantiate_flags(0));
        started?;
        let graph = graph?.ok_or_else(|| GpuError::Call("the driver recorded no graph".into()))?;
        Ok(Graph { graph, context: self.stream.context().clone() })
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // Nobody is left to hear of a failure.
        let _ = self.wait();
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.description)
    }
}

/// Recorded operations, which start again at the cost of one launch.
pub struct Graph {
    graph: CudaGraph,
    context: Arc<CudaContext>,
}

// SAFETY: the driver lets any thread use a graph, one at a time, and `Graph` is not `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    /// # Safety
    ///
    /// The [`Gpu`] and every buffer that the operations used must still live, and their batch must have
    /// the shape that it had when they were recorded.
    pub unsafe fn replay(&self) -> Result<()> {
        Ok(self.graph.launch()?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // cudarc destroys the graph next, on a thread that may never have had the context.
        let _ = self.context.bind_to_thread();
    }
}
