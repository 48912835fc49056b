//! What the engine asks of the machine and the process that it runs in.

use std::io::{self, Write};
use std::thread;

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Tells the user something on standard error. A closed pipe is no reason to stop serving.
pub fn note(message: impl std::fmt::Display) {
    if !cfg!(test) {
        let _ = writeln!(io::stderr(), "{message}");
    }
}
