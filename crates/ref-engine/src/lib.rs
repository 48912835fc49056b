//! llmbench's reference LLM server. It knows nothing of the benchmark and never reaches out to a network.
//!
//! A request passes through `http` (wire formats), `text` (template and tokens), `scheduler` (slots, cache
//! pages and batches) and `device` (one whole step of the `model`). `engine` is the thread that drives them.

mod delays;
mod device;
mod engine;
mod error;
mod host;
mod http;
mod model;
mod options;
mod sampling;
mod scheduler;
mod serve;
#[cfg(test)]
mod tests;
mod text;

pub use error::Error;
pub use model::Downloaded;
pub use model::preview_model;
pub use options::ServeOptions;
pub use serve::serve;
