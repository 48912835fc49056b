//! Finds NVIDIA's libraries. cudarc panics on a missing library or function, so this comes before any call.

use std::fmt;

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;
use cudarc::{cublas, driver, nvrtc};

use super::{GpuError, Result};

/// Every function that the engine calls exists from this release on.
const OLDEST_CUDA: i32 = 12;

/// The newest CUDA that a driver supports, as `1000 * major + 10 * minor`.
#[derive(Clone, Copy)]
pub struct DriverVersion(i32);

impl DriverVersion {
    fn major(self) -> i32 {
        self.0 / 1000
    }
}

impl fmt::Display for DriverVersion {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.major(), self.0 % 1000 / 10)
    }
}

fn unavailable<T>(reason: impl Into<String>) -> Result<T> {
    Err(GpuError::Unavailable(reason.into()))
}

pub fn find_driver() -> Result<DriverVersion> {
    // SAFETY: loading NVIDIA's library runs only its own initializers.
    if !unsafe { driver::sys::is_culib_present() } {
        return unavailable("no NVIDIA driver was found");
    }
    match driver::result::init() {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => {
            return unavailable("the NVIDIA driver sees no GPU");
        }
        started => started?,
    }
    let mut version = DriverVersion(0);
    // SAFETY: it writes one int.
    unsafe { driver::sys::cuDriverGetVersion(&mut version.0) }.result()?;
    if version.major() < OLDEST_CUDA {
        return unavailable(format!(
            "the NVIDIA driver is for CUDA {version}; update it to CUDA {OLDEST_CUDA}"
        ));
    }
    Ok(version)
}

/// Finds an NVRTC whose code this driver runs, and cuBLAS.
pub fn find_toolkit(driver: DriverVersion) -> Result<()> {
    let advice = format!("put the libraries of CUDA {} on the library path", driver.major());
    // SAFETY: loading NVIDIA's library runs only its own initializers.
    if !unsafe { nvrtc::sys::is_culib_present() } {
        return unavailable(format!("NVRTC was not found; {advice}"));
    }
    let (mut major, mut minor) = (0, 0);
    // SAFETY: it writes two ints. If it fails they stay zero, which is refused.
    let _ = unsafe { nvrtc::sys::nvrtcVersion(&mut major, &mut minor) };
    if !(OLDEST_CUDA..=driver.major()).contains(&major) {
        return unavailable(format!(
            "NVRTC is {major}.{minor}, but the driver is for CUDA {driver}; {advice}"
        ));
    }
    // SAFETY: as for NVRTC. The newest function in use is only looked up, not called.
    let has_cublas = unsafe {
        cublas::sys::is_culib_present()
            && cublas::sys::culib().get::<*const ()>("cublasSetWorkspace_v2").is_ok()
    };
    if !has_cublas {
        return unavailable(format!("cuBLAS was not found, or is too old; {advice}"));
    }
    Ok(())
}
