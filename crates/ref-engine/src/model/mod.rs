//! Finds a model's shape, weights and tokenizer, whatever holds them.

mod builtin;
mod config;
mod folder;
mod gguf;
mod loaded;
mod preview;
mod source;
mod stored;
mod weights;

pub use config::Config;
pub use loaded::Model;
pub use preview::preview_model;
pub use weights::{Layer, Weights};
