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

pub use config::{Config, Mixture};
pub use loaded::Model;
pub use preview::preview_model;
pub use source::Downloaded;
pub use weights::{FeedForward, Layer, Weights};
