//! Where NVIDIA's libraries lie when they are not on the library path.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

/// pip's folders, which PyTorch's libraries are in too, and then conda's and the toolkit's. Python installations
/// are those that `variable` leads to. The working directory is never searched, since its files would be run.
pub fn library_folders(variable: impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    let paths = |name: &str| -> Vec<PathBuf> {
        std::env::split_paths(&variable(name).unwrap_or_default()).filter(|path| path.is_absolute()).collect()
    };
    let mut prefixes = [paths("VIRTUAL_ENV"), paths("CONDA_PREFIX")].concat();
    let with_python = paths("PATH").into_iter().filter(|folder| folder.join("python3").exists());
    prefixes.extend(with_python.filter_map(|folder| Some(folder.parent()?.to_owned())));
    prefixes.extend(paths("HOME").iter().map(|home| home.join(".local")).chain(["/usr/local".into()]));

    let pythons = prefixes.iter().flat_map(|prefix| entries(&prefix.join("lib"), "python3"));
    let packages =
        pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    let wheels =
        paths("PYTHONPATH").into_iter().chain(packages).flat_map(|root| entries(&root.join("nvidia"), ""));
    let toolkits =
        [paths("CUDA_HOME"), paths("CUDA_PATH"), entries(Path::new("/usr/local"), "cuda")].concat();
    let libraries = wheels.chain(paths("CONDA_PREFIX")).map(|folder| folder.join("lib"));
    libraries.chain(toolkits.iter().map(|toolkit| toolkit.join("lib64"))).collect()
}

/// Those of a folder's entries whose names start so, in order. None if it cannot be read.
pub fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found: Vec<_> = all
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(start))
        .map(|entry| entry.path())
        .collect();
    found.sort();
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wheels_of_every_python_in_sight_are_found_and_the_active_one_first() {
        let root = tempfile::tempdir().unwrap();
        let wheels = [
            "target/nvidia/cu13/lib",
            "venv/lib/python3.12/site-packages/nvidia/cublas/lib",
            "venv/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib",
            "system/lib/python3.10/dist-packages/nvidia/cu13/lib",
            "home/.local/lib/python3.11/site-packages/nvidia/cu13/lib",
        ];
        for folder in wheels.iter().chain(&["system/bin/python3"]) {
            fs::create_dir_all(root.path().join(folder)).unwrap();
        }
        let places =
            [("PYTHONPATH", "target"), ("VIRTUAL_ENV", "venv"), ("PATH", "system/bin"), ("HOME", "home")];
        let found = library_folders(|name| match places.iter().find(|(variable, _)| *variable == name) {
            Some((_, place)) => Some(root.path().join(place).into()),
            None => Some(".".into()),
        });
        assert_eq!(found[..wheels.len()], wheels.map(|folder| root.path().join(folder)));
        assert!(found.iter().all(|folder| folder.is_absolute()));
    }
}
