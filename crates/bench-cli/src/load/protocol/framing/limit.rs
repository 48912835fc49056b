//! The bound on what one reply can make llmbench hold, and the checks that every framing shares.

use crate::data::record::{Fault, FaultKind};

/// The most that one line, one event, one whole body or one answer's text may hold.
pub const SIZE_LIMIT: usize = 8 << 20;

/// The same for a reply of embeddings: 1,024 vectors of 4,096 numbers take 90 MB.
pub const VECTORS_LIMIT: usize = 128 << 20;

pub fn too_large(what: &str) -> Fault {
    over(SIZE_LIMIT, what)
}

fn over(limit: usize, what: &str) -> Fault {
    Fault::new(FaultKind::TooLarge, format!("{what} is over llmbench's limit of {} MiB", limit >> 20))
}

pub fn append(buffer: &mut Vec<u8>, bytes: &[u8], what: &str) -> Result<(), Fault> {
    append_up_to(SIZE_LIMIT, buffer, bytes, what)
}

pub fn append_up_to(limit: usize, buffer: &mut Vec<u8>, bytes: &[u8], what: &str) -> Result<(), Fault> {
    if buffer.len() + bytes.len() > limit {
        return Err(over(limit, what));
    }
    buffer.extend_from_slice(bytes);
    Ok(())
}

pub fn utf8(bytes: &[u8]) -> Result<&str, Fault> {
    str::from_utf8(bytes).map_err(|_| Fault::new(FaultKind::BadResponse, "the reply is not valid UTF-8"))
}
