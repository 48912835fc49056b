//! Exit codes, and the error that carries one.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Failed = 1,
    Usage = 2,
    CannotMeasure = 3,
    Inconclusive = 4,
    Interrupted = 130,
}

/// Why a command gave up. It is printed once, by `main`.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

impl Failure {
    pub fn usage(message: impl Into<String>) -> Self {
        Self { exit: Exit::Usage, message: message.into() }
    }

    pub fn cannot_measure(message: impl Into<String>) -> Self {
        Self { exit: Exit::CannotMeasure, message: message.into() }
    }

    pub fn interrupted() -> Self {
        Self { exit: Exit::Interrupted, message: "interrupted before anything was measured".into() }
    }

    /// Says where the failure arose: `context: message`.
    pub fn within(self, context: impl std::fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }
}
