//! Downloads from the Hugging Face hub into the cache that Python's `huggingface_hub` uses.
//!
//! The hf-hub crate does not fit. Version 1 always builds hf-xet and a second cryptography library. The downloaders
//! of 0.5 either ignore the system's TLS roots or bring a second reqwest, and its cache knows neither
//! `XDG_CACHE_HOME` nor `HF_TOKEN_PATH`.

mod cache;
mod download;
mod environment;
mod files;
mod name;
#[cfg(test)]
mod tests;

#[cfg(feature = "engine")]
pub use files::model;
pub use files::tokenizer;
pub use name::is_name;
