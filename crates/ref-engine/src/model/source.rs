//! Picks the loader for a model's name or path.

use std::path::{Path, PathBuf};

use super::{Model, builtin, folder, gguf};
use crate::Error;

/// The files of the models that the options give by their names on the hub.
#[derive(Default)]
pub struct Downloaded {
    pub model: Option<PathBuf>,
    pub draft: Option<PathBuf>,
}

impl Model {
    /// `downloaded` holds the files of a `name` that is neither built in nor a path.
    pub fn load(name: &str, downloaded: Option<&Path>) -> Result<Self, Error> {
        let path = downloaded.unwrap_or(Path::new(name));
        match name.strip_prefix("builtin:") {
            Some("tiny") => Ok(builtin::tiny()),
            Some("simulated") => Ok(builtin::simulated()),
            Some(_) => {
                Err(Error::usage(format!("there is no model {name}; try builtin:tiny or builtin:simulated")))
            }
            None if path.exists() => {
                let load = if path.is_dir() { folder::load } else { gguf::load };
                // The parsers of other crates panic on some damage.
                std::panic::catch_unwind(|| load(path))
                    .unwrap_or_else(|_| Err(Error::in_file(path)("it is damaged; download it again")))
            }
            None => Err(Error::usage(format!(
                "{} is neither a folder nor a file; --model builtin:tiny needs no files",
                path.display()
            ))),
        }
    }
}
