//! Judges a model by the start of a file, so that one which the engine cannot run is not downloaded.

use super::{folder, gguf};
use crate::Error;

/// Whether the first `bytes` of a model's `config.json` or `.gguf` file show that the engine can run it. `false`
/// means that they are too few to tell. An error names what the engine lacks.
pub fn preview_model(file_name: &str, bytes: &[u8]) -> Result<bool, Error> {
    let preview = if file_name.ends_with(".gguf") { gguf::preview } else { folder::preview };
    // The parsers of other crates panic on some damage.
    std::panic::catch_unwind(|| preview(bytes))
        .unwrap_or_else(|_| Err("it is damaged".into()))
        .map_err(Error::usage)
}
