//! One repository's folder in the cache: `refs/REVISION`, `snapshots/COMMIT/FILE` and `.no_exist/COMMIT/FILE`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::name::is_plain;

const COMMIT_DIGITS: usize = 40;

pub struct Cache(PathBuf);

impl Cache {
    pub fn new(root: &Path, repository: &str) -> Self {
        Self(root.join(format!("models--{}", repository.replace('/', "--"))))
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if revision.len() == COMMIT_DIGITS && revision.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Some(revision.to_owned());
        }
        let saved = fs::read_to_string(self.0.join("refs").join(revision)).ok()?;
        Some(saved.trim().to_owned()).filter(|commit| is_plain(commit))
    }

    pub fn save_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        write(&self.0.join("refs").join(revision), commit)
    }

    pub fn path(&self, commit: &str, file: &str) -> PathBuf {
        self.0.join("snapshots").join(commit).join(file)
    }

    /// Whether the hub has said that the commit has no such file.
    pub fn is_missing(&self, commit: &str, file: &str) -> bool {
        self.missing_marker(commit, file).is_file()
    }

    /// It only saves a request, so a cache that cannot be written is no error.
    pub fn mark_missing(&self, commit: &str, file: &str) {
        let _ = write(&self.missing_marker(commit, file), "");
    }

    fn missing_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.0.join(".no_exist").join(commit).join(file)
    }
}

/// A file to be renamed to `path` once complete. It has the usual permissions, since caches are shared.
pub fn draft_of(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.with_file_name("");
    fs::create_dir_all(&folder)?;
    tempfile::Builder::new().make_in(folder, |draft| File::create_new(draft))
}

fn write(path: &Path, content: &str) -> io::Result<()> {
    let mut draft = draft_of(path)?;
    draft.write_all(content.as_bytes())?;
    draft.persist(path)?;
    Ok(())
}
