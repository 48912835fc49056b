//! Compiles the kernels with NVRTC: to machine code, since a driver refuses PTX from a newer compiler.

use std::ffi::{CString, c_char};
use std::ptr;

use cudarc::nvrtc::result::NvrtcError;
use cudarc::nvrtc::sys;

use super::error::{GpuError, Result};
use super::functions::Nvrtc;

macro_rules! files {
    ($($path:literal),*) => { concat!($("#line 1 \"", $path, "\"\n", include_str!(concat!("../", $path))),*) };
}

pub fn source(head_size: usize, is_bf16: bool, is_quantized: bool) -> String {
    let files = files!(
        "cuda/ptx.cuh",
        "cuda/common.cuh",
        "embedding/embedding.cu",
        "rms_norm/rms_norm.cu",
        "rope/rope.cu",
        "attention/cuda/tiles.cuh",
        "attention/cuda/decoding.cu",
        "attention/cuda/prompt.cu",
        "swiglu/swiglu.cu",
        "argmax/argmax.cu",
        "sample/sample.cu"
    );
    let quantized = if is_quantized { files!("matmul/cuda/quantized.cu") } else { "" };
    format!("#define HEAD_SIZE {head_size}\n#define BF16_INPUTS {}\n{files}{quantized}", u8::from(is_bf16))
}

pub struct Compiled {
    pub cubin: Vec<u8>,
    /// Any warnings, and each kernel's registers, stack and spills.
    #[cfg_attr(not(test), expect(dead_code))]
    pub log: String,
}

/// `architecture` is 90 for sm_90.
pub fn compile(nvrtc: Nvrtc, source: &str, architecture: i32) -> Result<Compiled> {
    let [source, target] = [source, &format!("--gpu-architecture=sm_{architecture}")]
        .map(|text| CString::new(text).expect("the kernels' text has no NUL"));
    let (options, mut handle) =
        ([target.as_ptr(), c"--std=c++17".as_ptr(), c"--ptxas-options=-v".as_ptr()], ptr::null_mut());
    // SAFETY: it writes one handle, and the texts outlive the program.
    unsafe {
        (nvrtc.nvrtcCreateProgram)(
            &mut handle,
            source.as_ptr(),
            c"kernels.cu".as_ptr(),
            0,
            ptr::null(),
            ptr::null(),
        )
    }
    .result()?;
    let program = Program { nvrtc, handle };
    // SAFETY: the program lives until it is dropped, and the options are as many as is said.
    let compiled =
        unsafe { (nvrtc.nvrtcCompileProgram)(handle, options.len() as i32, options.as_ptr()) }.result();
    let log = program.fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)?;
    let log = String::from_utf8_lossy(&log).replace('\0', "");
    match compiled {
        Ok(()) => Ok(Compiled { cubin: program.fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)?, log }),
        Err(NvrtcError(code)) => Err(GpuError::Call(format!(
            "NVRTC cannot compile for sm_{architecture} ({code:?}): {}",
            log.trim()
        ))),
    }
}

struct Program {
    nvrtc: Nvrtc,
    handle: sys::nvrtcProgram,
}

type Getter<T> = unsafe extern "C" fn(sys::nvrtcProgram, *mut T) -> sys::nvrtcResult;

impl Program {
    /// `size` must give the size of what `content` writes.
    fn fetch(&self, size: Getter<usize>, content: Getter<c_char>) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program lives until it is dropped.
        unsafe { size(self.handle, &mut len) }.result()?;
        let mut bytes = vec![0u8; len];
        // SAFETY: the buffer has the size that NVRTC asked for.
        unsafe { content(self.handle, bytes.as_mut_ptr().cast()) }.result()?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: this is the program's only owner.
        let _ = unsafe { (self.nvrtc.nvrtcDestroyProgram)(&mut self.handle) };
    }
}

impl From<NvrtcError> for GpuError {
    fn from(NvrtcError(code): NvrtcError) -> Self {
        Self::Call(format!("NVRTC reports {code:?}"))
    }
}
