//! The bound on what one reply can make llmbench hold, and the checks that every framing shares.

use crate::data::record::{Fault, FaultKind};

/// The most that one line, one event, one whole body or one answer's text may hold.
pub const SIZE_LIMIT: usize = 8 << 20;

pub fn too_large(what: &str) -> Fault {
    Fault::new(FaultKind::TooLarge, format!("{what} is over llmbench's limit of {} MiB", SIZE_LIMIT >> 20))
}

pub fn append(buffer: &mut Vec<u8>, bytes: &[u8], what: &str) -> Result<(), Fault> {
    if buffer.len() + bytes.len() > SIZE_LIMIT {
        return Err(too_large(what));
    }
    buffer.extend_from_slice(bytes);
    Ok(())
}

pub fn utf8(bytes: &[u8]) -> Result<&str, Fault> {
    str::from_utf8(bytes).map_err(|_| Fault::new(FaultKind::BadResponse, "the reply is not valid UTF-8"))
}
