//! Where a dataset's rows may name files. What they name is uploaded, and a dataset is often another's work.

use std::path::{Path, PathBuf};

#[derive(Clone, Debug, Default)]
pub struct MediaFolders {
    /// With their links resolved: the dataset's own folder, and `--media-root`.
    allowed: Vec<PathBuf>,
}

impl MediaFolders {
    pub fn of(dataset: &Path, root: Option<&Path>) -> Result<Self, String> {
        let own = if dataset.is_dir() { dataset.into() } else { dataset.with_file_name("").join(".") };
        // `/dev/stdin` has no folder, and `/dev/shm` holds others' files.
        let own = own.canonicalize().ok().filter(|folder| folder != Path::new("/dev"));
        let root = root.map(|root| {
            let folder = root.canonicalize().ok().filter(|folder| folder.is_dir());
            folder.ok_or_else(|| format!("--media-root {}: there is no such folder", root.display()))
        });
        Ok(Self { allowed: own.into_iter().chain(root.transpose()?).collect() })
    }

    /// `name` counts from one of the folders, or else from the working directory.
    pub fn find(&self, name: &str) -> Result<PathBuf, String> {
        let candidates = self.allowed.iter().map(|folder| folder.join(name)).chain([name.into()]);
        let files: Vec<PathBuf> =
            candidates.filter_map(|path| path.canonicalize().ok()).filter(|path| path.is_file()).collect();
        match files.iter().find(|file| self.allowed.iter().any(|folder| file.starts_with(folder))) {
            Some(file) => Ok(file.clone()),
            None if files.is_empty() => {
                Err("there is no such file, beside the dataset or under --media-root".into())
            }
            None => {
                Err("it lies outside the dataset's folder; to send it, name its folder with --media-root"
                    .into())
            }
        }
    }
}
