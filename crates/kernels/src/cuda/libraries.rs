//! Finds NVIDIA's libraries. cudarc panics on a missing library or function, so this comes before any call.

use std::env::consts::DLL_SUFFIX;
use std::fmt;
use std::path::{Path, PathBuf};

use cudarc::driver;
use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;
use libloading::Library;

use super::error::{GpuError, Result};
use super::folders::{entries, library_folders};
use super::functions::{Cublas, Nvrtc};

/// Every function that the engine calls exists from this release on.
const OLDEST_CUDA: i32 = 12;

/// The newest CUDA that a driver supports, as `1000 * major + 10 * minor`.
#[derive(Clone, Copy)]
pub struct DriverVersion(pub(super) i32);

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

/// Finds the newest NVRTC whose code this driver runs, and the newest cuBLAS that runs on it.
pub fn find_toolkit(driver: DriverVersion) -> Result<(Nvrtc, Cublas)> {
    let (nvrtc, folders) = (find_nvrtc(driver)?, library_folders(|name| std::env::var_os(name)));
    match candidates("cublas", driver, &folders).find_map(|path| Cublas::of(load(&path)?)) {
        Some(cublas) => Ok((nvrtc, cublas)),
        None => unavailable(format!("cuBLAS was not found, or is too old; {}", advice(driver))),
    }
}

pub fn find_nvrtc(driver: DriverVersion) -> Result<Nvrtc> {
    let folders = library_folders(|name| std::env::var_os(name));
    let mut problem = "NVRTC was not found".to_owned();
    // Those that are too new come last, only to be named.
    let newer = candidates("nvrtc", DriverVersion(driver.0 + 1000), &folders);
    for path in candidates("nvrtc", driver, &folders).chain(newer) {
        let Some(nvrtc) = load(&path).and_then(Nvrtc::of) else { continue };
        let (major, minor) = version_of(nvrtc);
        if (OLDEST_CUDA..=driver.major()).contains(&major) {
            // NVRTC asks for this by its bare name, which a library that is already loaded answers to.
            let builtins =
                entries(&path.with_file_name(""), &format!("libnvrtc-builtins.so.{major}.{minor}"));
            builtins.iter().find_map(|path| load(path));
            return Ok(nvrtc);
        }
        problem = format!("NVRTC is {major}.{minor}, but the driver is for CUDA {driver}");
    }
    unavailable(format!("{problem}; {}", advice(driver)))
}

/// Zero if it cannot be told.
pub fn version_of(nvrtc: Nvrtc) -> (i32, i32) {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: it writes two ints.
    let _ = unsafe { (nvrtc.nvrtcVersion)(&mut major, &mut minor) };
    (major, minor)
}

fn advice(driver: DriverVersion) -> String {
    let (major, suffix) = (driver.major(), if driver.major() == OLDEST_CUDA { "-cu12" } else { "" });
    format!(
        "pip install 'nvidia-cublas{suffix}=={major}.*' 'nvidia-cuda-nvrtc{suffix}=={major}.*' brings what it needs"
    )
}

/// The files that may be a library for this driver, the newest first: on the library path, and then in `folders`.
/// A name without a version comes last, since it may be any.
fn candidates(
    name: &str,
    driver: DriverVersion,
    folders: &[PathBuf],
) -> impl Iterator<Item = PathBuf> + use<> {
    let versioned = |major| match name {
        "nvrtc" if cfg!(windows) => format!("nvrtc64_{major}0_0.dll"),
        _ if cfg!(windows) => format!("{name}64_{major}.dll"),
        _ => format!("lib{name}.so.{major}"),
    };
    let files: Vec<_> = (OLDEST_CUDA..=driver.major()).rev().map(versioned).collect();
    let elsewhere = files.iter().flat_map(|file| folders.iter().map(move |folder| folder.join(file)));
    let mut paths: Vec<_> =
        files.iter().map(PathBuf::from).chain(elsewhere.filter(|path| path.is_file())).collect();
    paths.push(format!("lib{name}{DLL_SUFFIX}").into());
    paths.into_iter()
}

/// NVIDIA's libraries start threads and register handlers, so none is ever unloaded.
fn load(path: &Path) -> Option<&'static Library> {
    // SAFETY: loading NVIDIA's library runs only its own initializers.
    unsafe { Library::new(path.as_os_str()) }.ok().map(|library| &*Box::leak(Box::new(library)))
}
