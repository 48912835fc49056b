//! Finds a model's shape, weights and tokenizer, whatever holds them.

mod builtin;
mod config;
mod folder;
mod gguf;
mod gguf_metadata;
mod gguf_tokenizer;
mod loaded;
mod source;
mod weights;

pub use config::Config;
pub use loaded::Model;
pub use weights::{Layer, Weights};
