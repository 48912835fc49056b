//! Compiles the kernels with NVRTC: to machine code, since a driver refuses PTX from a newer compiler.

use std::ffi::CString;

use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::sys;

use super::{GpuError, Result};

macro_rules! files {
    ($($path:literal),*) => { concat!($("#line 1 \"", $path, "\"\n", include_str!(concat!("../", $path))),*) };
}

pub fn source(head_size: usize) -> String {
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
    format!("#define HEAD_SIZE {head_size}\n{files}")
}

pub struct Compiled {
    pub cubin: Vec<u8>,
    /// Any warnings, and each kernel's registers, stack and spills.
    #[cfg_attr(not(test), expect(dead_code))]
    pub log: String,
}

/// `architecture` is 90 for sm_90. NVRTC must have been found.
pub fn compile(source: &str, architecture: i32) -> Result<Compiled> {
    let source = CString::new(source).expect("the kernels' text has no NUL");
    let options = [&format!("--gpu-architecture=sm_{architecture}"), "--std=c++17", "--ptxas-options=-v"];
    let program = Program(result::create_program(&source, Some(c"kernels.cu"))?);
    // SAFETY: the program lives until it is dropped.
    let compiled = unsafe { result::compile_program(program.0, &options) };
    let log = program.log()?;
    match compiled {
        Ok(()) => Ok(Compiled { cubin: program.cubin()?, log }),
        Err(NvrtcError(code)) => Err(GpuError::Call(format!(
            "NVRTC cannot compile for sm_{architecture} ({code:?}): {}",
            log.trim()
        ))),
    }
}

struct Program(sys::nvrtcProgram);

impl Program {
    fn log(&self) -> Result<String> {
        // SAFETY: the program lives until it is dropped.
        let log = unsafe { result::get_program_log(self.0) }?;
        Ok(String::from_utf8_lossy(bytemuck::cast_slice(&log)).replace('\0', ""))
    }

    fn cubin(&self) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program lives until it is dropped.
        unsafe { sys::nvrtcGetCUBINSize(self.0, &mut len) }.result()?;
        let mut cubin = vec![0u8; len];
        // SAFETY: the buffer has the size that NVRTC asked for.
        unsafe { sys::nvrtcGetCUBIN(self.0, cubin.as_mut_ptr().cast()) }.result()?;
        Ok(cubin)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: this is the program's only owner.
        let _ = unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

impl From<NvrtcError> for GpuError {
    fn from(NvrtcError(code): NvrtcError) -> Self {
        Self::Call(format!("NVRTC reports {code:?}"))
    }
}
