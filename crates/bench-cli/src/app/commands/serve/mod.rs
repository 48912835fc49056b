//! `llmbench serve`: the only place where the client crate touches the engine.

#[cfg_attr(not(feature = "engine"), path = "absent.rs")]
mod engine;

pub use engine::{Serve, fetch_model_for};
