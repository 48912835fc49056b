//! The result JSON of `vllm bench serve`, by its definitions: timed from the actual send, with interpolated
//! percentiles. One object a line, a line a step, as its `--append-result` writes them.

mod figures;
mod options;
mod request;
#[cfg(test)]
mod tests;
mod write;

pub use options::{GoodputLimit, Latency, Options};
pub use write::{first_figures, summary, write};
