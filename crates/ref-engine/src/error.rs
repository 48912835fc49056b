//! Why the engine could not start or had to stop.

use std::fmt::Display;
use std::path::Path;

/// Why the engine could not start or had to stop.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    is_usage: bool,
}

impl Error {
    /// Whether a flag or a model file is at fault, rather than the machine.
    pub fn is_usage(&self) -> bool {
        self.is_usage
    }

    pub(crate) fn usage(message: impl Display) -> Self {
        Self { message: message.to_string(), is_usage: true }
    }

    pub(crate) fn runtime(message: impl Display) -> Self {
        Self { message: message.to_string(), is_usage: false }
    }

    pub(crate) fn while_trying_to<E: Display>(action: impl Display) -> impl FnOnce(E) -> Self {
        move |cause| Self::runtime(format!("cannot {action}: {cause}"))
    }

    pub(crate) fn in_file<E: Display>(path: &Path) -> impl Fn(E) -> Self {
        move |cause| Self::usage(format!("cannot load {}: {cause}", path.display()))
    }
}
