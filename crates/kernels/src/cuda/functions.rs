//! The functions of NVRTC and cuBLAS that the engine calls, from a library of its own choice.
//!
//! cudarc would take the first library by a fixed list of names, whichever the driver can run. Each signature here is
//! held against cudarc's when it is compiled.

use std::ffi::{c_char, c_int, c_void};

use cudarc::cublas::sys::{
    self as cublas, cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasOperation_t, cublasStatus_t,
    cudaDataType, cudaStream_t,
};
use cudarc::nvrtc::sys::{self as nvrtc, nvrtcProgram, nvrtcResult};
use libloading::Library;

macro_rules! functions {
    ($table:ident, $bindings:ident, $status:ty; $($name:ident($($parameter:ty),*);)*) => {
        #[derive(Clone, Copy)]
        #[expect(non_snake_case, reason = "NVIDIA's names")]
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> $status,)*
        }

        $(const _: unsafe fn($($parameter),*) -> $status = $bindings::$name;)*

        impl $table {
            /// `None` if a function is missing.
            pub fn of(library: &'static Library) -> Option<Self> {
                // SAFETY: the signatures are NVIDIA's, and the library is never unloaded.
                unsafe { Some(Self { $($name: *library.get(stringify!($name)).ok()?,)* }) }
            }
        }
    };
}

functions! {
    Nvrtc, nvrtc, nvrtcResult;
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char);
    nvrtcGetProgramLogSize(nvrtcProgram, *mut usize);
    nvrtcGetProgramLog(nvrtcProgram, *mut c_char);
    nvrtcGetCUBINSize(nvrtcProgram, *mut usize);
    nvrtcGetCUBIN(nvrtcProgram, *mut c_char);
    nvrtcDestroyProgram(*mut nvrtcProgram);
}

functions! {
    Cublas, cublas, cublasStatus_t;
    cublasCreate_v2(*mut cublasHandle_t);
    cublasDestroy_v2(cublasHandle_t);
    cublasSetStream_v2(cublasHandle_t, cudaStream_t);
    cublasSetWorkspace_v2(cublasHandle_t, *mut c_void, usize);
    cublasGemmEx(
        cublasHandle_t, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int, *const c_void, *const c_void,
        cudaDataType, c_int, *const c_void, cudaDataType, c_int, *const c_void, *mut c_void, cudaDataType, c_int,
        cublasComputeType_t, cublasGemmAlgo_t
    );
}
