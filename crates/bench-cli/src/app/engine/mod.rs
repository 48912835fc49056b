//! The only place where the client crate touches the reference engine.

#[cfg_attr(not(feature = "engine"), path = "absent.rs")]
mod bundled;

pub use bundled::{EngineFlags, fetch_model_for, serve};
