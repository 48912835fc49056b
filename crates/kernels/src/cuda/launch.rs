//! Starts kernels so that each may overlap the end of the one before, which cudarc's launcher cannot ask for.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::{self, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig};
use cudarc::driver::{CudaFunction, CudaView, DevicePtr, DeviceSlice};

use super::error::Result;
use super::gpu::{Buffer, Gpu, WARP};

/// Blocks along x and y, and the threads of each.
pub(crate) struct Grid(pub usize, pub usize, pub usize);

/// What a kernel takes for a pointer, an `unsigned` or a `float`. The smaller ones lie in the low bits.
pub(crate) trait Argument {
    fn bits(&self) -> u64;
}

impl Argument for usize {
    fn bits(&self) -> u64 {
        word(*self).into()
    }
}

impl Argument for f32 {
    fn bits(&self) -> u64 {
        self.to_bits().into()
    }
}

impl<T> Argument for Buffer<T> {
    fn bits(&self) -> u64 {
        self.device_ptr(self.stream()).0
    }
}

impl<T> Argument for CudaView<'_, T> {
    fn bits(&self) -> u64 {
        self.device_ptr(self.stream()).0
    }
}

/// A pointer that may be null.
impl<T: Argument> Argument for Option<&T> {
    fn bits(&self) -> u64 {
        self.map_or(0, T::bits)
    }
}

impl Gpu {
    /// # Safety
    ///
    /// The arguments must be the kernel's, and each buffer must hold all that it touches with this grid.
    pub(crate) unsafe fn launch<const N: usize>(
        &self,
        kernel: &CudaFunction,
        Grid(x, y, threads): Grid,
        arguments: [&dyn Argument; N],
    ) -> Result<()> {
        let mut values = arguments.map(Argument::bits);
        let mut addresses = values.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
        let mut overlap = CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = CUlaunchConfig {
            gridDimX: word(x),
            gridDimY: word(y),
            gridDimZ: 1,
            blockDimX: word(threads),
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: self.stream.cu_stream(),
            attrs: &raw mut overlap,
            numAttrs: self.overlaps_kernels.into(),
        };
        self.stream.context().bind_to_thread()?;
        // SAFETY: the driver copies all of this before it returns. The caller vouches for the arguments.
        unsafe {
            sys::cuLaunchKernelEx(&config, kernel.cu_function(), addresses.as_mut_ptr(), ptr::null_mut())
        }
        .result()?;
        Ok(())
    }
}

/// A block of whole warps in which each thread takes about eight of a row's `columns`.
pub(crate) fn threads_for(columns: usize) -> usize {
    columns.div_ceil(8).next_multiple_of(WARP).min(1024)
}

/// A size as the kernels' `unsigned`.
pub(crate) fn word(size: usize) -> u32 {
    u32::try_from(size).expect("the limits on models and steps keep each size within 32 bits")
}
